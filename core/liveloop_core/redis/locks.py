"""A lock in Redis that lapses by itself. It is a hash, so that any change can be made to depend on it."""

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Argument, Change, apply


class LapsingLock:
    """Each method says whether it took effect. All of them work in a full Redis."""

    def __init__(self, client: Redis, keys: Keys, key: str, lapse_ms: int, field: str = "holder") -> None:
        self._client, self._keys, self._key, self._field = client, keys, key, field
        self._lapse = ("PEXPIRE", key, lapse_ms)

    def take(self, holder: str) -> bool:
        return self._if_held_by("", ("HSET", self._key, self._field, holder), self._lapse)

    def renew(self, holder: str) -> bool:
        return self._if_held_by(holder, self._lapse)

    def give_up(self, holder: str) -> bool:
        return self._if_held_by(holder, ("DEL", self._key))

    def holder(self) -> str:
        """Empty while it is free."""
        return str((self._client.hget(self._key, self._field) or b"").decode())

    def guard(self, change: Change, holder: str) -> None:
        change.expect(self._key, self._field, holder.encode())

    def _if_held_by(self, holder: str, *commands: tuple[Argument, ...]) -> bool:
        self.guard(change := Change(commands=list(commands)), holder)
        return apply(self._client, self._keys, [change])[0]
