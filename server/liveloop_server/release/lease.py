"""The right to take one policy's release decisions. Any replica may hold it."""

import secrets
from contextlib import suppress

from redis import RedisError

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.locks import LapsingLock
from liveloop_core.redis.transaction import Change, LeaseLost, apply

LEASE_MS = 5000


class StewardLease:
    def __init__(self, client: Redis, keys: Keys) -> None:
        self.term = ""  # differs each time that it is gained, and is empty while it is not held
        self._client, self._keys = client, keys
        self._lock = LapsingLock(client, keys, keys.steward, LEASE_MS)

    def keep(self) -> None:
        """Renew it, or take it if it is free."""
        if not (self.term and self._lock.renew(self.term)):
            term = secrets.token_hex(16)
            self.term = term if self._lock.take(term) else ""

    def apply(self, change: Change, term: str) -> None:
        """Raises LeaseLost, having written nothing, unless it has been held without a break since `term`."""
        self._lock.guard(change, term)
        if not term or not apply(self._client, self._keys, [change])[0]:
            raise LeaseLost

    def give_up(self) -> None:
        if term := self.term:
            with suppress(RedisError):  # it lapses by itself
                self._lock.give_up(term)
