"""A control policy's steps and actions as raw tensors."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from liveloop_core.errors import InvalidRequest
from liveloop_policies.control.spaces import Spaces
from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_proto.v1.tensor_pb2 import Tensor
from liveloop_server.control.checking import ActRequest
from liveloop_server.control.policy import ActReply, ControlPolicy
from liveloop_server.control.values import Part, Positions

MAX_TENSORS = 8192
_MAX_AXES = 17
_MAX_LISTS = 1 << 24  # in a tensor; more than a message has bytes
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("u1"),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}

T = TypeVar("T")


def read_steps(message: pb.ActRequest, policy: ControlPolicy) -> ActRequest:
    policy.require_room(count := message.count)
    if len(message.tensors) > MAX_TENSORS:
        raise InvalidRequest(f"a request holds at most {MAX_TENSORS} tensors", param="tensors")
    everywhere = np.arange(count)
    return ActRequest(
        _for_each_step(message.episode_ids, "", count, "episode_ids"),
        _for_each_step(message.tasks, "", count, "tasks"),
        _for_each_step(message.states, b"", count, "states"),
        message.capture or not message.HasField("capture"),
        [_part(each, everywhere) for each in message.tensors] if count else [],
        _for_each_step(message.users, "", count, "users"),
        _for_each_step(message.metadata_json, "", count, "metadata_json"),
    )


def _for_each_step(items: Sequence[T], absent: T, count: int, name: str) -> list[T]:
    if len(items) not in (0, count):
        raise InvalidRequest(f"{name} has {len(items)} items, but count is {count}", param=name)
    return list(items[:]) or [absent] * count


def _part(given: pb.StepTensor, at: Positions) -> Part:
    key = (given.name, *given.path[:])
    if given.positions:
        count, at = len(at), np.array(given.positions[:], np.intp)
        if at[-1] >= count or (at[1:] <= at[:-1]).any():
            message = f"the positions of {given.name:.80} must rise, and stay below {count}"
            raise InvalidRequest(message, param="tensors")
    values = _values(given, len(at))
    if values is None or len(given.missing) not in (0, values.size):
        return Part(key, at, None)
    missing = np.frombuffer(given.missing, np.uint8).reshape(values.shape) > 0 if given.missing else None
    return Part(key, at, values, missing)


def _values(given: pb.StepTensor, count: int) -> npt.NDArray[Any] | None:
    shape = given.tensor.shape[:]
    # Only the last axis may be empty, as that of a list of categories is.
    if not 0 < len(shape) <= _MAX_AXES or shape[0] != count or min(shape[:-1], default=1) < 1:
        return None
    if shape[-1] < 0 or math.prod(shape[:-1]) > _MAX_LISTS:
        return None
    size = math.prod(shape)
    if given.tensor.dtype == "STRING":
        return np.array(given.strings[:], object).reshape(shape) if len(given.strings) == size else None
    dtype = _DTYPES.get(given.tensor.dtype)
    data = given.tensor.data
    if dtype is None or size * dtype.itemsize != len(data):
        return None
    return np.frombuffer(data, dtype).reshape(shape)


def write_reply(reply: ActReply, spaces: Spaces) -> pb.ActResponse:
    actions = reply.actions
    message = pb.ActResponse(
        policy_version=reply.version,
        policy_versions=reply.versions,
        ids=actions.ids,
        logprobs=actions.logprobs.tolist(),
        states=actions.states,
        ended=reply.has_ended.nonzero()[0].tolist(),
        backlog=reply.backlog,
        is_ranked=bool(spaces.show),
    )
    if spaces.action.is_nested:
        for leaf, values in zip(spaces.action.leaves, spaces.action_parts(actions.values), strict=True):
            is_place = [leaf.path[:depth] in spaces.action.tuples for depth in range(len(leaf.path))]
            message.action_parts.add(name="action", path=leaf.path, is_place=is_place, tensor=_tensor(values))
    else:
        message.actions.CopyFrom(_tensor(actions.values))
    for at, error in sorted(reply.errors.items()):
        message.errors.add(position=at, message=str(error), param=error.param, code=error.code)
    for layer in zip(*actions.attention.values(), strict=True):
        message.attention.add(
            name="attention", tensor=_tensor(np.stack(layer)), positions=list(actions.attention)
        )
    return message


def _tensor(values: npt.NDArray[Any]) -> Tensor:
    name = "I64" if values.dtype.kind == "i" else "F64" if values.itemsize > 4 else "F32"
    return Tensor(dtype=name, shape=values.shape, data=values.astype(_DTYPES[name], copy=False).tobytes())
