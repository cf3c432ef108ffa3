"""Another policy's episodes, read from its `records` stream. Nothing is acknowledged or changed."""

from collections.abc import Iterator
from contextlib import suppress

from liveloop_core.config import Segmentation
from liveloop_core.formats import decode
from liveloop_core.log.dead_letters import UNREADABLE
from liveloop_core.log.step_rows import read_steps
from liveloop_core.log.steps import holds_steps
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadySegment
from liveloop_proto.v1.record_pb2 import Record, RecordBatch
from liveloop_trainer.steps.cutting import MAX_EPISODE_STEPS, Cutter, Harvest
from liveloop_trainer.steps.linking import Episode

MAX_OPEN_BYTES = 256 << 20  # beyond it, the episodes that have been silent longest are given up

_EPISODE_BYTES, _ENTRIES_PER_READ = 2048, 64


def whole_episodes(client: Redis, policy: str) -> Iterator[ReadySegment]:
    """Each from its step 0, as one segment."""
    return _link(_records(client, Keys(policy).records))


def _records(client: Redis, stream: str) -> Iterator[Record]:
    """Up to the present end, as the policy may log faster than this reads."""
    for end, _ in client.xrevrange(stream, count=1):
        start = b"-"
        while entries := client.xrange(stream, start, end, _ENTRIES_PER_READ):
            start = b"(" + entries[-1][0]
            for _, fields in entries:
                with suppress(*UNREADABLE):  # its own trainer reports what is damaged
                    yield from filter(holds_steps, decode(RecordBatch, fields[b"batch"]).records)


def _link(records: Iterator[Record]) -> Iterator[ReadySegment]:
    """Linked as the join links them, so a retried step counts once."""
    harvest, config, held = Harvest(), Segmentation(MAX_EPISODE_STEPS, whole_episodes=True), 0
    under_way: dict[tuple[str, bytes], tuple[Episode, int]] = {}  # with its bytes, the longest silent first
    for record in records:
        try:
            layout, names, tasks, rows = read_steps(record)
        except ValueError:
            continue
        for name, task, row in zip(names, tasks, rows, strict=True):
            if not name:
                continue
            episode, before = under_way.pop((name, layout.columns), (None, 0))
            if not episode:
                episode = Episode(
                    OpenEpisode(), Cutter(name, OpenEpisode(), layout, config, harvest, _no_shelf)
                )
            if task or not row.step:
                episode.cutter.task = task or "default"
            episode.add(row)
            size = _EPISODE_BYTES if row.ends else max(before, _EPISODE_BYTES) + layout.size
            under_way[name, layout.columns], held = (episode, size), held + size - before
        while held > MAX_OPEN_BYTES:
            held -= under_way.pop(next(iter(under_way)))[1]
        yield from harvest.segments
        harvest.segments, harvest.returns, harvest.outcomes = [], [], Harvest().outcomes


def _no_shelf(name: str) -> bytes:
    return b""
