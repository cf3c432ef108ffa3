"""Steps as rows of one numpy record type, which is how they are served, logged, joined and scored.

A family chooses its own columns. The log needs only those of `_REQUIRED`, and carries the rest as bytes.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from google.protobuf.message import DecodeError

from liveloop_proto.v1.ledger_pb2 import ReadySegment
from liveloop_proto.v1.record_pb2 import Column, ControlInput, EpisodeEnd, Output, Record

Steps = npt.NDArray[np.void]

# In the order of `Row`.
_LINKED_BY = {
    "attempt": "<u8",
    "follows": "<u8",
    "reward": "<f8",
    "step": "<u4",
    "version": "<u4",
    "terminated": "|b1",
    "truncated": "|b1",
    "overridden": "|b1",
    "deterministic": "|b1",
}
_REQUIRED = _LINKED_BY | {"logprob": "<f4", "value": "<f4"}
OPTIONAL = {"fallback"}  # false in rows that were logged before there was such a column


def describe(kind: np.dtype[np.void]) -> list[Column]:
    return [Column(name=name, dtype=kind[name].base.str, shape=kind[name].shape) for name in kind.names or ()]


def pack(steps: Steps) -> ControlInput:
    return ControlInput(columns=describe(steps.dtype), rows=steps.tobytes())


def described(packed: ControlInput) -> bytes:
    """All of it that says how its rows are laid out: a ControlInput with no rows."""
    blank = ControlInput(columns=packed.columns, features=packed.features, piece_bytes=packed.piece_bytes)
    return blank.SerializeToString()


def unpack(packed: ControlInput) -> Steps:
    """As they are logged, and read-only. Raises ValueError or TypeError if it is damaged."""
    kind = np.dtype([(column.name, column.dtype, tuple(column.shape)) for column in packed.columns])
    return np.frombuffer(packed.rows, kind)


def segment_record(steps: Steps, packed: ControlInput | None = None) -> Record:
    """Of consecutive rows of an episode. The last brings only a reward and a value, or the episode's end."""
    taken = steps[:-1]
    following = steps[1:]
    output = Output(
        logprobs=taken["logprob"].tolist(),
        values=steps["value"].tolist(),
        delivered=len(taken),
        rewards=following["reward"].tolist(),
        uncredited=np.flatnonzero(following["overridden"] | taken["deterministic"]).tolist(),
    )
    versions = taken["version"].tolist()
    for start, version in enumerate(versions):
        if not start or version != versions[start - 1]:
            output.spans.add(start=start, version=version)
    control = pack(steps) if packed is None else packed
    record = Record(version=versions[0], dtype="float32", control=control, outputs=[output])
    record.context.step = int(steps["step"][0])
    if steps["terminated"][-1]:
        record.context.episode_end = EpisodeEnd.EPISODE_END_TERMINATED
    elif steps["truncated"][-1]:
        record.context.episode_end = EpisodeEnd.EPISODE_END_TRUNCATED
    return record


class Row(NamedTuple):
    """One try at a step, as the join handles it: a few fields, and the whole row as bytes."""

    attempt: int  # names this try
    follows: int  # the try at the step before that the caller went on from; 0 if it did not say
    reward: float  # for the action before
    step: int
    version: int
    terminated: bool
    truncated: bool
    overridden: bool  # the caller replaced the action before
    deterministic: bool
    data: bytes
    created_ms: int

    @property
    def ends(self) -> bool:
        return self.terminated or self.truncated


class Layout:
    """How to read rows that have these columns."""

    def __init__(self, columns: bytes) -> None:
        """Raises ValueError unless these are the columns of steps."""
        try:
            blank = ControlInput.FromString(columns)
            kind = unpack(blank).dtype
            fields: Mapping[str, Any] = kind.fields or {}
            fits = all(fields[name][0] == dtype for name, dtype in _REQUIRED.items())
        except (DecodeError, KeyError, TypeError, SyntaxError) as error:
            raise ValueError(f"its columns cannot be read: {error!r}") from None
        is_numeric = all(field[0].base.kind in "biuf" for field in fields.values())
        if not fits or not is_numeric or describe(kind) != list(blank.columns):
            raise ValueError("its columns are not those of steps")
        self.columns = columns
        self.blank = blank
        self.size = kind.itemsize
        self.weight = self.size + blank.piece_bytes  # the most that a row costs, with its pieces
        self._kind = kind
        # `data` overlaps all the other fields, so that one `tolist` gives a row both ways.
        self._view = np.dtype(
            {
                "names": [*_LINKED_BY, "data"],
                "formats": [*_LINKED_BY.values(), f"V{self.size}"],
                "offsets": [*(fields[name][1] for name in _LINKED_BY), 0],
            }
        )

    def array(self, data: bytes) -> Steps:
        return np.frombuffer(data, self._kind)

    def rows(self, data: bytes, created_ms: list[int]) -> list[Row]:
        """Raises ValueError unless there is one for each time."""
        found = np.frombuffer(data, self._view).tolist()
        return [Row._make((*fields, time)) for fields, time in zip(found, created_ms, strict=True)]

    def fitted(self, row: Row, its: "Layout") -> Row | None:
        """A row of another layout in this one, if the two differ in nothing that it holds."""
        logged = its.array(row.data)
        own = np.zeros(1, self._kind)
        names = set(own.dtype.names or ())
        its_names = set(logged.dtype.names or ())
        if self.blank.features != its.blank.features or (names ^ its_names) - OPTIONAL:
            return None
        if any(logged[name].any() for name in its_names - names):
            return None
        for name in names & its_names:
            if own.dtype[name] != logged.dtype[name]:
                return None
            own[name] = logged[name]
        return row._replace(data=own.tobytes())

    def sampled(self, data: bytes) -> tuple[list[int], list[int]]:
        """The attempts of a segment's sampled actions: those that may teach, and those replaced in vain.

        An override teaches what was done in its place, unless that was a fallback, or the very same action.
        """
        rows = self.array(data)
        attempts = rows["attempt"][:-1]
        is_sampled = ~rows["deterministic"][:-1]
        was_overridden = rows["overridden"][1:]
        if was_overridden.any() and {"fallback", "action", "executed_action"} <= set(rows.dtype.names or ()):
            is_same = (rows["executed_action"][1:] == rows["action"][:-1]).all(1)
            was_overridden = was_overridden & (rows["fallback"][1:] | is_same)
        return attempts[is_sampled & ~was_overridden].tolist(), attempts[is_sampled & was_overridden].tolist()


layout_of = lru_cache(maxsize=16)(Layout)


class LoggedSteps(NamedTuple):
    """The steps of many episodes that a server logged together. The lists are in the same order."""

    layout: Layout
    episode_ids: list[str]  # empty for a row that was deleted, which is all zeros
    tasks: list[str]
    rows: list[Row]


def read_steps(record: Record) -> LoggedSteps:
    """Raises ValueError if it is damaged."""
    packed = record.control
    layout = layout_of(described(packed))
    names = list(packed.episode_ids)
    rows = layout.rows(packed.rows, [record.created_ms] * len(names))
    tasks = list(packed.tasks) or [""] * len(names)
    is_named = all(names) or all(name or not row.attempt for name, row in zip(names, rows, strict=True))
    if not is_named or len(tasks) != len(names):
        raise ValueError("its episodes and tasks do not match up")
    return LoggedSteps(layout, names, tasks, rows)


def segment_rows(segment: ReadySegment) -> Steps:
    return layout_of(segment.columns).array(segment.rows)


def credited(segment: ReadySegment) -> list[int]:
    """The attempts of the steps that await the segment's fate."""
    executed, _ = layout_of(segment.columns).sampled(segment.rows)
    return executed


def step_rewards(record: Record) -> list[tuple[int, float, bool]]:
    """Each row's step, reward, and whether it ends its episode. Raises ValueError, TypeError or KeyError."""
    rows = unpack(record.control)[["step", "reward", "terminated", "truncated"]].tolist()
    return [(step, reward, terminated or truncated) for step, reward, terminated, truncated in rows]


def attempts_at(record: Record, places: list[int]) -> list[int]:
    """Of those rows that were given an action. A damaged record has none."""
    try:
        rows = unpack(record.control)[places]
        attempts: list[int] = rows["attempt"][~(rows["terminated"] | rows["truncated"])].tolist()
    except (ValueError, TypeError, IndexError):
        return []
    return attempts


def awaiting_fate(columns: bytes, data: bytes) -> list[int]:
    """The attempts of an open episode's rows that have no fate yet. Raises ValueError if they are damaged."""
    rows = layout_of(columns).array(data)
    is_settled = rows["deterministic"] | rows["terminated"] | rows["truncated"]
    attempts: list[int] = rows["attempt"][~is_settled].tolist()
    return attempts


def as_record(segment: ReadySegment) -> Record:
    rows = segment_rows(segment)
    packed = ControlInput.FromString(segment.columns)
    packed.rows = segment.rows
    packed.pieces.extend(segment.pieces)
    record = segment_record(rows, packed)
    record.id = f"{segment.episode_id}/{record.context.step}/{int(rows['attempt'][0]):016x}"
    record.context.episode_id = segment.episode_id
    record.context.task = segment.task
    record.context.user = segment.user
    record.context.metadata = segment.metadata
    record.created_ms = segment.first_ms
    return record
