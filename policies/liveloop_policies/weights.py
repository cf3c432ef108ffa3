"""A version's tensors, and their way to and from the store."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from liveloop_core.errors import BadVersion
from liveloop_core.versions.store import Store
from liveloop_policies import deltas
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_proto.v1.version_pb2 import Component, Full, Lora, Manifest

Tensors = dict[str, torch.Tensor]
BaseTensors = Callable[[str, str], Tensors]  # by component and dtype

MAX_DELTAS = 16  # after a snapshot, so that a new replica has little to replay


@dataclass(frozen=True)
class ComponentWeights:
    tensors: Tensors
    lora: Lora | None = None  # None: full weights
    stored: Component | None = None  # where exactly these tensors are in the store

    @property
    def scale(self) -> float:
        return self.lora.alpha / self.lora.rank if self.lora else 1.0


@dataclass(frozen=True)
class Weights:
    version: int = 0
    components: dict[str, ComponentWeights] = field(default_factory=dict)  # those that differ from the base
    stages: dict[str, int] = field(default_factory=dict)  # a workflow's, in their place


def read_weights(
    store: Store, manifest: Manifest, base: BaseTensors | None = None, known: Weights | None = None
) -> Weights:
    """Full weights that come after `known` cost only the deltas in between."""
    components = {}
    for name, component in manifest.components.items():
        if component.HasField("full"):
            tensors = _read_full(store, name, component, base, known.components.get(name) if known else None)
            components[name] = ComponentWeights(tensors, None, component)
        elif component.version:
            components[name] = ComponentWeights(
                read_tensors(store, component.weights), component.lora, component
            )
    return Weights(manifest.version, components, dict(manifest.stages))


def _read_full(
    store: Store, name: str, component: Component, base: BaseTensors | None, known: ComponentWeights | None
) -> Tensors:
    steps = list(component.full.deltas)
    if known and known.stored and _leads_to(known.stored, component):
        tensors = {name: tensor.clone() for name, tensor in known.tensors.items()}
        steps = steps[len(known.stored.full.deltas) :]
    elif component.weights.path or not base:
        tensors = read_tensors(store, component.weights)
    else:
        tensors = base(name, component.full.base_dtype)
    for step in steps:
        deltas.apply(tensors, read_tensors(store, step))
    if deltas.checksum(tensors) != component.full.crc32:
        raise BadVersion("its tensors, once rebuilt, do not match their checksum")
    require_finite(tensors)
    return tensors


def _leads_to(earlier: Component, later: Component) -> bool:
    same_start = (earlier.weights, earlier.full.base_dtype) == (later.weights, later.full.base_dtype)
    return same_start and later.full.deltas[: len(earlier.full.deltas)] == list(earlier.full.deltas)


def base_as_parent(tensors: Tensors, dtype: str) -> ComponentWeights:
    return ComponentWeights(tensors, None, Component(full=Full(base_dtype=dtype)))


def write_component(
    store: Store,
    instance: str,
    version: int,
    weights: ComponentWeights,
    parent: ComponentWeights | None = None,
) -> Component:
    """Full weights go as a delta from their parent, until the deltas are too many or outweigh a snapshot."""
    folder, tensors = f"{instance}/weights", weights.tensors
    if weights.lora is not None:
        return Component(version=version, weights=write_tensors(store, folder, tensors), lora=weights.lora)
    component = Component(version=version, full=Full(crc32=deltas.checksum(tensors)))
    if parent and parent.stored and parent.lora is None and deltas.are_alike(parent.tensors, tensors):
        chain, size = parent.stored.full.deltas, sum(tensor.nbytes for tensor in tensors.values())
        if len(chain) < MAX_DELTAS and sum(step.size for step in chain) < size:
            step = write_tensors(store, folder, deltas.difference(parent.tensors, tensors))
            component.full.MergeFrom(Full(deltas=[*chain, step], base_dtype=parent.stored.full.base_dtype))
            if parent.stored.weights.path:
                component.weights.CopyFrom(parent.stored.weights)
            return component
    component.weights.CopyFrom(write_tensors(store, folder, tensors))
    return component


def read_tensors(store: Store, blob: Blob) -> Tensors:
    try:
        tensors = safetensors.torch.load(store.get(blob))
    except SafetensorError as error:
        raise BadVersion(f"{blob.path} is not a safetensors file: {error}") from None
    require_finite(tensors)
    return tensors


def write_tensors(store: Store, folder: str, tensors: Tensors) -> Blob:
    return store.put(folder, safetensors.torch.save(tensors), ".safetensors")


def require_fit(tensors: Tensors, needed: Tensors) -> None:
    for name in sorted(needed.keys() | tensors.keys()):
        if name not in needed:
            raise BadVersion(f"the tensor {name} binds to no part of the model")
        if name not in tensors:
            raise BadVersion(f"the tensor {name} is missing")
        if (found := tensors[name].shape) != (shape := needed[name].shape):
            raise BadVersion(
                f"the tensor {name} has the shape {tuple(found)}, and the model needs {tuple(shape)}"
            )


@torch.no_grad()
def copy_into(targets: Tensors, tensors: Tensors) -> None:
    for name, target in targets.items():
        source = tensors[name].to(target)
        if not _are_equal(target.copy_(source), source):
            raise BadVersion(f"the tensor {name} did not load as it was given")


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Eight bytes at a time where their layout allows, which is twice as fast."""
    try:
        return torch.equal(first.view(torch.int64), second.view(torch.int64))
    except RuntimeError:
        return torch.equal(first, second)


def read_file(file: Path) -> Tensors:
    try:
        return safetensors.torch.load_file(file)
    except SafetensorError as error:
        raise BadVersion(f"{file.name} is truncated or is not a safetensors file: {error}") from None


def require_unquantised(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise BadVersion(f"the tensor {name} is {tensor.dtype}, and must be a float of 16 bits or more")


def require_finite(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        # A finite sum settles it soonest. The extremes carry any NaN or infinity too, and cannot overflow.
        is_in_doubt = tensor.is_floating_point() and not math.isfinite(tensor.sum())
        if is_in_doubt and not all(map(math.isfinite, tensor.aminmax())):
            raise BadVersion(f"the tensor {name} holds non-finite numbers")
