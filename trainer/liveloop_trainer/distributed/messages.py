"""What ranks send each other, as safetensors with a JSON outline. Nothing is pickled."""

import json
from dataclasses import fields
from typing import Any

import safetensors.torch
import torch

from liveloop_policies.interfaces import Answer, Scores
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_proto.v1.version_pb2 import Component, Lora

_KIND = "$"
_OUTLINE = "outline"
_PROTOS: dict[str, Any] = {kind.__name__: kind for kind in (Blob, Component, Lora, Record)}
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (Answer, ComponentWeights, Scores, Weights)}


def encode(value: Any) -> bytes:
    """JSON values, tensors, and the classes above. A record that several answers share goes once."""
    tensors: Tensors = {}

    def outline(item: Any) -> dict[str, Any]:
        kind = type(item).__name__
        key = str(id(item))
        if isinstance(item, torch.Tensor):
            tensors[key] = item.detach().to("cpu", copy=True).contiguous()
            return {_KIND: "Tensor", "key": key}
        if kind in _PROTOS:
            if key not in tensors:
                tensors[key] = as_tensor(item.SerializeToString())
            return {_KIND: kind, "key": key}
        if kind in _CLASSES:
            return {_KIND: kind} | {field.name: getattr(item, field.name) for field in fields(item)}
        raise TypeError(f"a {kind} cannot be sent to another rank")

    tensors[_OUTLINE] = as_tensor(json.dumps(value, default=outline).encode())
    return safetensors.torch.save(tensors)


def decode(data: bytes) -> Any:
    tensors = safetensors.torch.load(data)
    found: dict[str, Any] = {}

    def fill_in(item: dict[str, Any]) -> Any:
        kind = item.pop(_KIND, None)
        if kind is None:
            return item
        if kind in _CLASSES:
            return _CLASSES[kind](**item)
        key = item["key"]
        if key not in found:
            found[key] = (
                tensors[key] if kind == "Tensor" else _PROTOS[kind].FromString(as_bytes(tensors[key]))
            )
        return found[key]

    return json.loads(as_bytes(tensors[_OUTLINE]), object_hook=fill_in)


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()
