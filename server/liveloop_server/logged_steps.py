"""The logged steps of a control policy: one by one, with their outcomes."""

import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from liveloop_core.log import step_rows
from liveloop_core.log.fates import GREEDY, TRAINED, WAITING
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.outcomes import Outcome
from liveloop_core.log.pieces import needed
from liveloop_core.log.steps import labels_at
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
        packed = ControlInput.FromString(step_rows.described(logged.control))
        packed.rows = self.row.tobytes()
        packed.pieces.extend(needed(logged.control.pieces, packed, packed.rows))
        record = Record(
            id=self.id,
            policy=logged.policy,
            created_ms=logged.created_ms,
            version=int(self.row["version"]),
            assignment=logged.assignment,
            control=packed,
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
