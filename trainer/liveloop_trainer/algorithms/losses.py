"""Losses. Each gives one term per action, so that dividing by the batch's action count is the caller's."""

from dataclasses import dataclass

import torch

from liveloop_core.config import TrainConfig
from liveloop_trainer.algorithms.divergence import binary_kl, sampled_kl


@dataclass(frozen=True)
class LossInput:
    """Per action, the answers laid end to end; but `lengths` and `advantages` are per answer."""

    logprobs: torch.Tensor
    entropy: torch.Tensor
    behaviour: torch.Tensor
    lengths: list[int]
    advantages: torch.Tensor
    base_logprobs: torch.Tensor | None = None

    def __post_init__(self) -> None:
        per_action = [self.logprobs, self.entropy, self.behaviour, self.base_logprobs]
        if any(values is not None and values.shape != (sum(self.lengths),) for values in per_action):
            raise ValueError(f"expected one number for each of {sum(self.lengths)} actions")
        if self.advantages.shape != (len(self.lengths),):
            raise ValueError(f"expected one advantage for each of {len(self.lengths)} answers")


@dataclass(frozen=True)
class Loss:
    terms: torch.Tensor  # per action
    weights: torch.Tensor  # per action: the importance weight that was used
    staleness: torch.Tensor  # per answer: the mean KL from its behaviour policy
    kept: torch.Tensor  # per answer


def policy_gradient(inputs: LossInput, config: TrainConfig) -> Loss:
    """REINFORCE with truncated importance weights (IMPALA, arXiv 1802.01561) and a KL mask per answer.

    term = -m [w A log p + entropy_bonus min(H, entropy_cap) - w kl_penalty (log p - log p_base)^2 / 2]

    where w = min(p / p_behaviour, max_importance_weight) carries no gradient, and m is 0 for an answer
    whose mean KL from its behaviour policy passes `kl_mask`.
    """
    logprobs = inputs.logprobs
    lengths = torch.tensor(inputs.lengths, device=logprobs.device)
    weights = (logprobs.detach() - inputs.behaviour).exp().clamp(max=config.max_importance_weight)
    distances = binary_kl(inputs.behaviour, logprobs.detach())
    staleness = torch.stack([answer.mean() for answer in distances.split(inputs.lengths)])
    kept = ~(staleness > config.kl_mask)  # NaN stays in, so that the update fails loudly
    gain = weights * inputs.advantages.repeat_interleave(lengths) * logprobs
    gain = gain + config.entropy_bonus * inputs.entropy.clamp(max=config.entropy_cap)
    if inputs.base_logprobs is not None:
        gain = gain - config.kl_penalty * weights * sampled_kl(logprobs, inputs.base_logprobs)
    return Loss(-gain * kept.repeat_interleave(lengths), weights, staleness, kept)
