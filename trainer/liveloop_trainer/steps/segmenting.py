"""Cutting the confirmed steps of one episode into segments. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field

from liveloop_core.config import Segmentation
from liveloop_core.log.fates import CUT_OFF, OVERRIDDEN
from liveloop_core.log.outcomes import Outcomes
from liveloop_core.log.step_rows import Layout, Row
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadySegment

MAX_EPISODE_STEPS = 4096  # of one that is trained on whole
MAX_SEGMENT_BYTES = 32 << 20
SPILL_BYTES = 8 << 10  # an episode's state is written anew with every read, so more than this is kept apart


@dataclass
class StepResults:
    """What the episodes of one write have yielded."""

    segments: list[ReadySegment] = field(default_factory=list)
    outcomes: Outcomes = field(default_factory=Outcomes)
    returns: list[float] = field(default_factory=list)  # of episodes that ended

    def drop(self, row: Row, fate: str) -> None:
        """A greedy step had its fate on arrival, and an episode's end needs none."""
        if not row.deterministic and not row.ends:
            self.outcomes.settle([row.attempt], fate)

    def clear(self) -> None:
        self.segments = []
        self.outcomes = Outcomes()
        self.returns = []


class Segmenter:
    """A segment is its steps' rows and one more, for the last reward and a value to bootstrap from."""

    def __init__(
        self,
        episode_id: str,
        stored: OpenEpisode,
        layout: Layout,
        segmentation: Segmentation,
        results: StepResults,
        take_spilled: Callable[[str], bytes],
    ) -> None:
        self.layout = layout
        self.results = results
        self._episode_id = episode_id
        self._take_spilled = take_spilled
        self._keeps_whole = segmentation.whole_episodes
        wanted = MAX_EPISODE_STEPS if self._keeps_whole else segmentation.length
        self._limit = min(wanted, MAX_SEGMENT_BYTES // layout.weight)
        # The segment that is under way.
        self.task = stored.task
        self.user = stored.user
        self.metadata = stored.metadata
        self._length = stored.segment_length
        self._version = stored.segment_version
        self._first_ms = stored.segment_ms
        self._pieces = [stored.segment_rows]
        self._has_spilled = len(self._pieces[0]) < self._length * layout.size

    def add(self, taken: Row, following: Row) -> None:
        if taken.version != self._version and not self._keeps_whole:
            self.cut(taken)  # an earlier try of this step had the segment's version
        if not self._length:
            # A segment begins with a sampled action, and a whole episode with its step 0.
            if taken.deterministic or (self._keeps_whole and taken.step):
                self.results.drop(taken, CUT_OFF)
                return
            self._first_ms = taken.created_ms
        self._pieces.append(taken.data)
        self._length += 1
        self._version = taken.version
        if self._length >= self._limit or (following.version != taken.version and not self._keeps_whole):
            self.cut(following)

    def cut(self, following: Row) -> None:
        if not self._length:
            return
        spilled = self._take_spilled(self._episode_id) if self._has_spilled else b""
        rows = b"".join([spilled, *self._pieces, following.data])
        self._pieces = []
        self._length = 0
        self._has_spilled = False
        executed, overridden = self.layout.sampled(rows)
        self.results.outcomes.settle(overridden, OVERRIDDEN)
        if executed:
            segment = ReadySegment(
                episode_id=self._episode_id,
                task=self.task,
                user=self.user,
                metadata=self.metadata,
                steps=len(executed),
                columns=self.layout.columns,
                rows=rows,
                first_ms=self._first_ms,
            )
            self.results.segments.append(segment)

    def store(self, into: OpenEpisode) -> bytes:
        """Returns the rows that are too many for it, and must be spilled."""
        into.task = self.task
        into.user = self.user
        into.metadata = self.metadata
        into.segment_length = self._length
        into.segment_version = self._version
        into.segment_ms = self._first_ms if self._length else 0
        if into.loose_ms:  # an episode that has ended keeps no rows, and so needs no columns
            into.columns = self.layout.columns
        rows = b"".join(self._pieces)
        if len(rows) > SPILL_BYTES:
            return rows
        into.segment_rows = rows
        return b""
