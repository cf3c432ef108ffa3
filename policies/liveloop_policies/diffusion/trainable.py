"""What the trainer changes in one denoiser: an adapter, or its weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch

from liveloop_core.config import DiffusionTrainConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.adapters import initial_adapter
from liveloop_policies.diffusion.checkpoint import Checkpoint
from liveloop_policies.diffusion.denoiser import Denoiser, merge
from liveloop_policies.placement import Placement
from liveloop_policies.weights import ComponentWeights, Tensors


class Trainable:
    def __init__(
        self, checkpoint: Checkpoint, component: str, config: DiffusionTrainConfig, placement: Placement
    ) -> None:
        self._checkpoint, self._component, self._is_full = checkpoint, component, not config.lora_rank
        self._placement = placement
        self.model = self._read_model(config.layers if self._is_full else None)
        self._denoiser = Denoiser(self.model)
        if config.gradient_checkpointing:
            with suppress(ValueError):  # the model has none
                self.model.enable_gradient_checkpointing()
        self.parameters: dict[str, torch.nn.Parameter] = {}
        if self._is_full:
            self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
            self._initial = ComponentWeights(_on_cpu(self._present()))
        else:
            shapes = {name: s for name, s in self._denoiser.shapes.items() if re.search(config.layers, name)}
            self._initial = initial_adapter(shapes, config.lora_rank, config.seed)
        if not (self.parameters if self._is_full else self._initial.tensors):
            example = next(iter(self._denoiser.shapes))
            raise ConfigError(f"train.layers is found in no layer of the {component}, such as {example}")
        self._loaded: Tensors = {}
        self.load(None)

    def load(self, weights: ComponentWeights | None) -> None:
        self._known, part = weights, weights or self._initial
        if self._is_full:
            self._placement.write(self.model.state_dict(), lambda: self._take_whole(part))
            return
        self.parameters, self._loaded = self._denoiser.train_from(part), part.tensors

    def copy(self) -> ComponentWeights | None:
        """The very weights that were loaded or copied last, if no step has moved them since."""
        present = self._present()
        trained = (
            (tensor, self._loaded[name]) for name, tensor in present.items() if name in self.parameters
        )
        if not all(torch.equal(tensor.cpu(), loaded.to(tensor.dtype)) for tensor, loaded in trained):
            adapter, self._loaded = self._denoiser.adapter, _on_cpu(present)
            self._known = ComponentWeights(self._loaded, adapter.lora if adapter else None)
        return self._known

    @contextmanager
    def base_model(self) -> Iterator[Any]:
        with self._denoiser.unadapted():
            yield self._second_model if self._is_full else self.model

    @cached_property
    def _second_model(self) -> Any:
        """Only a KL penalty needs it."""
        return self._read_model(None)

    def _present(self) -> Tensors:
        adapter = self._denoiser.adapter
        return adapter.tensors if adapter else self._placement.read(self.model.state_dict())

    def _take_whole(self, part: ComponentWeights) -> Tensors:
        self._denoiser.check(part, takes_full=True)
        base, shapes = self._initial.tensors, self._denoiser.shapes
        self._loaded = part.tensors if part.lora is None else merge(base, part, shapes)
        return self._loaded

    def _read_model(self, trained_layers: str | None) -> Any:
        if self._checkpoint.is_rounded:
            return self._checkpoint.load_rounded(self._component)
        model = self._checkpoint.read_denoiser(self._component, self._checkpoint.dtype)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained_layers is not None and bool(re.search(trained_layers, name)))
        return self._placement.place(model, self._checkpoint.device)


def _on_cpu(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
