"""A Gaussian that tanh squashes into a box. Its parameters are the means and log deviations before tanh."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

from liveloop_policies.control.spaces import Spaces

LOG_SPREADS = (-5.0, 2.0)

_LOG_ROOT_TAU = math.log(math.tau) / 2
_RIM = 1e-5  # of half the range
_RIM_FLOATS = 64  # at the least, so many float32 numbers lie in it
_NODES = 32  # of the entropy's quadrature


class Squashed(nn.Module):
    """Actions and their densities are in the box's own units.

    Next to a bound, float32 cannot tell the samples apart that tanh has pressed together. So that thin rim is
    one outcome, whose density is its whole probability over its width.
    """

    _low: torch.Tensor
    _high: torch.Tensor
    _centre: torch.Tensor
    _reach: torch.Tensor
    _rim: torch.Tensor
    _nodes: torch.Tensor
    _node_weights: torch.Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.inputs = 2 * len(spaces.low)
        low = spaces.low.astype(np.float64)
        high = spaces.high.astype(np.float64)
        reach = (high - low) / 2
        spacing = np.spacing(np.maximum(np.abs(spaces.low), np.abs(spaces.high)))
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
        constants = {
            "_low": spaces.low,
            "_high": spaces.high,
            "_centre": low + reach,
            "_reach": reach,
            "_rim": np.clip(_RIM_FLOATS * spacing / reach, _RIM, 0.5),
            "_nodes": nodes.astype(np.float32),
            "_node_weights": (weights / weights.sum()).astype(np.float32),
        }
        for name, array in constants.items():
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def forward(self, outputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        mean, log_spread = outputs.chunk(2, -1)
        return torch.cat([mean, log_spread.clamp(*LOG_SPREADS)], -1)

    def draw(self, parameters: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
        mean, log_spread = parameters.double().chunk(2, -1)
        drawn = mean + log_spread.exp() * torch.randn(mean.shape, generator=noise, dtype=mean.dtype)
        return self.bounded((self._centre + self._reach * drawn.tanh()).float())

    def likeliest(self, parameters: torch.Tensor) -> torch.Tensor:
        """The median, as is usual: tanh piles density up at the bounds."""
        return self.bounded(self._centre.float() + self._reach.float() * parameters.chunk(2, -1)[0].tanh())

    def logprob(self, parameters: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        mean, log_spread = parameters.double().chunk(2, -1)
        unit = self.unit(actions)
        edge = 1 - self._rim
        before = unit.clamp(-edge, edge).atanh()
        deviations = (before - mean) / log_spread.exp()
        inside = -deviations.square() / 2 - log_spread - _LOG_ROOT_TAU - _log_slope(before)
        at_rim = torch.special.log_ndtr(-deviations * unit.sign()) - self._rim.log()
        return (torch.where(unit.abs() < edge, inside, at_rim) - self._reach.log()).sum(-1).float()

    def entropy(self, parameters: torch.Tensor) -> torch.Tensor:
        """It has no closed form, so what tanh takes from it is found by Gauss-Hermite quadrature."""
        mean, log_spread = parameters.chunk(2, -1)
        slopes = _log_slope(mean[..., None] + log_spread.exp()[..., None] * self._nodes) @ self._node_weights
        return (log_spread + _LOG_ROOT_TAU + 0.5 + slopes + self._reach.log().float()).sum(-1)

    def kl(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """That of the Gaussians, since a KL is the same after any one-to-one map."""
        mean, log_spread = first.chunk(2, -1)
        other_mean, other_log_spread = second.chunk(2, -1)
        log_ratio = 2 * (log_spread - other_log_spread)
        shift = (mean - other_mean) / other_log_spread.exp()
        return ((log_ratio.expm1() - log_ratio + shift.square()) / 2).sum(-1)

    def bounded(self, actions: torch.Tensor) -> torch.Tensor:
        return actions.clamp(self._low, self._high)

    def unit(self, actions: torch.Tensor) -> torch.Tensor:
        """From -1 to 1, in float64."""
        return ((actions.double() - self._centre) / self._reach).clamp(-1, 1)


def reparameterised(parameters: torch.Tensor, noise: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Samples from -1 to 1, and their log densities in those units. A gradient flows through both."""
    mean, log_spread = parameters.chunk(2, -1)
    deviations = torch.randn(mean.shape, generator=noise)
    before = mean + log_spread.exp() * deviations
    logprobs = -deviations.square() / 2 - _LOG_ROOT_TAU - log_spread - _log_slope(before)
    return before.tanh(), logprobs.sum(-1)


def _log_slope(before: torch.Tensor) -> torch.Tensor:
    """log(1 - tanh²), in a form that keeps its digits where tanh is all but 1."""
    return 2 * (math.log(2) - before - softplus(-2 * before))
