"""Bounding the number of groups that wait for the trainer."""

import hashlib

from liveloop_core.log.ready import ReadyQueue
from liveloop_core.redis.connection import entry_position

MAX_READY_GROUPS = 1 << 16  # beside those that are being trained on
_SLACK = 16  # one in so many places is freed at a time
_GROUPS_PER_WRITE = 256


class GroupBacklog:
    """An index of the queue, which is read only once it is long. One thread at a time."""

    def __init__(self, queue: ReadyQueue, batch_size: int) -> None:
        self._queue = queue
        self._limit = max(MAX_READY_GROUPS, 2 * batch_size)
        self._entries: list[str] = []

    def thin(self, after: str) -> None:
        """Skip whole groups while too many wait after an entry.

        Each has a lot that only its entry decides, and the lowest lots stay. So over many calls those that
        stay are an even sample of all that came, whatever their rewards, sizes or order.
        """
        if self._queue.length() <= self._limit:
            return
        self._entries += self._queue.new_choice_entries()
        if len(self._entries) <= self._limit:
            return
        oldest = entry_position(self._queue.oldest_entry() or "0-0")  # batches took those before it
        self._entries = [entry for entry in self._entries if entry_position(entry) >= oldest]
        taken = entry_position(after or "0-0")
        waiting = [entry for entry in self._entries if entry_position(entry) > taken]
        if len(waiting) <= self._limit:
            return
        kept = self._limit - self._limit // _SLACK
        skipped = sorted(waiting, key=_lot)[kept:]
        for start in range(0, len(skipped), _GROUPS_PER_WRITE):
            self._queue.skip_groups(skipped[start : start + _GROUPS_PER_WRITE])
        self._entries = list(set(self._entries).difference(skipped))


def _lot(entry: str) -> bytes:
    return hashlib.blake2b(entry.encode(), digest_size=8).digest()
