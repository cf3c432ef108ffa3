"""What the books need to know of a record of control steps, read without numpy."""

from math import prod

from liveloop_proto.v1.record_pb2 import ControlInput, Record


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


def _flags(packed: ControlInput, *names: str) -> list[bytes]:
    """Each of these columns, which are one byte wide."""
    offsets, size, rows = {}, 0, packed.rows
    for column in packed.columns:
        offsets[column.name] = size
        size += int(column.dtype[2:]) * prod(column.shape)
    if len(rows) != size * len(packed.episode_ids):
        raise ValueError("the rows do not fit their columns")
    return [rows[offsets[name] :: size] for name in names]
