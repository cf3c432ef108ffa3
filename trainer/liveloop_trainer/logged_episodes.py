"""Another policy's episodes, read from its `records` stream. Nothing is acknowledged or changed."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from liveloop_core.config import HindsightConfig
from liveloop_core.errors import ConfigError
from liveloop_core.formats import decode
from liveloop_core.log.dead_letters import UNREADABLE
from liveloop_core.log.steps import holds_steps
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_policies.control.scorer import ControlScorer
from liveloop_policies.control.steps import Steps, segment_record
from liveloop_policies.interfaces import Answer
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadySegment
from liveloop_proto.v1.record_pb2 import Record, RecordBatch
from liveloop_trainer import replay
from liveloop_trainer.join.cutting import Cutter, Harvest
from liveloop_trainer.join.episode import Episode
from liveloop_trainer.join.step_rows import layout_of, read_rows

MAX_OPEN_BYTES = 256 << 20  # beyond it, the episodes that have been silent longest are given up

_EPISODE_BYTES, _ENTRIES_PER_READ = 2048, 64
_SHAPED_BY_SPACES = ("observation", "action", "executed_action", "action_mask", "candidates")
_COPIED = (*_SHAPED_BY_SPACES, "step", "reward", "overridden", "terminated", "truncated")


def logged_episodes(client: Redis, policy: str, scorer: ControlScorer) -> Iterator[replay.Episode]:
    """Those that were sampled throughout. Raises ConfigError unless they are of the scorer's spaces."""
    for segment in _whole_episodes(_records(client, Keys(policy).records)):
        logged = layout_of(segment.columns).array(segment.rows)
        rows = _converted(logged, scorer)
        if not logged["deterministic"][:-1].any() and (episode := replay.relabel(rows, segment.task)):
            if fault := scorer.fault(Answer(segment_record(rows))):
                raise ConfigError(f"the episode {segment.episode_id!r} does not fit: {fault}")
            yield episode


def _records(client: Redis, stream: str) -> Iterator[Record]:
    """Up to the present end, as the policy may log faster than this reads."""
    for end, _ in client.xrevrange(stream, count=1):
        start = b"-"
        while entries := client.xrange(stream, start, end, _ENTRIES_PER_READ):
            start = b"(" + entries[-1][0]
            for _, fields in entries:
                with suppress(*UNREADABLE):  # its own trainer reports what is damaged
                    yield from filter(holds_steps, decode(RecordBatch, fields[b"batch"]).records)


def _whole_episodes(records: Iterator[Record]) -> Iterator[ReadySegment]:
    """Linked as the join links them, so a retried step counts once."""
    harvest, config, held = Harvest(), HindsightConfig(), 0
    under_way: dict[tuple[str, bytes], tuple[Episode, int]] = {}  # with its bytes, the longest silent first
    for record in records:
        try:
            layout, rows = read_rows(record)
        except ValueError:
            continue
        tasks = record.control.tasks or [""] * len(rows)
        for name, task, row in zip(record.control.episode_ids, tasks, rows, strict=True):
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


def _converted(logged: Steps, scorer: ControlScorer) -> Steps:
    rows = np.zeros(len(logged), scorer.row_type)
    for name in _COPIED:
        if (theirs := logged[name].shape[1:]) != (ours := rows[name].shape[1:]):
            raise ConfigError(f"its spaces differ: {name} is shaped {theirs} there, and {ours} here")
        rows[name] = logged[name]
    return rows
