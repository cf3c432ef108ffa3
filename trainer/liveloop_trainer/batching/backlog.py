"""Skipping groups that wait for the trainer: those that it has outrun, and any beyond the queue's bound."""

import hashlib
from collections.abc import Container

from liveloop_core.log.ready import ReadyQueue

MAX_READY_GROUPS = 1 << 16  # beside those that are being trained on
_SLACK = 16  # one in so many places is freed at a time
_GROUPS_PER_WRITE = 256


class GroupBacklog:
    """Only on the join's thread, which also replaces groups. Those that are `taken` are never skipped."""

    def __init__(self, queue: ReadyQueue, batch_size: int) -> None:
        self._queue = queue
        self._limit = max(MAX_READY_GROUPS, 2 * batch_size)
        self._most_groups = 0  # that can be in the queue, by those that have come since it was last read

    def skip_before(self, entry: str | None, taken: Container[str]) -> None:
        if entry:
            self._skip([older for older in self._queue.choice_entries(before=entry) if older not in taken])

    def thin(self, taken: Container[str]) -> None:
        """Skip whole groups while too many wait.

        Each has a lot that only its entry decides, and the lowest lots stay. So over many calls those that
        stay are an even sample of all that came, whatever their rewards, sizes or order.
        """
        if self._queue.length() <= self._limit:
            return
        self._most_groups += len(self._queue.new_choice_entries())
        if self._most_groups <= self._limit:  # as it may be when the queue is full of segments
            return
        waiting = [entry for entry in self._queue.choice_entries() if entry not in taken]
        self._most_groups = len(waiting)
        if len(waiting) > self._limit:
            self._most_groups = self._limit - self._limit // _SLACK
            self._skip(sorted(waiting, key=_lot)[self._most_groups :])

    def _skip(self, entries: list[str]) -> None:
        for start in range(0, len(entries), _GROUPS_PER_WRITE):
            self._queue.skip_groups(entries[start : start + _GROUPS_PER_WRITE])


def _lot(entry: str) -> bytes:
    return hashlib.blake2b(entry.encode(), digest_size=8).digest()
