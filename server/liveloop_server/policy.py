"""One policy as a replica serves it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from liveloop_core.config import AnyPolicy
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.queries import LogQueries
from liveloop_core.redis.connection import Redis
from liveloop_core.units import now_ms
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.replicas import Replicas
from liveloop_core.versions.store import Store
from liveloop_policies.interfaces import VersionHost
from liveloop_server.follower import Follower
from liveloop_server.outbox import Outbox
from liveloop_server.versions import Versions


@dataclass(frozen=True)
class Surroundings:
    """What a replica's policies have in common."""

    replica_id: str
    client: Redis
    store: Store
    outbox: Outbox
    folder: Path


class Policy:
    """What every family has: its versions, and its books."""

    def __init__(self, name: str, config: AnyPolicy, sampler: VersionHost, around: Surroundings) -> None:
        self.name = name
        self.config = config
        self.sampler = sampler
        self.folder = around.folder
        self.client = around.client
        self.registry = Registry(around.client, around.store, name)
        self.ledger = Ledger(around.client, name)
        self.queries = LogQueries(around.client, name)
        self.replicas = Replicas(around.client, name)
        self.versions = Versions(sampler, self.registry, config)
        self.follower = Follower(
            around.replica_id, around.client, self.registry, sampler, self.versions, config.own_release
        )
        self.started_ms = now_ms()
        self.stages: Mapping[str, Policy] = {}  # of a workflow, in order
        self._outbox = around.outbox

    @property
    def is_ready(self) -> bool:
        return self.versions.live is not None and self.sampler.is_ready

    @property
    def max_context(self) -> int | None:
        return getattr(self.sampler, "max_context", None)

    def close(self) -> None:
        self.sampler.close()
