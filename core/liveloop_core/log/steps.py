"""What the books need to know of a record of steps, read without numpy."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from liveloop_core.log.pieces import needed
from liveloop_proto.v1.record_pb2 import ControlInput, Record


class Labels(NamedTuple):
    """What a step said of itself. Each is empty if it was not given."""

    episode_id: str
    task: str
    user: str
    metadata: str  # JSON


def holds_steps(record: Record) -> bool:
    """Whether it holds steps of episodes, as a server logs them."""
    return record.HasField("control") and not record.outputs


def count_inferences(record: Record) -> int:
    """Its choices, or the steps in it that were given an action. A damaged record has a count too."""
    if not holds_steps(record):
        return len(record.outputs)
    try:
        ends = _flags(record.control, "terminated", "truncated")
    except (KeyError, ValueError):
        return len(record.control.episode_ids)
    return sum(not (terminated or truncated) for terminated, truncated in zip(*ends, strict=False))


def row_episodes(record: Record) -> Sequence[str]:
    """The episode of each row, which is empty once the row is deleted. A record of answers has no rows."""
    return record.control.episode_ids


def pieces_in(record: Record) -> dict[bytes, bytes]:
    """The frames and candidates that its rows name, by their names."""
    return {piece.name: piece.data for piece in record.control.pieces}


def has_column(record: Record, name: str) -> bool:
    return any(column.name == name for column in reversed(record.control.columns))


def row_users(record: Record) -> Sequence[str]:
    """The user of each row, which is empty where it names none."""
    return _for_each_row(record, record.control.users)


def row_metadata(record: Record) -> Sequence[str]:
    return _for_each_row(record, record.control.metadata)


def labels_at(record: Record, row: int) -> Labels:
    packed = record.control
    lists = (packed.episode_ids, packed.tasks, packed.users, packed.metadata)
    return Labels(*(own[row] if row < len(own) else "" for own in lists))


def has_only_continuous_actions(record: Record) -> bool:
    """Its mask of discrete actions is then empty."""
    return any(own.name == "action_mask" and not any(own.shape) for own in record.control.columns)


def blank_rows(record: Record, rows: list[int]) -> Record:
    """Returns what they held. They keep their places, since a step's id names its row."""
    packed = record.control
    data = bytearray(packed.rows)
    size = len(data) // max(1, len(packed.episode_ids))
    erased = ControlInput(columns=packed.columns)
    contents = []
    for at in rows:
        place = slice(at * size, (at + 1) * size)
        contents.append(data[place])
        erased.episode_ids.append(packed.episode_ids[at])
        data[place] = bytes(size)
        packed.episode_ids[at] = ""
        for labels in (packed.tasks, packed.users, packed.metadata):
            if at < len(labels):
                labels[at] = ""
    packed.rows = bytes(data)
    if packed.pieces:
        left = ControlInput(pieces=needed(packed.pieces, packed, packed.rows))
        packed.ClearField("pieces")
        packed.MergeFrom(left)
    erased.rows = b"".join(contents)
    return Record(control=erased)


def _for_each_row(record: Record, labels: Sequence[str]) -> list[str]:
    count = len(record.control.episode_ids)
    return [*labels[:count], *[""] * (count - len(labels))]


def _flags(packed: ControlInput, *names: str) -> list[bytes]:
    """Each of these columns, which are one byte wide."""
    offsets = {}
    size = 0
    rows = packed.rows
    for column in packed.columns:
        offsets[column.name] = size
        size += int(column.dtype[2:]) * prod(column.shape)
    if len(rows) != size * len(packed.episode_ids):
        raise ValueError("the rows do not fit their columns")
    return [rows[offsets[name] :: size] for name in names]
