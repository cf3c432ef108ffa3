"""A denoiser's arguments, to a record and back. Lists, tuples and dicts may hold tensors at any depth."""

import json
from collections.abc import Callable
from typing import Any

import torch

from liveloop_policies.diffusion.tensors import pack
from liveloop_proto.v1.record_pb2 import DenoiserCall
from liveloop_proto.v1.tensor_pb2 import Tensor

_TENSOR = "$tensor"
_TUPLE = "$tuple"


class Unreplayable(Exception):
    """A step cannot be taken again from a record. The message says why."""


def pack_call(arguments: dict[str, Any], rows: int) -> DenoiserCall:
    tensors: dict[str, Tensor] = {}

    def plain(value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            try:
                tensors[path] = pack(value)
            except KeyError:
                raise Unreplayable(f"the denoiser's argument {path} is a tensor of {value.dtype}") from None
            return {_TENSOR: path}
        if isinstance(value, list | tuple):
            items = [plain(item, f"{path}[{at}]") for at, item in enumerate(value)]
            return {_TUPLE: items} if isinstance(value, tuple) else items
        if isinstance(value, dict) and all(isinstance(key, str) and key.isidentifier() for key in value):
            return {key: plain(item, f"{path}.{key}") for key, item in value.items()}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise Unreplayable(f"the denoiser's argument {path} is a {type(value).__name__}")

    described = {name: plain(value, name) for name, value in arguments.items()}
    others = {name: value for name, value in described.items() if name not in tensors}
    return DenoiserCall(tensors=tensors, others=json.dumps(others), rows=rows)


def unpack_call(call: DenoiserCall, read: Callable[[Tensor], Any]) -> dict[str, Any]:
    """With what `read` makes of each tensor."""
    unplaced = set(call.tensors)

    def restore(found: dict[str, Any]) -> Any:
        if _TENSOR in found:
            unplaced.remove(found[_TENSOR])
            return read(call.tensors[found[_TENSOR]])
        return tuple(found[_TUPLE]) if _TUPLE in found else found

    arguments: dict[str, Any] = json.loads(call.others, object_hook=restore)
    return arguments | {name: read(call.tensors[name]) for name in sorted(unplaced)}
