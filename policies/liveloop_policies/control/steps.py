"""The columns of a control policy's steps, in memory. `packing.py` turns such rows into what is logged."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from liveloop_core.log.step_rows import Steps, pack
from liveloop_policies.control.spaces import Spaces
from liveloop_proto.v1.record_pb2 import ControlInput, Output, Record

Columns = dict[str, torch.Tensor]
RowType = np.dtype[np.void]

PICTURES = {"pictures": "observation", "critic_pictures": "critic_observation"}  # with the space of each
OFFER = ("candidates", "distribution", "action_mask")  # with candidates, these have a place for each
LISTS = ("action", "executed_action")  # and these one for each that is shown
EXCLUDED = -1e30  # the `distribution` of a candidate that was not offered


def row_type(spaces: Spaces, state_size: int) -> RowType:
    """`record.proto` says what each column holds."""
    action = spaces.action
    vectors = {
        "observation": (spaces.observation.width,),
        "critic_observation": (spaces.critic_observation.width,),
        "candidates": spaces.candidates,
        "state": (state_size,),
        "executed_action": (action.width,),
        "action": (action.width,),
        "distribution": (spaces.distribution_width,),
    }
    fields: list[Any] = [("attempt", "<u8"), ("follows", "<u8"), ("reward", "<f8"), ("step", "<u4")]
    fields += [("version", "<u4"), ("logprob", "<f4"), ("value", "<f4"), ("target_return", "<f4")]
    fields += [(name, "<f4", shape) for name, shape in vectors.items()]
    fields += [(name, "|b1") for name in ("terminated", "truncated", "overridden", "deterministic")]
    fields += [("action_mask", "|b1", (sum(spaces.choices),)), ("fallback", "|b1")]
    for name, space in PICTURES.items():
        size = getattr(spaces, space).picture_bytes
        if size:
            fields.append((name, "|u1", (size,)))
    return np.dtype(fields)


def has_candidates(kind: RowType) -> bool:
    return bool(kind["candidates"].shape[1])


@lru_cache(maxsize=1024)
def with_room(kind: RowType, candidates: int, shown: int) -> RowType:
    """The same columns, with places for so many candidates and for a list so long."""
    sizes = dict.fromkeys(OFFER, candidates) | dict.fromkeys(LISTS, shown)
    fields = []
    for name in kind.names or ():
        shape = kind[name].shape
        fields.append((name, kind[name].base, (sizes[name], *shape[1:]) if name in sizes else shape))
    return np.dtype(fields)


def filled(kind: RowType, columns: Mapping[str, Any]) -> Steps:
    """New rows. The columns may have fewer places for candidates, or shorter lists, or be absent."""
    rows = np.zeros(len(columns["step"]), kind)
    varying = (*OFFER, *LISTS) if has_candidates(kind) else ()
    if varying:
        rows["distribution"] = EXCLUDED
    for name, values in columns.items():
        if name not in varying:
            rows[name] = values
        else:
            rows[name][:, : values.shape[1]] = values
    return rows


def joined(parts: Sequence[Steps]) -> Steps:
    """End to end, with the room that the widest needs."""
    kind = parts[0].dtype
    if has_candidates(kind):
        sizes = (max(part.dtype[name].shape[0] for part in parts) for name in ("action_mask", "action"))
        kind = with_room(kind, *sizes)
    names = kind.names or ()
    alike = [own if own.dtype == kind else filled(kind, {name: own[name] for name in names}) for own in parts]
    return np.frombuffer(bytearray().join(part.tobytes() for part in alike), kind)


def offered(steps: Steps) -> np.ndarray[Any, np.dtype[np.int64]]:
    """How many candidates each row has, up to the last that may be chosen. An episode's end needs one."""
    mask = steps["action_mask"]
    counts: np.ndarray[Any, np.dtype[np.int64]] = (mask.shape[-1] - mask[..., ::-1].argmax(-1)) * mask.any(-1)
    counts[steps["terminated"] | steps["truncated"]] = 1
    return counts


def as_columns(steps: Steps, is_narrow: bool = False) -> Columns:
    """All that a network may read, as float32 but for the mask, the step's number and the uint8 pictures.

    Narrow ones have room only for the most candidates that a row offers.
    """
    numbers = ["observation", "critic_observation", "candidates", "state", "executed_action", "action"]
    numbers += ["distribution", "reward", "target_return", "overridden", "fallback"]
    kinds: dict[str, Any] = dict.fromkeys(numbers, np.float32) | {"action_mask": np.bool_, "step": np.int64}
    arrays = {name: steps[name] for name in kinds}
    if is_narrow and has_candidates(steps.dtype):
        room = int(offered(steps).max(initial=1))
        arrays |= {name: steps[name][:, :room] for name in OFFER}
    for name in PICTURES:
        kinds[name] = np.uint8
        arrays[name] = steps[name] if name in (steps.dtype.names or ()) else np.empty((*steps.shape, 0))
    return {name: torch.from_numpy(np.array(arrays[name], kind, order="C")) for name, kind in kinds.items()}


def lone_record(step: Steps, packed: ControlInput | None = None) -> Record:
    """Of one row that is an episode to itself, and is rewarded by its id."""
    output = Output(logprobs=step["logprob"].tolist(), values=step["value"].tolist(), delivered=1)
    output.deterministic = bool(step["deterministic"][0])
    control = pack(step) if packed is None else packed
    return Record(version=int(step["version"][0]), dtype="float32", control=control, outputs=[output])
