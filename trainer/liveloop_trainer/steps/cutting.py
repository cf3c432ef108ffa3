"""Cutting the confirmed steps of one episode into segments."""

from collections.abc import Callable
from dataclasses import dataclass, field

from liveloop_core.config import Segmentation
from liveloop_core.log.outcomes import CUT_OFF, OVERRIDDEN, Outcomes
from liveloop_core.log.step_rows import Layout, Row
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadySegment

MAX_EPISODE_STEPS = 4096  # of one that is trained on whole
MAX_SEGMENT_BYTES = 32 << 20
SHELF_BYTES = 8 << 10  # an episode's state is written anew with every read, so more than this is put aside


@dataclass
class Harvest:
    """What the episodes of one write have yielded."""

    segments: list[ReadySegment] = field(default_factory=list)
    outcomes: Outcomes = field(default_factory=Outcomes)
    returns: list[float] = field(default_factory=list)  # of episodes that ended

    def drop(self, row: Row, fate: str) -> None:
        """A greedy step had its fate on arrival, and an episode's end needs none."""
        if not row.deterministic and not row.ends:
            self.outcomes.settle([row.attempt], fate)


class Cutter:
    def __init__(
        self,
        name: str,
        stored: OpenEpisode,
        layout: Layout,
        segmentation: Segmentation,
        harvest: Harvest,
        unshelve: Callable[[str], bytes],
    ) -> None:
        self.layout, self.harvest, self.task = layout, harvest, stored.task
        self._name, self._unshelve, self._keeps_whole = name, unshelve, segmentation.whole_episodes
        wanted = MAX_EPISODE_STEPS if self._keeps_whole else segmentation.length
        self._limit = min(wanted, MAX_SEGMENT_BYTES // layout.size)
        self._length, self._version = stored.segment_length, stored.segment_version
        self._pieces, self._first_ms = [stored.segment_rows], stored.segment_ms
        self._is_shelved = len(self._pieces[0]) < self._length * layout.size

    def add(self, taken: Row, following: Row) -> None:
        if taken.version != self._version and not self._keeps_whole:
            self.cut(taken)  # an earlier try of this step had the segment's version
        if not self._length and (taken.deterministic or (self._keeps_whole and taken.step)):
            self.harvest.drop(taken, CUT_OFF)
            return
        if not self._length:
            self._first_ms = taken.created_ms
        self._pieces.append(taken.data)
        self._length += 1
        self._version = taken.version
        if self._length >= self._limit or (following.version != taken.version and not self._keeps_whole):
            self.cut(following)

    def cut(self, following: Row) -> None:
        if not self._length:
            return
        shelved = self._unshelve(self._name) if self._is_shelved else b""
        rows = b"".join([shelved, *self._pieces, following.data])
        self._pieces, self._length, self._is_shelved = [], 0, False
        executed, overridden = self.layout.sampled(rows)
        self.harvest.outcomes.settle(overridden, OVERRIDDEN)
        if executed:
            segment = ReadySegment(episode_id=self._name, task=self.task, steps=len(executed))
            segment.columns, segment.rows, segment.first_ms = self.layout.columns, rows, self._first_ms
            self.harvest.segments.append(segment)

    def store(self, into: OpenEpisode) -> bytes:
        """Returns the rows that are to be added to the episode's shelf."""
        into.task, into.segment_length, into.segment_version = self.task, self._length, self._version
        into.segment_ms = self._first_ms if self._length else 0
        if into.loose_ms:
            into.columns = self.layout.columns
        if len(rows := b"".join(self._pieces)) > SHELF_BYTES:
            return rows
        into.segment_rows = rows
        return b""
