"""The segments that wait for the trainer, of which the oldest are dropped when it falls behind."""

from collections import deque
from contextlib import suppress
from typing import NamedTuple

from liveloop_core.log.dead_letters import UNREADABLE
from liveloop_core.log.outcomes import OUTRUN, Outcomes
from liveloop_core.log.step_rows import credited
from liveloop_core.privacy.fence import WITHDRAWALS, Guards, fenced, wait_at_fence
from liveloop_core.redis.connection import entry_position
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_trainer.batching.ready import read_group

_ENTRIES_PER_READ = 256


class _Waiting(NamedTuple):
    entry: str
    attempts: list[int]


class Backlog:
    """An index of the `ready` stream, which is read only once it is long. One thread at a time."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self._client, self._keys = lease, lease.client, lease.keys
        self._segments: deque[_Waiting] = deque()
        self._start, self._is_in_doubt = "-", False
        self._fence: Guards = []

    def count(self) -> int:
        """The steps in the stream: lone ones too, and those of the batch that is being trained on."""
        if self._is_in_doubt:  # a write that failed may yet be applied, so nothing that is read can be used
            raise LeaseLost
        return int(self._client.hget(self._keys.counts, "ready") or 0)

    def shed(self, after: str, limit: int, kept: int) -> None:
        """If the segments after an entry hold more than `limit` steps, keep the newest that hold `kept`."""
        if self.count() <= limit:
            return
        if (fence := wait_at_fence(self._client, self._keys, WITHDRAWALS)) != self._fence:
            self._segments, self._start, self._fence = deque(), "-", fence  # a deletion took some of them
        self._read()
        taken = entry_position(after or "0-0")
        spare = [segment for segment in self._segments if entry_position(segment.entry) > taken]
        left = total = sum(len(segment.attempts) for segment in spare)
        outcomes, entries = Outcomes(), set()
        for segment in spare if total > limit else ():
            if left - len(segment.attempts) < kept:
                break
            left -= len(segment.attempts)
            outcomes.settle(segment.attempts, OUTRUN)
            entries.add(segment.entry)
        if entries:
            outcomes.enter(change := Change(), self._keys)
            change.add_many("XDEL", self._keys.ready, list(entries))
            change.add("HINCRBY", self._keys.counts, "ready", left - total)
            self._is_in_doubt = True
            (is_applied,) = self._lease.apply(*fenced(fence, change))
            self._is_in_doubt = False
            if is_applied:
                self._segments = deque(segment for segment in self._segments if segment.entry not in entries)

    def _read(self) -> None:
        """Forget what batches have consumed, which is always the stream's beginning, and add what is new."""
        oldest = self._client.xrange(self._keys.ready, count=1)
        first = entry_position(oldest[0][0].decode()) if oldest else None
        while self._segments and (not first or entry_position(self._segments[0].entry) < first):
            self._segments.popleft()
        while entries := self._client.xrange(self._keys.ready, self._start, count=_ENTRIES_PER_READ):
            self._start = "(" + entries[-1][0].decode()
            for entry, fields in entries:
                with suppress(*UNREADABLE, ValueError):  # it is set aside when a batch comes to it
                    if (segment := read_group(fields).segment).steps:
                        self._segments.append(_Waiting(entry.decode(), credited(segment)))
