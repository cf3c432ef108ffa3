"""Another policy's logged episodes, as the replay buffer holds them."""

from collections.abc import Iterable, Iterator

import numpy as np

from liveloop_core.errors import ConfigError
from liveloop_core.log.pieces import PIECES
from liveloop_core.log.step_rows import Steps, segment_record, segment_rows
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.hindsight.replay import RelabelledEpisode, relabel
from liveloop_policies.interfaces import Answer
from liveloop_proto.v1.ledger_pb2 import ReadySegment

_SHAPED_BY_SPACES = ("observation", "action", "executed_action", "action_mask", "candidates")
_COPIED = (*_SHAPED_BY_SPACES, "step", "reward", "overridden", "terminated", "truncated")


def relabelled_episodes(
    segments: Iterable[ReadySegment], blueprint: Blueprint
) -> Iterator[RelabelledEpisode]:
    """Those that were sampled throughout. Raises ConfigError unless they are of the blueprint's spaces."""
    for segment in segments:
        logged = segment_rows(segment)
        rows = _converted(logged, blueprint)
        if logged["deterministic"][:-1].any():
            continue
        episode = relabel(rows, segment.task)
        if episode is None:
            continue
        fault = blueprint.fault(Answer(segment_record(rows)))
        if fault:
            raise ConfigError(f"the episode {segment.episode_id!r} does not fit: {fault}")
        yield episode


def _converted(logged: Steps, blueprint: Blueprint) -> Steps:
    if PIECES in (logged.dtype.names or ()):
        raise ConfigError("its spaces differ: it has pictures or candidates")
    rows = np.zeros(len(logged), blueprint.row_type)
    for name in _COPIED:
        theirs = logged[name].shape[1:]
        ours = rows[name].shape[1:]
        if theirs != ours:
            raise ConfigError(f"its spaces differ: {name} is shaped {theirs} there, and {ours} here")
        rows[name] = logged[name]
    if "fallback" in (logged.dtype.names or ()):
        rows["fallback"] = logged["fallback"]
    return rows
