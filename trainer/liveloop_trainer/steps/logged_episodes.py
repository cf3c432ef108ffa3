"""Another policy's episodes, read from its log. Nothing is acknowledged or changed."""

from collections.abc import Iterator

from liveloop_core.config import Segmentation
from liveloop_core.log.open_episodes import step_records
from liveloop_core.log.pieces import named_by
from liveloop_core.log.step_rows import Layout, Row, read_steps
from liveloop_core.log.steps import row_users
from liveloop_core.redis.connection import Redis
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadySegment
from liveloop_proto.v1.record_pb2 import Piece
from liveloop_trainer.steps.linking import EpisodeLinker
from liveloop_trainer.steps.segmenting import MAX_EPISODE_STEPS, Segmenter, StepResults

MAX_OPEN_BYTES = 256 << 20  # beyond it, the episodes that have been silent longest are given up

_EPISODE_BYTES = 2048  # about what one costs beside its rows
_WHOLE = Segmentation(MAX_EPISODE_STEPS, whole_episodes=True)


def whole_episodes(client: Redis, policy: str) -> Iterator[ReadySegment]:
    """Each from its step 0, as one segment. They are linked as in the join, so a retried step counts once."""
    results = StepResults()
    episodes = _EpisodesInMemory(results)
    for record in step_records(client, policy):
        try:
            layout, names, tasks, rows = read_steps(record)
        except ValueError:
            continue  # its own trainer reports what is damaged
        pieces = {piece.name: piece.data for piece in record.control.pieces}
        for name, task, user, row in zip(names, tasks, row_users(record), rows, strict=True):
            if name:  # else it was deleted
                episodes.add(name, task, user, layout, row, pieces)
        episodes.evict()
        yield from results.segments
        results.clear()


class _EpisodesInMemory:
    def __init__(self, results: StepResults) -> None:
        self._results = results
        # By id and columns, each with its bytes and its pieces. The longest silent is first.
        self._open: dict[tuple[str, bytes], tuple[EpisodeLinker, int, dict[bytes, bytes]]] = {}
        self._bytes = 0

    def add(
        self, name: str, task: str, user: str, layout: Layout, row: Row, pieces: dict[bytes, bytes]
    ) -> None:
        key = name, layout.columns
        if key not in self._open:
            self._open[key] = self._begin(name, layout), 0, {}
        linker, old_size, held = self._open.pop(key)
        if task or not row.step:
            linker.segmenter.task = task or "default"
        if user or not row.step:
            linker.segmenter.user = user
        new = {
            own: pieces[own] for own in named_by(layout.blank, row.data) if own in pieces and own not in held
        }
        held |= new
        count = len(self._results.segments)
        linker.add(row)
        for segment in self._results.segments[count:]:
            names = dict.fromkeys(named_by(layout.blank, segment.rows))
            segment.pieces.extend(Piece(name=own, data=held[own]) for own in names if own in held)
        added = layout.size + sum(map(len, new.values()))
        size = _EPISODE_BYTES if row.ends else max(old_size, _EPISODE_BYTES) + added
        self._open[key] = linker, size, {} if row.ends else held
        self._bytes += size - old_size

    def evict(self) -> None:
        while self._bytes > MAX_OPEN_BYTES:
            _, size, _ = self._open.pop(next(iter(self._open)))
            self._bytes -= size

    def _begin(self, name: str, layout: Layout) -> EpisodeLinker:
        # It is never stored, so no rows are ever spilled.
        segmenter = Segmenter(name, OpenEpisode(), layout, _WHOLE, self._results, take_spilled=lambda _: b"")
        return EpisodeLinker(OpenEpisode(), segmenter)
