"""The critics of the versions that a sampler holds."""

import math

import torch

from liveloop_core.errors import BadVersion
from liveloop_policies import critic
from liveloop_policies.weights import Tensors, Weights, require_finite


class Critics:
    def __init__(self, width: int) -> None:
        self._width = width
        self._held: dict[int, Tensors] = {}

    def check(self, weights: Weights) -> None:
        if component := weights.components.get(critic.CRITIC):
            if component.lora is not None:
                raise BadVersion("its critic is stored as an adapter, and must be plain tensors")
            critic.require_fit(component.tensors, self._width)
            require_finite(component.tensors)

    def hold(self, weights: Weights) -> None:
        if component := weights.components.get(critic.CRITIC):
            self._held[weights.version] = component.tensors

    def drop(self, version: int) -> None:
        self._held.pop(version, None)

    def appraise(self, asked: int, installed: int | None, features: torch.Tensor) -> float | None:
        """Full weights that are `installed` outrank the version that was `asked` for: they ran."""
        if (tensors := self._held.get(asked if installed is None else installed)) is None:
            return None
        value = critic.values(tensors, features).item()
        return value if math.isfinite(value) else None


def actor_of(weights: Weights) -> Weights:
    return Weights(weights.version, {k: v for k, v in weights.components.items() if k != critic.CRITIC})
