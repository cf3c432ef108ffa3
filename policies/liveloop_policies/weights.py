"""A version's tensors, and their way to and from the store."""

from dataclasses import dataclass, field

import safetensors.torch
import torch
from safetensors import SafetensorError

from liveloop_core.errors import BadVersion
from liveloop_core.store import Store
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_proto.v1.version_pb2 import Component, Lora, Manifest

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class ComponentWeights:
    tensors: Tensors
    lora: Lora


@dataclass(frozen=True)
class Weights:
    version: int = 0
    components: dict[str, ComponentWeights] = field(default_factory=dict)  # those that differ from the base


def read_weights(store: Store, manifest: Manifest) -> Weights:
    components = {
        name: ComponentWeights(read_tensors(store, component.weights), component.lora)
        for name, component in manifest.components.items()
        if component.version
    }
    return Weights(manifest.version, components)


def write_component(store: Store, instance: str, version: int, weights: ComponentWeights) -> Component:
    blob = write_tensors(store, f"{instance}/weights", weights.tensors)
    return Component(version=version, weights=blob, lora=weights.lora)


def read_tensors(store: Store, blob: Blob) -> Tensors:
    try:
        tensors = safetensors.torch.load(store.get(blob))
    except SafetensorError as error:
        raise BadVersion(f"{blob.path} is not a safetensors file: {error}") from None
    require_finite(tensors)
    return tensors


def write_tensors(store: Store, folder: str, tensors: Tensors) -> Blob:
    return store.put(folder, safetensors.torch.save(tensors), ".safetensors")


def require_finite(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise BadVersion(f"the tensor {name} holds non-finite numbers")
