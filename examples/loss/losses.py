"""A loss of one's own: PPO with more room above than below, as in DAPO (arXiv 2503.14476)."""

import torch

from liveloop_trainer.algorithms.losses import LossInput

LOW = 0.8
HIGH = 1.28


def clip_higher(inputs: LossInput) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    ratios = (inputs.logprobs - inputs.behaviour_logprobs).exp()
    plain = ratios * inputs.advantages
    clipped = ratios.clamp(LOW, HIGH) * inputs.advantages
    return -torch.minimum(plain, clipped), {"clipped": clipped < plain, "ratio": ratios}
