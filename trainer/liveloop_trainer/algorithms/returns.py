"""Credit across the steps of an episode. Tensors are time-major: (steps, episodes).

A step's discount is 0 where its episode ends with it. `bootstrap` is the value after the last step.
"""

from typing import NamedTuple

import torch


class Gae(NamedTuple):
    advantages: torch.Tensor
    targets: torch.Tensor  # for the critic


class VTrace(NamedTuple):
    targets: torch.Tensor  # for the critic
    errors: torch.Tensor  # r + discount v(next) - V
    weights: torch.Tensor  # the policy gradient's

    @property
    def advantages(self) -> torch.Tensor:
        return self.weights * self.errors


def gae(
    rewards: torch.Tensor,
    discounts: torch.Tensor,
    values: torch.Tensor,
    bootstrap: torch.Tensor,
    decay: float,
) -> Gae:
    """Generalised advantage estimation (arXiv 1506.02438): A_t = delta_t + discount_t decay A_(t+1)."""
    _require_shapes(bootstrap, rewards, discounts, values)
    advantages = _sum_backwards(_errors(rewards, discounts, values, values, bootstrap), discounts * decay)
    return Gae(advantages, values + advantages)


def vtrace(
    behaviour_logprobs: torch.Tensor,
    target_logprobs: torch.Tensor,
    discounts: torch.Tensor,
    rewards: torch.Tensor,
    values: torch.Tensor,
    bootstrap: torch.Tensor,
    *,
    max_value_weight: float = 1.0,
    max_policy_weight: float = 1.0,
) -> VTrace:
    """V-trace (IMPALA, arXiv 1802.01561), with rho the ratio of the target's probability to the behaviour's.

    v_t - V_t = min(rho_t, max_value_weight) delta_t + discount_t min(rho_t, 1) (v_(t+1) - V_(t+1))
    """
    _require_shapes(bootstrap, behaviour_logprobs, target_logprobs, discounts, rewards, values)
    ratios = (target_logprobs - behaviour_logprobs).exp()
    deltas = ratios.clamp(max=max_value_weight) * _errors(rewards, discounts, values, values, bootstrap)
    targets = values + _sum_backwards(deltas, discounts * ratios.clamp(max=1))
    errors = _errors(rewards, discounts, values, targets, bootstrap)
    return VTrace(targets, errors, ratios.clamp(max=max_policy_weight))


def _errors(
    rewards: torch.Tensor,
    discounts: torch.Tensor,
    values: torch.Tensor,
    estimates: torch.Tensor,
    bootstrap: torch.Tensor,
) -> torch.Tensor:
    return rewards + discounts * torch.cat([estimates[1:], bootstrap[None]]) - values


def _sum_backwards(terms: torch.Tensor, carried: torch.Tensor) -> torch.Tensor:
    sums = terms.clone()
    for step in reversed(range(len(terms) - 1)):
        sums[step] += carried[step] * sums[step + 1]
    return sums


def _require_shapes(bootstrap: torch.Tensor, *per_step: torch.Tensor) -> None:
    shapes = {tuple(tensor.shape) for tensor in per_step}
    if len(shapes) != 1 or not per_step[0].ndim or not len(per_step[0]):
        raise ValueError(f"expected one shape, with at least one step, not {sorted(shapes)}")
    if bootstrap.shape != per_step[0].shape[1:]:
        raise ValueError(f"expected one bootstrap value for each episode, not {tuple(bootstrap.shape)}")
