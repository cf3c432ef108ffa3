"""LoRA for serving: versions are plain tensors beside the model, so one pass can mix several."""

import math
import re
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from liveloop_core.errors import BadVersion
from liveloop_policies.critic import CRITIC
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import ComponentWeights, Weights, require_finite

# By layer: A and B, transposed, with the scale folded into B.
Adapter = dict[str, tuple[torch.Tensor, torch.Tensor]]
Shapes = dict[str, tuple[int, int]]

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


def tensor_name(layer: str, side: str) -> str:
    return f"base_model.model.{layer}.lora_{side}.weight"


def adaptable_layers(model: Any) -> Shapes:
    """The (inputs, outputs) of each linear layer that sees every token, but for the output head."""
    shapes = {}
    for name, module in model.named_modules():
        # Experts see only the tokens routed to them, and Mamba's kernels read a mixer's weights directly.
        bypassed = re.search(r"\.experts\.|\.(mixer|mamba)\.(out|dt)_proj$", name)
        if module is model.get_output_embeddings() or bypassed:
            continue
        if type(module) is Conv1D:
            shapes[name] = (module.nx, module.nf)
        elif isinstance(module, torch.nn.Linear):
            shapes[name] = (module.in_features, module.out_features)
    return shapes


def component_of(weights: Weights) -> ComponentWeights | None:
    """The actor's weights: None where they are the base model's."""
    if foreign := sorted(weights.components.keys() - {COMPONENT, CRITIC}):
        raise BadVersion(f"a language model has no component named {foreign[0]}")
    return weights.components.get(COMPONENT)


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


class LoraHost:
    def __init__(self, model: Any) -> None:
        self.active: list[tuple[Adapter, slice]] = []  # which rows of the next pass use which adapter
        self._shapes = adaptable_layers(model)
        self._device, self._dtype = model.device, model.dtype
        for name in self._shapes:
            model.get_submodule(name).register_forward_hook(partial(self._add, name))

    def prepare(self, weights: ComponentWeights) -> Adapter:
        layers = adapted_layers(weights, self._shapes)
        scale = weights.scale

        def side(layer: str, name: str, factor: float) -> torch.Tensor:
            return (weights.tensors[tensor_name(layer, name)].T * factor).to(self._device, self._dtype)

        return {layer: (side(layer, "A", 1), side(layer, "B", scale)) for layer in layers}

    def _add(self, layer: str, _: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        for adapter, rows in self.active:
            if pair := adapter.get(layer):
                features = inputs[0].reshape(-1, inputs[0].shape[-1])[rows]
                output.view(-1, output.shape[-1])[rows].addmm_(features @ pair[0], pair[1])
