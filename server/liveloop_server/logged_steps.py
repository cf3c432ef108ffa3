"""The logged steps of a control policy: one by one, with their outcomes, and as the admin API shows them."""

import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from liveloop_core.log import step_rows
from liveloop_core.log.fates import GREEDY, TRAINED, WAITING
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.outcomes import Outcome
from liveloop_core.log.steps import labels_at
from liveloop_policies.control.spaces import Flat, Spaces
from liveloop_proto.v1.ledger_pb2 import StepOutcomes
from liveloop_proto.v1.record_pb2 import Context, ControlInput, Output, Record

Json = dict[str, Any]

_SIGN = 1 << 63  # SQLite's integers are signed


class Step(NamedTuple):
    """A row of a record of many."""

    logged: Record
    place: int
    row: np.void
    attempt: int
    is_end: bool  # of its episode. It was given no action, so it is no inference
    is_greedy: bool

    @property
    def id(self) -> str:
        logged = self.logged
        nonce = self.attempt.to_bytes(8)
        return str(InferenceId(logged.policy, created_ms=logged.created_ms, nonce=nonce, is_step=True))

    def record(self) -> Record:
        """As if it had been logged alone."""
        logged = self.logged
        packed = logged.control
        record = Record(
            id=self.id,
            policy=logged.policy,
            created_ms=logged.created_ms,
            version=int(self.row["version"]),
            assignment=logged.assignment,
            control=ControlInput(columns=packed.columns, rows=self.row.tobytes()),
            outputs=[Output()],
        )
        record.context.MergeFrom(Context(**labels_at(logged, self.place)._asdict()))
        return record


def rows_in(record: Record) -> Sequence[np.void]:
    """None if it is damaged, and the join then sets it aside."""
    with suppress(ValueError, TypeError):
        rows: Any = step_rows.unpack(record.control)
        if len(rows) == len(record.control.episode_ids) or (record.outputs and len(rows)):
            return rows  # type: ignore[no-any-return]
    return []


def steps_in(record: Record, places: Iterable[int]) -> Iterator[Step]:
    """A row with no episode has been deleted."""
    rows = rows_in(record)
    for place in places:
        if place < len(rows) and record.control.episode_ids[place]:
            row = rows[place]
            is_end = bool(row["terminated"] or row["truncated"])
            yield Step(record, place, row, int(row["attempt"]), is_end, bool(row["deterministic"]))


class StepOutcomeTable:
    """The steps' rewards and fates, which are logged apart from them and are too many for memory."""

    def __init__(self, path: Path | str) -> None:
        """An empty path is a temporary file. One thread at a time."""
        self._database = sqlite3.connect(path, check_same_thread=False)
        self._database.executescript("""
            PRAGMA journal_mode = OFF;
            PRAGMA synchronous = OFF;
            CREATE TABLE steps (attempt INTEGER PRIMARY KEY, reward REAL, fate TEXT, version INTEGER);
        """)

    def add(self, note: StepOutcomes) -> None:
        rewards = (reward if math.isfinite(reward) else None for reward in note.rewards)
        self._database.executemany(
            "INSERT INTO steps (attempt, reward) VALUES (?, ?) "
            "ON CONFLICT (attempt) DO UPDATE SET reward = excluded.reward",
            zip((attempt - _SIGN for attempt in note.rewarded), rewards, strict=False),
        )
        self._database.executemany(
            "INSERT INTO steps (attempt, fate, version) VALUES (?, ?, ?) "
            "ON CONFLICT (attempt) DO UPDATE SET fate = excluded.fate, version = excluded.version",
            ((attempt - _SIGN, own.fate, note.version) for own in note.fates for attempt in own.attempts),
        )

    def of(self, steps: Sequence[Step]) -> dict[int, Outcome]:
        """By attempt, for steps of one record, which lie next to each other."""
        attempts = [step.attempt for step in steps]
        span = min(attempts, default=0) - _SIGN, max(attempts, default=0) - _SIGN
        found = self._database.execute("SELECT * FROM steps WHERE attempt BETWEEN ? AND ?", span)
        known = {attempt + _SIGN: rest for attempt, *rest in found}
        outcomes = {}
        for step in steps:
            reward, fate, version = known.get(step.attempt, (None, None, None))
            own_fate = GREEDY if step.is_greedy else fate or WAITING
            outcomes[step.attempt] = Outcome(own_fate, reward, version if fate == TRAINED else None)
        return outcomes

    def close(self) -> None:
        self._database.close()


def describe_step(record: Record, spaces: Spaces) -> Json | None:
    """Of a segment, its first step. None if it is damaged."""
    rows = rows_in(record)
    if not len(rows):
        return None
    row = rows[0]
    ending = next((name for name in ("terminated", "truncated") if row[name]), None)
    action = _action(row, spaces)
    return {
        "policy_version": int(row["version"]),
        "created_ms": record.created_ms,
        "arm": record.assignment.arm,
        "episode_id": record.context.episode_id or None,
        "task": record.context.task or None,
        "user": record.context.user or None,
        "step": int(row["step"]),
        "steps": len(record.outputs[0].rewards) or None,
        "episode_end": ending,
        **_inputs(row, spaces),
        **(dict.fromkeys(action) if ending else action),
    }


def _inputs(row: np.void, spaces: Spaces) -> Json:
    return {
        "observation": _unflatten(row["observation"], spaces.observation),
        "critic_observation": _unflatten(row["critic_observation"], spaces.critic_observation),
        "candidates": row["candidates"].tolist() or None,
        "action_mask": row["action_mask"].tolist(),
        "state": row["state"].tolist(),
        "value": float(row["value"]),
    }


def _action(row: np.void, spaces: Spaces) -> Json:
    return {
        "action": spaces.as_actions(row["action"][None])[0].tolist(),
        "sampled_action": _unflatten(row["action"], spaces.action),
        "logprob": float(row["logprob"]),
    }


def _unflatten(numbers: npt.NDArray[np.float32], flat: Flat) -> Any:
    """As the caller would write it. None where there is no such space."""
    tree: Json = {}
    for leaf in flat.leaves:
        part = numbers[leaf.columns].astype(np.int64) + leaf.starts if leaf.sizes else numbers[leaf.columns]
        branch = tree
        *path, last = ("", *leaf.path)
        for key in path:
            branch = branch.setdefault(key, {})
        branch[last] = part.reshape(leaf.shape).tolist()
    return tree.get("")
