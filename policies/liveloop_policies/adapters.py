"""LoRA adapters as plain tensors, named as PEFT names them."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear

from liveloop_core.errors import BadVersion
from liveloop_policies.weights import ComponentWeights, Tensors, require_finite
from liveloop_proto.v1.version_pb2 import Lora

Shapes = dict[str, tuple[int, int]]  # each layer's inputs and outputs

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_TOWER = re.compile(r"\.(visual|vision_\w+|audio_tower|embed_vision|embed_audio|multi_modal_projector)\.")
_TEXT_PARTS = ("model.language_model.", "model.language_model.model.", "language_model.model.")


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


def adapted_layers(weights: ComponentWeights, shapes: Shapes) -> dict[str, str]:
    """The layers that an adapter binds to, each with the adapter's name for it. Raises unless all fit."""
    if weights.lora is None:
        raise BadVersion("it holds full weights, which need train.lora_rank = 0")
    rank, alpha = weights.lora.rank, weights.lora.alpha
    if not rank:
        raise BadVersion("the adapter's rank is 0")
    if not 0 < alpha < math.inf:
        raise BadVersion(f"the adapter's alpha is {alpha}, and must be positive and finite")
    require_finite(weights.tensors)
    layers: dict[str, str] = {}
    for name in weights.tensors:
        match = _TENSOR_NAME.fullmatch(name)
        layer = _layer_named(match[1], shapes) if match else None
        if not layer and is_of_a_tower(name):
            continue
        if not (match and layer) or layers.setdefault(layer, match[1]) != match[1]:
            raise BadVersion(f"the adapter's tensor {name} binds to no layer of the model")
    if not layers:
        raise BadVersion("the adapter has no tensors for this model, so it binds nothing")
    for layer, own in layers.items():
        inputs, outputs = shapes[layer]
        for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            tensor = weights.tensors.get(name := tensor_name(own, side))
            if tensor is None or tensor.shape != shape:
                found = "is missing" if tensor is None else f"has the shape {tuple(tensor.shape)}"
                raise BadVersion(f"the adapter's tensor {name} {found}, and the model needs {shape}")
    return dict(sorted(layers.items()))


def bound_tensors(tensors: Mapping[str, torch.Tensor], layers: dict[str, str]) -> Tensors:
    """Under the model's own names for the layers that `adapted_layers` has found."""
    return {
        tensor_name(layer, side): tensors[tensor_name(own, side)]
        for layer, own in layers.items()
        for side in "AB"
    }


def is_of_a_tower(name: str) -> bool:
    """A vision or audio tower is never adapted, but a stored version may have tensors for one."""
    return bool(_TOWER.search(name))


def _layer_named(name: str, shapes: Shapes) -> str | None:
    """A vision-language model may be loaded whole or as its text part, and an adapter made on either."""
    names = [name, *(re.sub(r"^model\.", prefix, name) for prefix in _TEXT_PARTS)]
    names += [f"model.{name.removeprefix(prefix)}" for prefix in _TEXT_PARTS if name.startswith(prefix)]
    return next((layer for layer in names if layer in shapes), None)


class Adaptable:
    """A model under one adapter at a time. That lies beside the model, so changing it costs nothing."""

    def __init__(self, model: Any, shapes: Shapes) -> None:
        self.model, self.shapes = model, shapes
        self.adapter: ComponentWeights | None = None
        self._parameters: dict[tuple[str, torch.Size], torch.nn.Parameter] = {}
        for layer in shapes:
            hook = partial(self._adapt, tensor_name(layer, "A"), tensor_name(layer, "B"))
            model.get_submodule(layer).register_forward_hook(hook)

    @torch.no_grad()
    def train_from(self, weights: ComponentWeights) -> dict[str, torch.nn.Parameter]:
        """Returns the adapter's parameters, in float32.

        Each rank has its own, which are reused: the optimiser holds on to them while other versions are read.
        """
        layers = adapted_layers(weights, self.shapes)
        parameters, device = {}, self.model.device
        for name in sorted(tensor_name(own, side) for own in layers.values() for side in "AB"):
            tensor = weights.tensors[name]
            if (name, tensor.shape) not in self._parameters:
                empty = torch.empty(tensor.shape, dtype=torch.float32, device=device)
                self._parameters[name, tensor.shape] = torch.nn.Parameter(empty)
            parameters[name] = self._parameters[name, tensor.shape]
            parameters[name].data.copy_(tensor)
        self.adapter = replace(weights, tensors=bound_tensors(parameters, layers))
        return parameters

    @contextmanager
    def unadapted(self) -> Iterator[None]:
        adapter, self.adapter = self.adapter, None
        try:
            yield
        finally:
            self.adapter = adapter

    def _adapt(
        self, a: str, b: str, _: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor | None:
        if not self.adapter or a not in self.adapter.tensors:
            return None
        down, up = self.adapter.tensors[a].to(output.dtype), self.adapter.tensors[b].to(output.dtype)
        narrow = linear(inputs[0].reshape(-1, down.shape[1]), down) * self.adapter.scale
        return torch.addmm(output.reshape(-1, len(up)), narrow, up.T).view(output.shape)
