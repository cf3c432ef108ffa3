"""The segments that wait for the trainer, of which the oldest are dropped when it falls behind."""

from collections import deque
from collections.abc import Container

from liveloop_core.log.ready import QueuedSegment, ReadyQueue
from liveloop_core.privacy.fence import WITHDRAWALS, Guards, wait_at_fence
from liveloop_core.redis.connection import entry_position
from liveloop_core.redis.lease import Lease


class SegmentBacklog:
    """An index of the queue, which is read only once it is long. One thread at a time."""

    def __init__(self, lease: Lease, queue: ReadyQueue) -> None:
        self._lease = lease
        self._queue = queue
        self._segments: deque[QueuedSegment] = deque()
        self._read_through = ""
        self._fence: Guards = []

    def forget(self, taken: Container[str]) -> None:
        """Once a batch is done with. One that came from the newest end may have left a gap in the queue."""
        if any(segment.entry in taken for segment in self._segments):
            self._segments.clear()
            self._read_through = ""

    def shed(self, taken: Container[str], limit: int, kept: int) -> None:
        """If the segments that wait hold more than `limit` steps, keep the newest that hold `kept`."""
        if self._queue.inference_count() <= limit:
            return
        self._update_index()
        waiting = [segment for segment in self._segments if segment.entry not in taken]
        left = sum(len(segment.attempts) for segment in waiting)
        if left <= limit:
            return
        skipped = []
        for segment in waiting:
            left -= len(segment.attempts)
            if left < kept:
                break
            skipped.append(segment)
        if skipped and self._queue.skip_segments(skipped, self._fence):
            gone = {segment.entry for segment in skipped}
            self._segments = deque(segment for segment in self._segments if segment.entry not in gone)

    def _update_index(self) -> None:
        fence = wait_at_fence(self._lease.client, self._lease.keys, WITHDRAWALS)
        if fence != self._fence:  # a deletion may have taken any of them
            self._segments.clear()
            self._read_through = ""
            self._fence = fence
        oldest = self._queue.oldest_entry()
        if oldest is None:
            self._segments.clear()
        else:
            while self._segments and entry_position(self._segments[0].entry) < entry_position(oldest):
                self._segments.popleft()
        new, self._read_through = self._queue.segments(after=self._read_through)
        self._segments += new
