"""LoRA adapters as plain tensors, named as PEFT names them."""

import math
import re

import torch

from liveloop_core.errors import BadVersion
from liveloop_policies.weights import ComponentWeights, require_finite
from liveloop_proto.v1.version_pb2 import Lora

Shapes = dict[str, tuple[int, int]]  # each layer's inputs and outputs

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


def tensor_name(layer: str, side: str) -> str:
    return f"base_model.model.{layer}.lora_{side}.weight"


def initial_adapter(shapes: Shapes, rank: int, seed: int) -> ComponentWeights:
    """Version 0 as an adapter: B is zero, so it changes nothing. A is drawn as peft would, but seeded."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for layer, (inputs, outputs) in shapes.items():
        bound = inputs**-0.5
        a = torch.empty(rank, inputs, dtype=torch.float32).uniform_(-bound, bound, generator=generator)
        tensors[tensor_name(layer, "A")], tensors[tensor_name(layer, "B")] = a, a.new_zeros(outputs, rank)
    return ComponentWeights(tensors, Lora(rank=rank, alpha=2 * rank))


def adapted_layers(weights: ComponentWeights, shapes: Shapes) -> list[str]:
    """The layers that an adapter binds to. Raises unless every one of its tensors fits the model."""
    if weights.lora is None:
        raise BadVersion("it holds full weights, which need train.lora_rank = 0")
    rank, alpha = weights.lora.rank, weights.lora.alpha
    if not rank:
        raise BadVersion("the adapter's rank is 0")
    if not 0 < alpha < math.inf:
        raise BadVersion(f"the adapter's alpha is {alpha}, and must be positive and finite")
    require_finite(weights.tensors)
    layers = set()
    for name in weights.tensors:
        match = _TENSOR_NAME.fullmatch(name)
        if not match or match[1] not in shapes:
            raise BadVersion(f"the adapter's tensor {name} binds to no layer of the model")
        layers.add(match[1])
    if not layers:
        raise BadVersion("the adapter has no tensors, so it binds nothing")
    for layer in layers:
        inputs, outputs = shapes[layer]
        for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            tensor = weights.tensors.get(name := tensor_name(layer, side))
            if tensor is None or tensor.shape != shape:
                found = "is missing" if tensor is None else f"has the shape {tuple(tensor.shape)}"
                raise BadVersion(f"the adapter's tensor {name} {found}, and the model needs {shape}")
    return sorted(layers)
