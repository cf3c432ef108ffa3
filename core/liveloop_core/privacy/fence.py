"""Keeping a deletion, which a server makes, and the trainer's writes apart.

A deletion holds a short lock while it reads and changes the state of the join, and counts itself as it lets
go. A write of the trainer holds only if no such lock is held, and the count is as it was before its reads.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from liveloop_core.errors import Unavailable
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import DELETION, Lease
from liveloop_core.redis.transaction import Change, Guard

ERASURES = "erasures"  # in the counts: writes of deletions
WITHDRAWALS = "withdrawals"  # those that took something out of the `ready` stream

_POLL_SECONDS = 0.01

Guards = list[Guard]


def wait_at_fence(client: Redis, keys: Keys, count: str = ERASURES) -> Guards:
    """Call it before reading, and give its guards to each change that rests on those reads."""
    while True:
        pipeline = client.pipeline(transaction=False)  # a full Redis 7.0 refuses even reads in MULTI
        is_locked, seen = pipeline.exists(keys.erasing).hget(keys.counts, count).execute()
        if not is_locked:
            return [(keys.erasing, DELETION.field, b""), (keys.counts, count, seen or b"")]
        time.sleep(_POLL_SECONDS)


def fenced(guards: Guards, *changes: Change) -> list[Change]:
    return [Change(change.guards + guards, change.commands) for change in changes]


class DeletionLock:
    def __init__(self, client: Redis, instance: str) -> None:
        self._lease = Lease(client, instance, DELETION)

    @contextmanager
    def held(self) -> Iterator[None]:
        while not self._lease.acquire():
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._lease.give_up()

    def spend_on(self, change: Change) -> None:
        """The change holds only under the lock, and lets go of it."""
        lease = self._lease
        if lease.holder() != lease.token:
            raise Unavailable("Redis was too slow for the deletion to finish; send it again")
        change.expect(*lease.held_by(lease.token))
        change.add("HINCRBY", lease.keys.counts, ERASURES, 1)
        change.add("DEL", lease.keys.erasing)
