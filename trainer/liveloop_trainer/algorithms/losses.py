"""Losses. Each gives one term per action, so that weighting them is the trainer's.

Three policies meet here: the behaviour that made an answer, the old weights that the update started from, and
the present ones. Importance weights bridge the first two, and clipping bounds the move from the second, so
a stale answer is not clipped for its age (decoupled PPO, arXiv 2110.00641).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn.functional import logsigmoid

from liveloop_core.config import UpdateConfig
from liveloop_trainer.algorithms.divergence import sampled_kl
from liveloop_trainer.algorithms.ragged import answer_sums

PREFERENCE_SHARPNESS = 0.1
CLIPPED = "clipped"  # the metric that is reported as `clip_fraction`


@dataclass(frozen=True)
class LossInput:
    """One micro-batch, with its answers laid end to end. Users' losses read it too: see docs/losses.md."""

    logprobs: torch.Tensor  # per action, as are the next four; with a gradient
    old_logprobs: torch.Tensor
    behaviour_logprobs: torch.Tensor
    advantages: torch.Tensor
    entropy: torch.Tensor  # with a gradient
    lengths: torch.Tensor  # per answer
    config: UpdateConfig

    def __post_init__(self) -> None:
        actions = int(self.lengths.sum())
        per_action = (
            self.logprobs,
            self.old_logprobs,
            self.behaviour_logprobs,
            self.advantages,
            self.entropy,
        )
        if any(values.shape != (actions,) for values in per_action):
            raise ValueError(f"expected one number for each of {actions} actions")

    def answer_mean(self, per_action: torch.Tensor) -> torch.Tensor:
        """For each action, the mean over its answer."""
        return (answer_sums(per_action, self.lengths) / self.lengths).repeat_interleave(self.lengths)


class LossOutput(NamedTuple):
    loss: torch.Tensor  # per action
    metrics: Mapping[str, torch.Tensor | float]  # each per action, or their mean


LossFunction = Callable[[LossInput], LossOutput]


def importance_weights(logprobs: torch.Tensor, behaviour: torch.Tensor, config: UpdateConfig) -> torch.Tensor:
    return (logprobs.detach() - behaviour).exp().clamp(max=config.max_importance_weight)


def cispo(inputs: LossInput) -> LossOutput:
    """CISPO (arXiv 2506.13585): -w A log p, where w = min(p / p_behaviour, cap) carries no gradient.

    In a single step this is REINFORCE with truncated importance weights.
    """
    weights = importance_weights(inputs.logprobs, inputs.behaviour_logprobs, inputs.config)
    loss = -weights * inputs.advantages * inputs.logprobs
    return LossOutput(loss, {CLIPPED: weights >= inputs.config.max_importance_weight})


def corrected_gradient(inputs: LossInput) -> LossOutput:
    """For advantages that hold their importance weight already, as V-trace's do."""
    return cispo(replace(inputs, behaviour_logprobs=inputs.old_logprobs))


def clipped_surrogate(inputs: LossInput) -> LossOutput:
    """PPO (arXiv 1707.06347): -w min(r A, clip(r) A).

    Here r = p / p_old, and w = min(p_old / p_behaviour, cap).
    """
    clip_range = inputs.config.clip_range
    ratios = (inputs.logprobs - inputs.old_logprobs).exp()
    plain = ratios * inputs.advantages
    clipped = ratios.clamp(1 - clip_range, 1 + clip_range) * inputs.advantages
    surrogate = -torch.minimum(plain, clipped)
    weights = importance_weights(inputs.old_logprobs, inputs.behaviour_logprobs, inputs.config)
    return LossOutput(weights * surrogate, {CLIPPED: clipped < plain})


def gspo(inputs: LossInput) -> LossOutput:
    """GSPO (arXiv 2507.18071): PPO's loss, with each ratio the geometric mean over its answer."""
    means = replace(
        inputs,
        logprobs=inputs.answer_mean(inputs.logprobs),
        old_logprobs=inputs.answer_mean(inputs.old_logprobs),
        behaviour_logprobs=inputs.answer_mean(inputs.behaviour_logprobs),
    )
    return clipped_surrogate(means)


def regularisers(inputs: LossInput, base_logprobs: torch.Tensor | None) -> torch.Tensor:
    """-entropy_bonus min(H, entropy_cap) + kl_penalty w (log p - log p_base)^2 / 2"""
    config = inputs.config
    terms = -config.entropy_bonus * inputs.entropy.clamp(max=config.entropy_cap)
    if base_logprobs is None:
        return terms
    weights = importance_weights(inputs.logprobs, inputs.behaviour_logprobs, config)
    return terms + config.kl_penalty * weights * sampled_kl(inputs.logprobs, base_logprobs)


def preference(preferred: torch.Tensor, replaced: torch.Tensor) -> torch.Tensor:
    """DPO (arXiv 2305.18290), from what each answer of a pair has gained in log-probability. One term a pair.

    It is scaled so that at the start the preferred answer is pushed as a supervised loss would push it.
    """
    if preferred.shape != replaced.shape:
        raise ValueError(f"the shapes {tuple(preferred.shape)} and {tuple(replaced.shape)} differ")
    return -2 / PREFERENCE_SHARPNESS * logsigmoid(PREFERENCE_SHARPNESS * (preferred - replaced))
