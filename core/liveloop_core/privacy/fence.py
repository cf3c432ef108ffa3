"""Keeping a deletion, which a server makes, and the trainer's writes apart.

A deletion holds a short lock while it reads and changes the state of the join, and counts itself as it lets
go. A write of the trainer holds only if no such lock is held, and the count is as it was before its reads.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from liveloop_core.errors import Unavailable
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.locks import LapsingLock
from liveloop_core.redis.transaction import Change

ERASURES = "erasures"  # in the counts: writes of deletions
WITHDRAWALS = "withdrawals"  # those that took something out of the `ready` stream

_LOCK_MS, _POLL_SECONDS = 10_000, 0.01
_HOLDER = "token"  # the lock's field

Guards = list[tuple[str, str, bytes]]


def wait_at_fence(client: Redis, keys: Keys, count: str = ERASURES) -> Guards:
    """Call it before reading, and give its guards to each change that rests on those reads."""
    while True:
        pipeline = client.pipeline(transaction=False)  # a full Redis 7.0 refuses even reads in MULTI
        is_locked, seen = pipeline.exists(keys.erasing).hget(keys.counts, count).execute()
        if not is_locked:
            return [(keys.erasing, _HOLDER, b""), (keys.counts, count, seen or b"")]
        time.sleep(_POLL_SECONDS)


def fenced(guards: Guards, *changes: Change) -> list[Change]:
    return [Change(change.guards + guards, change.commands) for change in changes]


class Lock:
    def __init__(self, client: Redis, keys: Keys) -> None:
        self._keys, self._token = keys, secrets.token_hex(16)
        self._lock = LapsingLock(client, keys, keys.erasing, _LOCK_MS, _HOLDER)

    @contextmanager
    def held(self) -> Iterator[None]:
        while not self._lock.take(self._token):
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._lock.give_up(self._token)

    def spend_on(self, change: Change) -> None:
        """The change holds only under the lock, and lets go of it."""
        if self._lock.holder() != self._token:
            raise Unavailable("Redis was too slow for the deletion to finish; send it again")
        self._lock.guard(change, self._token)
        change.add("HINCRBY", self._keys.counts, ERASURES, 1)
        change.add("DEL", self._keys.erasing)
