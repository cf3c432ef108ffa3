"""How much better each answer did than those it is compared with."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from liveloop_policies.training.samples import MAX_ADVANTAGE
from liveloop_policies.training.trajectories import has_spread


def standardise(rewards: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """(r - mean) / deviation under these weights, so that rewards may come on any scale.

    A spread no larger than rounding error gives exact zeros, where dividing would blow it up to a signal.
    """
    weights = torch.ones_like(rewards) if weights is None else weights
    if rewards.ndim != 1 or weights.shape != rewards.shape:
        raise ValueError(f"rewards must be a vector with a weight each, not {tuple(rewards.shape)}")
    rewards = rewards.double()
    if not has_spread(rewards, weights):
        return torch.zeros_like(rewards)
    shares = weights.double() / weights.double().sum()
    centred = rewards - shares @ rewards
    return (centred / (shares @ centred.square()).sqrt()).clamp(-MAX_ADVANTAGE, MAX_ADVANTAGE)


def group_relative(
    alone: torch.Tensor, returns: torch.Tensor, groups: Sequence[int], episodes: Sequence[int]
) -> torch.Tensor:
    """GRPO (arXiv 2402.03300): each answer gets its episode's whole return, standardised within its group.

    An episode with no other in its group has nothing to be compared with there, and keeps what `alone` says.
    """
    if not len(alone) == len(returns) == len(groups) == len(episodes):
        raise ValueError("each reward needs one group and one episode")
    members: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, (group, episode) in enumerate(zip(groups, episodes, strict=True)):
        members[group][episode].append(position)
    advantages = alone.to(torch.float64, copy=True)
    for group_members in members.values():
        if len(group_members) > 1:
            compared = standardise(returns[[positions[0] for positions in group_members.values()]])
            for positions, advantage in zip(group_members.values(), compared, strict=True):
                advantages[positions] = advantage
    return advantages
