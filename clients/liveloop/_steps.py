"""Between REST's steps and gRPC's tensors, without NumPy. It refuses nothing: the server names each fault."""

import binascii
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from liveloop._arrays import UNEVEN, Packed, pack
from liveloop._transport import encode
from liveloop._types import Json
from liveloop_proto.v1.inference_pb2 import ActRequest, ActResponse
from liveloop_proto.v1.tensor_pb2 import Tensor

_FORMATS: dict[str, Any] = {"F32": "f", "F64": "d", "I64": "q"}
_MAX_PLACES = 256  # of a Tuple whose parts differ
_MAX_DEPTH = 16

Key = tuple[str, ...]


def write_steps(fields: Json) -> ActRequest:
    steps = fields["steps"]
    count = len(steps)
    labels = {name: [""] * count for name in ("episode_id", "task", "user")}
    metadata = [""] * count
    states = [b""] * count
    groups: dict[tuple[Key, str, tuple[int, ...]], dict[int, Packed]] = defaultdict(dict)
    for at, step in enumerate(steps):
        for name, value in step.items() if isinstance(step, Mapping) else ():
            if name in labels and isinstance(value, str) and value:
                labels[name][at] = value
            elif name == "state" and isinstance(value, str):
                states[at] = _state(value)
            elif name == "metadata" and value is not None:
                metadata[at] = encode(value)
            else:
                for key, packed in _leaves((str(name),), value):
                    groups[key, packed.dtype, packed.shape][at] = packed
    message = ActRequest(policy=fields["policy"], count=count, capture=fields["capture"], states=states)
    message.episode_ids.extend(labels["episode_id"])
    message.tasks.extend(labels["task"] if any(labels["task"]) else [])
    message.users.extend(labels["user"] if any(labels["user"]) else [])
    message.metadata_json.extend(metadata if any(metadata) else [])
    for (key, dtype, shape), rows in groups.items():
        tensor = Tensor(
            dtype=dtype, shape=(len(rows), *shape), data=b"".join(row.data for row in rows.values())
        )
        positions = list(rows) if len(rows) < count else []
        added = message.tensors.add(name=key[0], path=key[1:], tensor=tensor, positions=positions)
        if dtype == "STRING":
            added.strings.extend(string for row in rows.values() for string in row.strings)
        if any(row.missing for row in rows.values()):
            added.missing = b"".join(row.missing or bytes(math.prod(shape)) for row in rows.values())
    return message


def _leaves(key: Key, value: Any) -> Iterator[tuple[Key, Packed]]:
    if value is None:
        return
    if len(key) > _MAX_DEPTH:
        yield key, UNEVEN
        return
    if hasattr(value, "items"):
        for name, part in value.items():
            yield from _leaves((*key, str(name)), part)
        return
    is_feature = key[0] == "candidates" and len(key) > 1
    packed = pack(value, is_feature)
    if packed is not UNEVEN or not isinstance(value, list | tuple) or is_feature:
        yield key, packed
    elif key == ("candidates",) and all(isinstance(row, Mapping) for row in value):
        for name in dict.fromkeys(name for row in value for name, cell in row.items() if cell is not None):
            yield from _leaves((*key, str(name)), [row.get(name) for row in value])
    elif key[0] != "candidates" and len(value) <= _MAX_PLACES:  # it may be a Tuple
        for place, part in enumerate(value):
            yield from _leaves((*key, str(place)), part)
    else:
        yield key, UNEVEN


def _state(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        return b"damaged"


def read_actions(message: ActResponse) -> Json:
    steps: list[Json] = []
    versions = message.policy_versions[:] or [message.policy_version] * len(message.ids)
    columns = (message.logprobs[:], message.states[:], versions)
    for step_id, action, logprob, state, version in zip(
        message.ids[:], _actions(message), *columns, strict=True
    ):
        steps.append({"id": step_id, "action": action, "logprob": logprob, "policy_version": version})
        if state:
            steps[-1]["state"] = binascii.b2a_base64(state, newline=False).decode()
    for at in message.ended:
        steps[at].update(action=None, logprob=None)
    for layer in message.attention:
        for at, heads in zip(layer.positions, _lists(layer.tensor), strict=True):
            steps[at].setdefault("attention", []).append(heads)
    for error in message.errors:
        steps[error.position] = {
            "error": {"message": error.message, "param": error.param, "code": error.code}
        }
    backlog = {"steps": message.backlog.steps, "batch_size": message.backlog.batch_size}
    return {"steps": steps, "backlog": backlog if message.HasField("backlog") else None}


def _actions(message: ActResponse) -> list[Any]:
    if message.is_ranked:
        return [[at for at in shown if at >= 0] for shown in _lists(message.actions)]
    if not message.action_parts:
        return _lists(message.actions)
    actions: list[Any] = [None] * len(message.ids)
    for part in message.action_parts:
        path = list(zip(part.path, part.is_place, strict=True))
        actions = [_put(action, path, own) for action, own in zip(actions, _lists(part.tensor), strict=True)]
    return actions


def _put(nest: Any, path: list[tuple[str, bool]], value: Any) -> Any:
    """A Tuple's parts come in their order."""
    if not path:
        return value
    key, is_place = path[0]
    if is_place:
        nest = nest or []
        if int(key) == len(nest):
            nest.append(None)
        nest[-1] = _put(nest[-1], path[1:], value)
    else:
        nest = nest or {}
        nest[key] = _put(nest.get(key), path[1:], value)
    return nest


def _lists(tensor: Tensor) -> list[Any]:
    data = memoryview(tensor.data)
    return data.cast(_FORMATS[tensor.dtype], list(tensor.shape)).tolist() if data else []
