"""Heartbeats: which replicas are alive, and what each serves."""

import json
from dataclasses import asdict, dataclass, field, fields

from liveloop_core.redaction import redact
from liveloop_core.redis.connection import Redis, server_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply

HEARTBEAT_SECONDS = 1.0
DEAD_AFTER_MS = 5000


@dataclass(frozen=True)
class Replica:
    id: str
    version: int | None
    failed_version: int | None = None
    error: str | None = None
    held: list[int] = field(default_factory=list)  # every version that requests can be using


class Replicas:
    def __init__(self, client: Redis, instance: str) -> None:
        self._client = client
        self._keys = Keys(instance)

    def beat(self, replica: Replica) -> None:
        entry = {"seen_ms": server_time_ms(self._client, self._keys), **asdict(replica)}
        entry["error"] = replica.error and redact(replica.error)
        # A full Redis refuses a plain HSET, and the weights of a replica that seems dead may be collected.
        writing = Change(commands=[("HSET", self._keys.replicas, replica.id, json.dumps(entry))])
        apply(self._client, self._keys, [writing])

    def leave(self, replica_id: str) -> None:
        self._client.hdel(self._keys.replicas, replica_id)

    def live(self) -> list[Replica]:
        now = server_time_ms(self._client, self._keys)
        live = []
        for replica_id, text in sorted(self._client.hgetall(self._keys.replicas).items()):
            entry = json.loads(text)
            if now - entry["seen_ms"] > DEAD_AFTER_MS:
                self.leave(replica_id.decode())
            else:
                live.append(Replica(**{part.name: entry[part.name] for part in fields(Replica)}))
        return live
