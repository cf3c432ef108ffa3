"""Losses. Each gives one term per action, so that weighting them is the caller's.

Three policies meet here: the behaviour that made an answer, the weights that the update started from, and
the present ones. Importance weights bridge the first two, and clipping bounds the move from the second, so
a stale answer is not clipped for its age (decoupled PPO, arXiv 2110.00641).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn.functional import logsigmoid

from liveloop_core.config import UpdateConfig
from liveloop_trainer.algorithms.divergence import sampled_kl
from liveloop_trainer.algorithms.ragged import answer_sums

PREFERENCE_SHARPNESS = 0.1


@dataclass(frozen=True)
class LossInput:
    """Per action, the answers laid end to end; but `lengths` is per answer."""

    logprobs: torch.Tensor
    start: torch.Tensor
    behaviour: torch.Tensor
    lengths: torch.Tensor
    advantages: torch.Tensor

    def __post_init__(self) -> None:
        actions = int(self.lengths.sum())
        if any(
            values.shape != (actions,)
            for values in (self.logprobs, self.start, self.behaviour, self.advantages)
        ):
            raise ValueError(f"expected one number for each of {actions} actions")

    def spread(self, per_answer: torch.Tensor) -> torch.Tensor:
        return per_answer.repeat_interleave(self.lengths)


class Loss(NamedTuple):
    terms: torch.Tensor
    clipped: torch.Tensor  # per action: whether a clip or a cap took hold


LossFunction = Callable[[LossInput, UpdateConfig], Loss]


def importance_weights(logprobs: torch.Tensor, behaviour: torch.Tensor, config: UpdateConfig) -> torch.Tensor:
    return (logprobs.detach() - behaviour).exp().clamp(max=config.max_importance_weight)


def cispo(inputs: LossInput, config: UpdateConfig) -> Loss:
    """CISPO (arXiv 2506.13585): -w A log p, where w = min(p / p_behaviour, cap) carries no gradient.

    In a single step this is REINFORCE with truncated importance weights.
    """
    weights = importance_weights(inputs.logprobs, inputs.behaviour, config)
    terms = -weights * inputs.advantages * inputs.logprobs
    return Loss(terms, weights >= config.max_importance_weight)


def corrected_gradient(inputs: LossInput, config: UpdateConfig) -> Loss:
    """For advantages that hold their importance weight already, as V-trace's do."""
    return cispo(replace(inputs, behaviour=inputs.start), config)


def clipped_surrogate(inputs: LossInput, config: UpdateConfig) -> Loss:
    """PPO (arXiv 1707.06347): -w min(r A, clip(r) A).

    Here r = p / p_start, and w = min(p_start / p_behaviour, cap).
    """
    loss = _clip((inputs.logprobs - inputs.start).exp(), inputs.advantages, config.clip_range)
    return Loss(importance_weights(inputs.start, inputs.behaviour, config) * loss.terms, loss.clipped)


def gspo(inputs: LossInput, config: UpdateConfig) -> Loss:
    """GSPO (arXiv 2507.18071): PPO's loss, with each ratio the geometric mean over its answer."""
    means = [
        inputs.spread(answer_sums(logprobs, inputs.lengths) / inputs.lengths)
        for logprobs in (inputs.logprobs, inputs.start, inputs.behaviour)
    ]
    return clipped_surrogate(replace(inputs, logprobs=means[0], start=means[1], behaviour=means[2]), config)


def regularisers(
    inputs: LossInput, entropy: torch.Tensor, base: torch.Tensor | None, config: UpdateConfig
) -> torch.Tensor:
    """-entropy_bonus min(H, entropy_cap) + kl_penalty w (log p - log p_base)^2 / 2"""
    terms = -config.entropy_bonus * entropy.clamp(max=config.entropy_cap)
    if base is None:
        return terms
    weights = importance_weights(inputs.logprobs, inputs.behaviour, config)
    return terms + config.kl_penalty * weights * sampled_kl(inputs.logprobs, base)


def preference(preferred: torch.Tensor, replaced: torch.Tensor) -> torch.Tensor:
    """DPO (arXiv 2305.18290), from what each answer of a pair has gained in log-probability. One term a pair.

    It is scaled so that at the start the preferred answer is pushed as a supervised loss would push it.
    """
    if preferred.shape != replaced.shape:
        raise ValueError(f"the shapes {tuple(preferred.shape)} and {tuple(replaced.shape)} differ")
    return -2 / PREFERENCE_SHARPNESS * logsigmoid(PREFERENCE_SHARPNESS * (preferred - replaced))


def _clip(ratios: torch.Tensor, advantages: torch.Tensor, clip_range: float) -> Loss:
    plain, clipped = ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages
    return Loss(-torch.minimum(plain, clipped), clipped < plain)
