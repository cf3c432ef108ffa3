"""LoRA for serving: versions are plain tensors beside the model, so one pass can mix several."""

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from liveloop_core.errors import BadVersion
from liveloop_policies.adapters import Shapes, adapted_layers, tensor_name
from liveloop_policies.critic import CRITIC
from liveloop_policies.language.architecture import text_prefix
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import ComponentWeights, Weights

# By layer: A and B, transposed, with the scale folded into B.
Adapter = dict[str, tuple[torch.Tensor, torch.Tensor]]


def adaptable_layers(model: Any) -> Shapes:
    """The (inputs, outputs) of the language model's linear layers that see every token, but the head."""
    shapes = {}
    prefix = text_prefix(model)
    for name, module in model.named_modules():
        # Experts see only the tokens routed to them, and Mamba's kernels read a mixer's weights directly.
        bypassed = re.search(r"\.experts\.|\.(mixer|mamba)\.(out|dt)_proj$", name)
        if module is model.get_output_embeddings() or bypassed or not name.startswith(prefix):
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


class Active(threading.local):
    """Which rows of this thread's next pass use which adapter."""

    def __init__(self) -> None:
        self.parts: list[tuple[Adapter, slice]] = []


class LoraHost:
    def __init__(self, model: Any) -> None:
        self.active = Active()
        self._shapes = adaptable_layers(model)
        self._device, self._dtype = model.device, model.dtype
        for name in self._shapes:
            layer = model.get_submodule(name)
            layer.forward = partial(self._forward, name, layer.forward)  # a hook costs twice as much

    def prepare(self, weights: ComponentWeights) -> Adapter:
        layers = adapted_layers(weights, self._shapes)
        scale = weights.scale

        def side(layer: str, name: str, factor: float) -> torch.Tensor:
            return (weights.tensors[tensor_name(layer, name)].T * factor).to(self._device, self._dtype)

        return {layer: (side(own, "A", 1), side(own, "B", scale)) for layer, own in layers.items()}

    def _forward(self, layer: str, own: Callable[..., torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
        output, parts = own(inputs), self.active.parts
        for adapter, rows in parts:
            if pair := adapter.get(layer):
                features, target = inputs.flatten(0, -2), output.view(-1, output.shape[-1])
                if len(parts) > 1:
                    features, target = features[rows], target[rows]
                target.addmm_(features.mm(pair[0]), pair[1])
        return output
