"""The distribution of an action. The sampler draws from it and the trainer scores with it.

Its parameters are a flat vector: each choice's log-probabilities, then a Gaussian's means and log deviations.
"""

import math
from typing import Protocol

import numpy as np
import torch
from torch import nn

from liveloop_policies import categorical
from liveloop_policies.control.shop.ranking import Ranking
from liveloop_policies.control.spaces import Spaces

_EXCLUDED = -1e30  # finite, so that p * log p is 0 where p is 0
_FIRST_LOG_SPREAD = -0.5  # as a share of half the range
_LOG_SPREADS = (-5.0, 2.0)


class Actions(Protocol):
    inputs: int  # the width of the network's output

    def __call__(self, outputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The parameters."""

    def draw(self, parameters: torch.Tensor, noise: torch.Generator) -> torch.Tensor: ...

    def likeliest(self, parameters: torch.Tensor) -> torch.Tensor: ...

    def logprob(self, parameters: torch.Tensor, actions: torch.Tensor) -> torch.Tensor: ...

    def entropy(self, parameters: torch.Tensor) -> torch.Tensor: ...

    def kl(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor: ...

    def bounded(self, actions: torch.Tensor) -> torch.Tensor:
        """As the caller gets them."""


def actions_for(spaces: Spaces) -> Actions:
    if spaces.candidates[0]:
        return Ranking(spaces.show)
    if spaces.choices and len(spaces.low):
        return Mixed(spaces)
    return Choices(spaces.choices) if spaces.choices else Gaussian(spaces)


def _constant(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """It moves with the module to a device, and is no part of a version."""
    module.register_buffer(name, tensor, persistent=False)


class Choices(nn.Module):
    _offsets: torch.Tensor

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.inputs, self._sizes = sum(sizes), list(sizes)
        _constant(self, "_offsets", torch.tensor([0, *np.cumsum(sizes[:-1], dtype=int)]))

    def forward(self, outputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        parts = self._split(outputs.masked_fill(~mask, _EXCLUDED))
        return torch.cat([part.log_softmax(-1) for part in parts], -1)

    def draw(self, parameters: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
        uniform = torch.rand(parameters.shape, generator=noise, dtype=torch.float64).clamp(min=1e-300)
        return self.likeliest(parameters - (-uniform.log()).log().to(parameters.device))

    def likeliest(self, parameters: torch.Tensor) -> torch.Tensor:
        return torch.stack([part.argmax(-1) for part in self._split(parameters)], -1).float()

    def logprob(self, parameters: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return parameters.gather(-1, actions.long() + self._offsets).sum(-1)

    def entropy(self, parameters: torch.Tensor) -> torch.Tensor:
        return categorical.entropy(parameters)

    def kl(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return (first.exp() * (first - second)).sum(-1).clamp(min=0)

    def bounded(self, actions: torch.Tensor) -> torch.Tensor:
        return actions

    def _split(self, vector: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """A single choice takes any width, as a batch has room only for the candidates that it offers."""
        return vector.split(self._sizes, -1) if len(self._sizes) > 1 else (vector,)


class Gaussian(nn.Module):
    """In the action's own units. What is logged is the sample before it is clipped to its bounds."""

    _low: torch.Tensor
    _high: torch.Tensor
    _centre: torch.Tensor
    _reach: torch.Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        low = torch.from_numpy(spaces.low)
        high = torch.from_numpy(spaces.high)
        self.inputs, reach = len(low), high / 2 - low / 2
        is_ranged = (reach > 0) & (reach < 1e30)
        _constant(self, "_low", low)
        _constant(self, "_high", high)
        _constant(
            self, "_centre", torch.where(is_ranged, low / 2 + high / 2, torch.zeros(()).clamp(low, high))
        )
        _constant(self, "_reach", torch.where(is_ranged, reach, 1))
        self.log_spread = nn.Parameter(torch.full((self.inputs,), _FIRST_LOG_SPREAD))

    def forward(self, outputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.with_spread(outputs, 0.0)

    def with_spread(self, outputs: torch.Tensor, shift: torch.Tensor | float) -> torch.Tensor:
        """`shift` is added to the log deviation that all steps share."""
        log_spread = (self.log_spread + shift).clamp(*_LOG_SPREADS) + self._reach.log()
        return torch.cat([self._centre + self._reach * outputs, log_spread.expand_as(outputs)], -1)

    def draw(self, parameters: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
        mean, log_spread = parameters.chunk(2, -1)
        return mean + log_spread.exp() * torch.randn(mean.shape, generator=noise, dtype=mean.dtype).to(mean)

    def likeliest(self, parameters: torch.Tensor) -> torch.Tensor:
        return parameters.chunk(2, -1)[0]

    def logprob(self, parameters: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        mean, log_spread = parameters.chunk(2, -1)
        return -(
            ((actions - mean) / log_spread.exp()).square() / 2 + log_spread + math.log(math.tau) / 2
        ).sum(-1)

    def entropy(self, parameters: torch.Tensor) -> torch.Tensor:
        return (parameters.chunk(2, -1)[1] + math.log(math.tau * math.e) / 2).sum(-1)

    def kl(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        (mean, log_spread), (other_mean, other_log_spread) = first.chunk(2, -1), second.chunk(2, -1)
        log_ratio, shift = 2 * (log_spread - other_log_spread), (mean - other_mean) / other_log_spread.exp()
        return ((log_ratio.expm1() - log_ratio + shift.square()) / 2).sum(-1)

    def bounded(self, actions: torch.Tensor) -> torch.Tensor:
        return actions.clamp(self._low, self._high)


class Mixed(nn.Module):
    """The discrete and the continuous parts of a Dict or a Tuple, which are independent given the step."""

    _discrete: torch.Tensor  # columns of the flat action
    _continuous: torch.Tensor
    _order: torch.Tensor  # from those two, end to end, back to the flat action

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.choices = Choices(spaces.choices)
        self.gaussian = Gaussian(spaces)
        self.inputs = self.choices.inputs + self.gaussian.inputs
        _constant(self, "_discrete", torch.tensor(spaces.action.columns_of("choices")))
        _constant(self, "_continuous", torch.tensor(spaces.action.columns_of("numbers")))
        _constant(self, "_order", torch.cat([self._discrete, self._continuous]).argsort())

    def forward(self, outputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.with_spread(outputs, mask, 0.0)

    def with_spread(
        self, outputs: torch.Tensor, mask: torch.Tensor, shift: torch.Tensor | float
    ) -> torch.Tensor:
        logits, means = self._split(outputs)
        return torch.cat([self.choices(logits, mask), self.gaussian.with_spread(means, shift)], -1)

    def draw(self, parameters: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
        discrete, continuous = self._split(parameters)
        return self._join(self.choices.draw(discrete, noise), self.gaussian.draw(continuous, noise))

    def likeliest(self, parameters: torch.Tensor) -> torch.Tensor:
        discrete, continuous = self._split(parameters)
        return self._join(self.choices.likeliest(discrete), self.gaussian.likeliest(continuous))

    def logprob(self, parameters: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        discrete, continuous = self._split(parameters)
        chosen = self.choices.logprob(discrete, actions[..., self._discrete])
        return chosen + self.gaussian.logprob(continuous, actions[..., self._continuous])

    def entropy(self, parameters: torch.Tensor) -> torch.Tensor:
        discrete, continuous = self._split(parameters)
        return self.choices.entropy(discrete) + self.gaussian.entropy(continuous)

    def kl(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        discrete, continuous = zip(self._split(first), self._split(second), strict=True)
        return self.choices.kl(*discrete) + self.gaussian.kl(*continuous)

    def bounded(self, actions: torch.Tensor) -> torch.Tensor:
        return self._join(actions[..., self._discrete], self.gaussian.bounded(actions[..., self._continuous]))

    def _split(self, vector: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return vector[..., : self.choices.inputs], vector[..., self.choices.inputs :]

    def _join(self, discrete: torch.Tensor, continuous: torch.Tensor) -> torch.Tensor:
        return torch.cat([discrete.to(continuous), continuous], -1)[..., self._order]
