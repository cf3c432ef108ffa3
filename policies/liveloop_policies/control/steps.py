"""Steps as rows of one numpy record type, which is how they are served, logged, joined and scored."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from liveloop_policies.control.spaces import Spaces
from liveloop_proto.v1.record_pb2 import Column, ControlInput, EpisodeEnd, Output, Record

Steps = npt.NDArray[np.void]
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


def describe(kind: np.dtype[np.void]) -> list[Column]:
    return [Column(name=name, dtype=kind[name].base.str, shape=kind[name].shape) for name in kind.names or ()]


def pack(steps: Steps) -> ControlInput:
    return ControlInput(columns=describe(steps.dtype), rows=steps.tobytes())


def unpack(packed: ControlInput) -> Steps:
    """Read-only. Raises ValueError or TypeError if it is damaged."""
    kind = np.dtype([(column.name, column.dtype, tuple(column.shape)) for column in packed.columns])
    return np.frombuffer(packed.rows, kind)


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


def segment_record(steps: Steps) -> Record:
    """Of consecutive rows of an episode. The last brings only a reward and a value, or the episode's end."""
    taken, following = steps[:-1], steps[1:]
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
    record = Record(version=versions[0], dtype="float32", control=pack(steps), outputs=[output])
    record.context.step = int(steps["step"][0])
    if steps["terminated"][-1]:
        record.context.episode_end = EpisodeEnd.EPISODE_END_TERMINATED
    elif steps["truncated"][-1]:
        record.context.episode_end = EpisodeEnd.EPISODE_END_TRUNCATED
    return record
