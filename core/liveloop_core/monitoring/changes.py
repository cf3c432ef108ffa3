"""When the config or a system prompt has changed. Rewards from before may not compare with those after."""

from dataclasses import dataclass, field
from typing import Self

from liveloop_core.monitoring.stored import Json, decode_field, read_field, write_field
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change

CONFIG = "config"
SYSTEM_PROMPT = "system_prompt"
REWARDS = "rewards"  # a change of the config that gives rewards another meaning

MAX_CHANGES = 32
MAX_KEYS = 8  # that a listed change names

_FIELD = "changes"


@dataclass
class Changes:
    listed: list[Json] = field(default_factory=list)  # oldest first
    latest_ms: dict[str, int] = field(default_factory=dict)  # by kind, which outlasts the list

    @classmethod
    def read(cls, client: Redis, instance: str) -> Self:
        return cls(**read_field(client, Keys(instance), _FIELD) or {})

    @classmethod
    def read_for_update(cls, client: Redis, keys: Keys, change: Change) -> Self:
        """The change then holds only if nobody else has written meanwhile."""
        text = client.hget(keys.monitoring, _FIELD)
        change.expect(keys.monitoring, _FIELD, text)
        return cls(**decode_field(_FIELD, text) or {})

    def add(self, what: str, time_ms: int, config_keys: list[str]) -> None:
        self.listed.append({"time_ms": time_ms, "what": what, "keys": config_keys[:MAX_KEYS]})
        del self.listed[:-MAX_CHANGES]
        self.latest_ms[what] = time_ms

    def write(self, change: Change, keys: Keys) -> None:
        write_field(change, keys, _FIELD, vars(self))
