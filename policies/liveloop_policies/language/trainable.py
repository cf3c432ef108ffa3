"""What the trainer changes in a language model: an adapter, or every weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils import checkpoint as recomputing

from liveloop_core.config import TrainConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.adapters import Adaptable, initial_adapter
from liveloop_policies.language import full
from liveloop_policies.language.checkpoint import COMPONENT, Checkpoint
from liveloop_policies.language.lora import adaptable_layers, component_of
from liveloop_policies.language.memory import offloading
from liveloop_policies.language.network import Network
from liveloop_policies.memory.offloading import is_offloaded
from liveloop_policies.placement import Placement, blocks_of
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_policies.whitening import whiten_adapter


def recompute_activations(model: Any) -> None:
    """transformers' own checkpointing works only in training mode, whose dropout would change the policy."""
    if not (blocks := blocks_of(model)):
        raise ConfigError(f"train.gradient_checkpointing finds no blocks in a {type(model).__name__}")
    for block in blocks:
        block.forward = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return recomputing.checkpoint(partial(forward, **options), *arguments, use_reentrant=False)


class AllWeights:
    def __init__(self, network: Network, checkpoint: Checkpoint, placement: Placement) -> None:
        self._model, self._checkpoint, self._placement = network.model, checkpoint, placement

    @property
    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return dict(self._model.named_parameters())

    def load(self, weights: Weights) -> None:
        checkpoint, live = self._checkpoint, full.live_state(self._model)

        def source() -> Tensors:
            return full.as_live(
                checkpoint, full.as_full(checkpoint, weights).components[COMPONENT].tensors, live
            )

        self._placement.write(live, source)

    def copy(self) -> ComponentWeights:
        live = self._placement.read(full.live_state(self._model))
        return ComponentWeights(full.as_stored(self._checkpoint, live) if live else {})

    def whitened(self, run: Callable[[], object]) -> Weights:
        return Weights()

    @contextmanager
    def base_network(self) -> Iterator[Network]:
        yield self._base

    @cached_property
    def _base(self) -> Network:
        """A second copy of the model, which only a KL penalty needs."""
        checkpoint = self._checkpoint
        return Network(self._placement.place(checkpoint.read_model(checkpoint.dtype), checkpoint.device))


class OneAdapter:
    def __init__(self, network: Network, config: TrainConfig) -> None:
        self._network, self._adaptable = network, Adaptable(network.model, adaptable_layers(network.model))
        if is_offloaded(network.model):
            network.logits_at_once = offloading.LOGITS_AT_ONCE
        self._initial = initial_adapter(self._adaptable.shapes, config.lora_rank, config.seed)
        self.load(Weights())

    def load(self, weights: Weights) -> None:
        """An imported adapter, and what is trained from it, keeps its own rank."""
        component = component_of(weights) or self._initial
        self.parameters, self._lora = self._adaptable.train_from(component), component.lora

    def copy(self) -> ComponentWeights:
        tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.parameters.items()}
        return ComponentWeights(tensors, self._lora)

    def whitened(self, run: Callable[[], object]) -> Weights:
        adapter = whiten_adapter(self._initial, self._network.model, self._adaptable.shapes, run)
        return Weights(0, {COMPONENT: adapter})

    @contextmanager
    def base_network(self) -> Iterator[Network]:
        with self._adaptable.unadapted():
            yield self._network
