"""A logged step, as the admin API shows it."""

import math
from base64 import b64encode
from typing import Any

import numpy as np

from liveloop_policies.control import steps
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.packing import Unreadable
from liveloop_policies.control.spaces import Flat, Leaf, Spaces
from liveloop_proto.v1.record_pb2 import Record

Json = dict[str, Any]


def describe_step(record: Record, blueprint: Blueprint, is_brief: bool = False) -> Json | None:
    """Of a segment, its first step. None if it is damaged. A brief one has no pixels and no candidates."""
    try:
        rows = blueprint.rows_in(record.control, any_state=True, with_pieces=not is_brief)[:1]
    except Unreadable:
        return None
    if not len(rows):
        return None
    row = rows[0]
    spaces = blueprint.spaces
    ending = next((name for name in ("terminated", "truncated") if row[name]), None)
    action = _action(row, spaces)
    count = int(steps.offered(rows)[0]) if spaces.candidate.leaves else None
    candidates = [_unflatten(own, spaces.candidate) for own in row["candidates"][:count]]
    observed = {}
    for column, name in steps.PICTURES.items():
        flat = getattr(spaces, name)
        observed[name] = _unflatten(
            row[name], flat, row[column] if flat.picture_bytes and not is_brief else None
        )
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
        **observed,
        "candidates": candidates or None,
        "action_mask": row["action_mask"][:count].tolist(),
        "state": row["state"].tolist(),
        "value": float(row["value"]),
        **(dict.fromkeys(action) if ending else action),
    }


def _action(row: np.void, spaces: Spaces) -> Json:
    flat = row["action"]
    if spaces.candidate.leaves and (
        spaces.show or len(flat) > 1
    ):  # as long as it was, whatever `show` now is
        action = sampled = [int(place) - 1 for place in flat if place]
    else:
        action = spaces.plain_actions(spaces.as_actions(flat[None]))[0]
        sampled = _unflatten(flat, spaces.action)
    return {"action": action, "sampled_action": sampled, "logprob": float(row["logprob"])}


def _unflatten(numbers: Any, flat: Flat, pictures: Any = None) -> Any:
    """As the caller would write it, but that a category is its hash. None where there is no such space."""
    return flat.nest([_value(leaf, numbers, pictures) for leaf in flat.leaves])


def _value(leaf: Leaf, numbers: Any, pictures: Any) -> Any:
    if leaf.kind == "picture":
        if pictures is None:
            return f"picture {'x'.join(map(str, leaf.shape))}"
        return b64encode(pictures[leaf.columns].tobytes()).decode()
    values = numbers[leaf.columns].tolist()
    if leaf.kind == "category":
        values = [f"#{int(own):06x}" if own else None for own in values]
    elif leaf.kind == "choices":
        values = [
            None if math.isnan(own) else int(own) + start
            for own, start in zip(values, leaf.starts, strict=True)
        ]
    else:
        values = [None if math.isnan(own) else own for own in values]
    return np.array(values, object).reshape(leaf.shape).tolist()
