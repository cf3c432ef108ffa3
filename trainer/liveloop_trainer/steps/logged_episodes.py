"""Another policy's episodes, read from its log. Nothing is acknowledged or changed."""

from collections.abc import Iterator

from liveloop_core.config import Segmentation
from liveloop_core.log.open_episodes import step_records
from liveloop_core.log.step_rows import Layout, Row, read_steps
from liveloop_core.redis.connection import Redis
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadySegment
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
        for name, task, row in zip(names, tasks, rows, strict=True):
            if name:  # else it was deleted
                episodes.add(name, task, layout, row)
        episodes.evict()
        yield from results.segments
        results.clear()


class _EpisodesInMemory:
    def __init__(self, results: StepResults) -> None:
        self._results = results
        # By id and columns, each with its bytes. The longest silent is first.
        self._open: dict[tuple[str, bytes], tuple[EpisodeLinker, int]] = {}
        self._bytes = 0

    def add(self, name: str, task: str, layout: Layout, row: Row) -> None:
        key = name, layout.columns
        linker, old_size = self._open.pop(key) if key in self._open else (self._begin(name, layout), 0)
        if task or not row.step:
            linker.segmenter.task = task or "default"
        linker.add(row)
        size = _EPISODE_BYTES if row.ends else max(old_size, _EPISODE_BYTES) + layout.size
        self._open[key] = linker, size
        self._bytes += size - old_size

    def evict(self) -> None:
        while self._bytes > MAX_OPEN_BYTES:
            _, size = self._open.pop(next(iter(self._open)))
            self._bytes -= size

    def _begin(self, name: str, layout: Layout) -> EpisodeLinker:
        # It is never stored, so no rows are ever spilled.
        segmenter = Segmenter(name, OpenEpisode(), layout, _WHOLE, self._results, take_spilled=lambda _: b"")
        return EpisodeLinker(OpenEpisode(), segmenter)
