"""From records of steps to the episodes that they advance, and to the segments that those yield."""

from collections import defaultdict
from collections.abc import Sequence

from liveloop_core.config import PolicyConfig, Segmentation
from liveloop_core.log.finality import window_ms
from liveloop_core.log.open_episodes import EpisodeState, OpenEpisodes
from liveloop_core.log.pieces import named_by
from liveloop_core.log.step_rows import Layout, Row, layout_of, read_steps
from liveloop_core.log.steps import pieces_in, row_metadata, row_users
from liveloop_core.redis.connection import entry_time_ms
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadySegment
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.steps.linking import EpisodeLinker
from liveloop_trainer.steps.segmenting import Segmenter, StepResults

MAX_OPEN_EPISODES = 1 << 18  # beyond it, those that would expire next do so at once

_EPISODES_PER_LOOK = 512
_ENDED_MS = 60_000  # an episode that has ended is remembered so long, to know its late tries by
_REPEAT_MS = 600_000  # and a record at least so long, to know it when a spool sends it again

# With its task, user and metadata. A plain tuple, as there is one for every step.
Arrival = tuple[Row, Layout, str, str, str]


class StepFiling:
    """Call `add` or `expire`, once. Each returns the segments that became whole."""

    def __init__(self, episodes: OpenEpisodes, config: PolicyConfig, segmentation: Segmentation) -> None:
        self._episodes = episodes
        self._config = config
        self._segmentation = segmentation
        self._results = StepResults()
        self._pieces: dict[bytes, bytes] = {}  # of the records that are added

    def add(self, records: Sequence[tuple[str, Record]]) -> list[ReadySegment]:
        """Each comes with its stream entry."""
        arrivals, heard_ms = self._by_episode(records)
        open_ms = window_ms(self._config.rewards)
        states = []
        for name, stored in self._episodes.read(list(arrivals)).items():
            advanced = self._advance(name, stored, arrivals[name])
            has_ended = not advanced.loose_ms
            patience_ms = min(open_ms, _ENDED_MS) if has_ended else open_ms
            states.append(EpisodeState(name, advanced, heard_ms[name] + patience_ms))
        self._episodes.save(states)
        return self._enter_results()

    def expire(self, now_ms: int) -> list[ReadySegment]:
        """Close the next few episodes that have been silent for too long."""
        names = self._episodes.expiring(now_ms, MAX_OPEN_EPISODES, _EPISODES_PER_LOOK)
        if not names:
            return []
        for name, stored in self._episodes.read(names).items():
            if stored.columns:
                layout = layout_of(stored.columns)
                count = len(self._results.segments)
                self._resume(name, stored, layout).abandon()
                if layout.blank.piece_bytes:
                    self._episodes.move_pieces(name, {}, self._results.segments[count:], kept=set())
        self._episodes.forget(names)
        return self._enter_results()

    def _by_episode(
        self, records: Sequence[tuple[str, Record]]
    ) -> tuple[dict[str, list[Arrival]], dict[str, int]]:
        """Each one's rows, and when the last was logged."""
        arrivals: dict[str, list[Arrival]] = defaultdict(list)
        heard_ms: dict[str, int] = {}
        lifetime_ms = max(_REPEAT_MS, int(self._config.capture.retention * 1000))
        for entry, record in records:
            self._episodes.remember_record(record, lifetime_ms)
            try:
                layout, names, tasks, rows = read_steps(record)
            except ValueError as error:
                self._episodes.drop_record(record, error)
                continue
            self._pieces |= pieces_in(record)
            labels = zip(tasks, row_users(record), row_metadata(record), strict=True)
            for name, row, (task, user, metadata) in zip(names, rows, labels, strict=True):
                arrivals[name].append((row, layout, task, user, metadata))
            heard_ms |= dict.fromkeys(names, entry_time_ms(entry))
        arrivals.pop("", None)  # rows that were deleted
        return arrivals, heard_ms

    def _advance(self, name: str, stored: OpenEpisode, arrivals: list[Arrival]) -> OpenEpisode:
        first_layout = arrivals[0][1]
        linker = self._resume(name, stored, layout_of(stored.columns) if stored.columns else first_layout)
        segmenter = linker.segmenter
        count = len(self._results.segments)
        has_pieces = bool(segmenter.layout.blank.piece_bytes)
        names: list[bytes] = []  # of the pieces that have arrived
        for logged, layout, task, user, metadata in arrivals:
            if layout.blank.piece_bytes:
                has_pieces = True
                names += named_by(layout.blank, logged.data)
            # A segment's rows must all be alike, which they are not once the spaces have changed.
            is_alike = layout.columns == segmenter.layout.columns
            row = logged if is_alike else segmenter.layout.fitted(logged, layout)
            # No segment holds the steps of two users, or a deletion of one would miss it.
            is_another_user = segmenter.user and user != segmenter.user and (user or not logged.step)
            if row is None or is_another_user:
                row = logged
                linker.abandon()
                after = OpenEpisode(first_step=row.step, step=row.step)
                if not is_another_user:
                    after.MergeFrom(OpenEpisode(task=segmenter.task, user=segmenter.user))
                    after.metadata = segmenter.metadata
                linker = self._resume(name, after, layout)
                segmenter = linker.segmenter
            if user:
                segmenter.user = user
            if task or not row.step:
                segmenter.task = task
            if metadata or not row.step:
                segmenter.metadata = metadata
            linker.add(row)
        advanced = linker.store()
        overflow = segmenter.store(advanced)
        if overflow:
            self._episodes.spill(name, overflow)
        if has_pieces:
            new = {piece: self._pieces[piece] for piece in names if piece in self._pieces}
            kept = self._named_in(name, advanced, overflow, segmenter.layout)
            self._episodes.move_pieces(name, new, self._results.segments[count:], kept)
        return advanced

    def _named_in(self, name: str, state: OpenEpisode, overflow: bytes, layout: Layout) -> set[bytes]:
        """The pieces of the rows that an episode holds."""
        segment = state.segment_rows + overflow
        if len(segment) < state.segment_length * layout.size:
            segment += self._episodes.spilled(name)
        return set(named_by(layout.blank, segment + state.loose_rows))

    def _resume(self, name: str, stored: OpenEpisode, layout: Layout) -> EpisodeLinker:
        take_spilled = self._episodes.take_spilled
        segmenter = Segmenter(name, stored, layout, self._segmentation, self._results, take_spilled)
        return EpisodeLinker(stored, segmenter)

    def _enter_results(self) -> list[ReadySegment]:
        results = self._results
        self._episodes.enter(results.segments, results.outcomes, results.returns)
        return results.segments
