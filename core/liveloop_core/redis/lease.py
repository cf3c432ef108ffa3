"""The exclusive right to one job of a model instance. It lapses unless it is renewed.

Its token fences every write, so a holder that stalls and wakes up after its successor began can do no harm.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import LeaseLost, RedisError
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, Guard, apply_fenced

RENEW_SECONDS = 2.0  # how often a trainer renews its lease


@dataclass
class Role:
    """Where the holder's token is stored. Releases exclude each other only while they agree on that."""

    key: Callable[[Keys], str]
    field: str  # of a hash, or empty if the key is a string
    lapse_ms: int


TRAINER = Role(lambda keys: keys.lease, "", 10_000)
RELEASE_CONTROLLER = Role(lambda keys: keys.release_controller, "holder", 5_000)
DELETION = Role(lambda keys: keys.erasing, "token", 10_000)
ARCHIVING = Role(lambda keys: keys.archiving, "token", 10_000)
SCRUBBING = Role(lambda keys: keys.scrubbing, "token", 10_000)


def swap_turn(number: int, lapse_ms: int) -> Role:
    """One of the places of replicas that pause to swap their weights."""
    return Role(lambda keys: keys.turn(number), "holder", lapse_ms)


class Lease:
    """Make a new one for each term, so that the work of a lost term stays fenced off in the next.

    Every write is a script, which a full Redis still runs: only a trainer can make room in it.
    """

    def __init__(self, client: Redis, instance: str, role: Role = TRAINER, token: str = "") -> None:
        self.client = client
        self.instance = instance
        self.keys = Keys(instance)
        self.token = token or secrets.token_hex(16)
        self._role = role
        self._key = role.key(self.keys)

    def acquire(self) -> bool:
        """Says whether it was free. Does not wait."""
        change = Change()
        if self._role.field:
            change.add("HSET", self._key, self._role.field, self.token)
        else:
            change.add("SET", self._key, self.token)
        change.add("PEXPIRE", self._key, self._role.lapse_ms)
        try:
            apply_fenced(self.client, self.keys, [change], self.held_by(""))
        except LeaseLost:
            return False
        return True

    def renew(self) -> None:
        """Raises LeaseLost unless it is still held."""
        self.apply(Change(commands=[("PEXPIRE", self._key, self._role.lapse_ms)]))

    def require_held(self) -> None:
        """Raises LeaseLost."""
        self.apply()

    def give_up(self) -> None:
        with suppress(RedisError, LeaseLost):  # it lapses by itself
            self.apply(Change(commands=[("DEL", self._key)]))

    def apply(self, *changes: Change) -> list[bool]:
        """Says which changes held. Raises LeaseLost, having written nothing, unless the lease is held."""
        return apply_fenced(self.client, self.keys, list(changes), self.held_by(self.token))

    def holder(self) -> str:
        """The token of whoever holds it. Empty while it is free."""
        field = self._role.field
        token = self.client.hget(self._key, field) if field else self.client.get(self._key)
        return (token or b"").decode()

    def held_by(self, token: str) -> Guard:
        return self._key, self._role.field, token.encode()
