"""How near an instance's primary is to its `maxmemory`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from liveloop_core.redis.connection import Redis, turn_to
from liveloop_core.redis.errors import ResponseError
from liveloop_core.redis.keys import Keys, all_scrubbing

ROOMY = 0.9  # of maxmemory, up to which nothing goes early
_SHARE_WHEN_FULL = 0.25  # the least that is asked for then, since a spool has to fit in


class Pressure(NamedTuple):
    share: float = 0.0  # of its data, that Redis should be rid of
    is_full: bool = False  # it refuses writes
    capacity: int = 0  # in bytes of data


class MemoryGauge:
    def __init__(self, client: Redis, keys: Keys) -> None:
        self._client = client
        self._keys = keys
        self._refusals: int | None = None
        self._limit = 0

    def read(self) -> Pressure:
        turn_to(self._client, self._keys)
        try:
            info = self._client.info()
        except ResponseError:  # the start has warned that INFO is not allowed
            return Pressure()
        # A write is refused if it would not fit, so Redis can be full well below its limit.
        refusals = info.get("errorstat_OOM", {}).get("count", 0)
        has_refused = self._refusals is not None and refusals > self._refusals
        self._refusals = refusals

        empty = info.get("used_memory_startup", 0)
        limit = info.get("maxmemory", 0)
        used = info["used_memory"] - info.get("mem_not_counted_for_evict", 0)
        # A refusal says nothing once the limit has been raised, or of a Redis that is half empty.
        has_refused = has_refused and limit == self._limit and 2 * used > limit
        self._limit = limit
        if limit <= empty:  # there is no limit, or giving up everything would not help
            return Pressure()
        is_full = has_refused or used >= limit
        data = max(1, used - empty)
        share = 1 - ROOMY * (limit - empty) / data
        if not is_full and share <= 0:
            return Pressure()
        if info.get("lazyfree_pending_objects") or self._client.pubsub_channels(all_scrubbing()):
            return Pressure()  # a deletion's copy, which is about to go
        return Pressure(max(share, _SHARE_WHEN_FULL) if is_full else share, is_full, limit - empty)


@contextmanager
def borrowing_memory(client: Redis, keys: Keys) -> Iterator[None]:
    """Meanwhile no policy gives up its log to make room.

    A subscription says so, since that is seen from every slot of a primary, and ends with its process.
    """
    with client.pubsub(ignore_subscribe_messages=False) as subscription:
        subscription.subscribe(keys.scrubbing)
        subscription.get_message(timeout=1)
        yield
