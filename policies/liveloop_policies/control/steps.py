"""The columns of a control policy's steps. `liveloop_core.log.step_rows` packs such rows for the log."""

from typing import Any

import numpy as np
import torch

from liveloop_core.log.step_rows import Steps, pack
from liveloop_policies.control.spaces import Spaces
from liveloop_proto.v1.record_pb2 import Output, Record

Columns = dict[str, torch.Tensor]


def row_type(spaces: Spaces, state_size: int) -> np.dtype[np.void]:
    """`record.proto` says what each column holds."""
    action, choices = spaces.action.width, sum(spaces.choices)
    vectors = {
        "observation": (spaces.observation.width,),
        "critic_observation": (spaces.critic_observation.width,),
        "candidates": spaces.candidates,
        "state": (state_size,),
        "executed_action": (action,),
        "action": (action,),
        "distribution": (choices or 2 * action,),
    }
    fields: list[Any] = [("attempt", "<u8"), ("follows", "<u8"), ("reward", "<f8"), ("step", "<u4")]
    fields += [("version", "<u4"), ("logprob", "<f4"), ("value", "<f4"), ("target_return", "<f4")]
    fields += [(name, "<f4", shape) for name, shape in vectors.items()]
    fields += [(name, "|b1") for name in ("terminated", "truncated", "overridden", "deterministic")]
    return np.dtype([*fields, ("action_mask", "|b1", (choices,))])


def as_columns(steps: Steps) -> Columns:
    """All that a network may read, as float32 but for the mask and the step's number."""
    numbers = ["observation", "critic_observation", "candidates", "state", "executed_action", "action"]
    numbers += ["distribution", "reward", "target_return", "overridden"]
    kinds: dict[str, Any] = dict.fromkeys(numbers, np.float32) | {"action_mask": np.bool_, "step": np.int64}
    return {name: torch.from_numpy(np.array(steps[name], kind, order="C")) for name, kind in kinds.items()}


def lone_record(step: Steps) -> Record:
    """Of one row that is an episode to itself, and is rewarded by its id."""
    output = Output(logprobs=step["logprob"].tolist(), values=step["value"].tolist(), delivered=1)
    output.deterministic = bool(step["deterministic"][0])
    return Record(version=int(step["version"][0]), dtype="float32", control=pack(step), outputs=[output])
