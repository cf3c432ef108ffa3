"""LoRA for serving: versions are plain tensors beside the model, so one pass can mix several."""

import re
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from liveloop_core.errors import BadVersion
from liveloop_policies.adapters import Shapes, adapted_layers, tensor_name
from liveloop_policies.critic import CRITIC
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import ComponentWeights, Weights

# By layer: A and B, transposed, with the scale folded into B.
Adapter = dict[str, tuple[torch.Tensor, torch.Tensor]]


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
