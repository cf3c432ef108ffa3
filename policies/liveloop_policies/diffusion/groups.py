"""Kept pictures in the groups within which they are compared, and the draw of an update's groups."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from liveloop_policies.training.samples import Sample
from liveloop_policies.training.trajectories import has_spread

_LARGEST = 16  # pictures. A larger group is compared in parts
_PEERS = 128  # the latest lone ratings of its task, which one is compared with
_RECENT = 128  # pictures: the chance of a replay falls as 1 / (this + the number of newer ones)
_MAX_ADVANTAGE = 3.0

Weigh = Callable[[Sequence[Sample]], torch.Tensor]  # the say of each among these, in float64


@dataclass(frozen=True)
class Group:
    places: list[int]  # among the kept samples
    advantages: torch.Tensor
    is_pick: bool  # it has winners and losers, and nothing in between


def groups_of(kept: Sequence[Sample], weigh: Weigh) -> list[Group]:
    """Those that hold any signal. `kept` is oldest first. A lone rating is a group of one."""
    together = defaultdict[tuple[str, str], list[int]](list)
    for place, sample in enumerate(kept):
        record = sample.answer.record
        together[record.context.task, record.context.group_id or record.id].append(place)
    groups = []
    lone = defaultdict[str, list[int]](list)
    for (task, _), places in together.items():
        if len(places) > 1:
            groups += _compared(kept, places, weigh)
        elif not kept[places[0]].is_pick:  # what is left of an operator's is not on the ratings' scale
            lone[task] += places
    for places in lone.values():
        groups += _rated_alone(kept, places, weigh)
    return groups


def draw(
    groups: Sequence[Group], fresh: Collection[int], kept: int, replay: float, chance: random.Random
) -> list[Group]:
    """Each group with a fresh picture, and `replay` times as many pictures from all groups, shuffled."""
    drawn = [group for group in groups if any(place in fresh for place in group.places)]
    wanted = replay * sum(place in fresh for group in drawn for place in group.places)
    weights = [1 / (_RECENT + kept - group.places[-1]) for group in groups]
    pictures = sum(weight * len(group.places) for weight, group in zip(weights, groups, strict=True))
    # Systematic sampling: each comes as often as its weight says, give or take one.
    due = chance.random()
    for weight, group in zip(weights, groups, strict=True):
        due += wanted * weight / pictures
        drawn += [group] * int(due)
        due %= 1
    chance.shuffle(drawn)
    drawn = _with_lone_ones_paired(drawn)
    chance.shuffle(drawn)
    return drawn


def held_out(groups: Sequence[Group], unseen: Collection[int]) -> list[Group]:
    """The groups that no step has seen any of, with all such lone ratings as one."""
    own = [group for group in groups if all(place in unseen for place in group.places)]
    compared = [group for group in own if len(group.places) > 1]
    lone = [group for group in own if len(group.places) == 1][:_LARGEST]
    if len(lone) < 2:
        return compared
    advantages = torch.cat([group.advantages for group in lone])
    return [*compared, Group([group.places[0] for group in lone], advantages, is_pick=False)]


def _with_lone_ones_paired(drawn: list[Group]) -> list[Group]:
    """A good one with a bad one. They then get the same noise, whose part in their gradients cancels."""
    groups = [group for group in drawn if len(group.places) > 1]
    lone = sorted((group for group in drawn if len(group.places) == 1), key=lambda own: own.advantages.item())
    half = len(lone) // 2
    for bad, good in zip(lone[:half], reversed(lone), strict=False):
        advantages = torch.cat([bad.advantages, good.advantages])
        groups.append(Group(bad.places + good.places, advantages, is_pick=False))
    return groups + lone[half : len(lone) - half]


def _compared(kept: Sequence[Sample], places: list[int], weigh: Weigh) -> list[Group]:
    groups = []
    for part in _parts(places, _LARGEST):
        rewards = _rewards(kept, part)
        if has_spread(rewards):
            advantages = _standardised(rewards, weigh([kept[place] for place in part]))
            groups.append(Group(part, advantages, is_pick=len(rewards.unique()) == 2))
    return groups


def _rated_alone(kept: Sequence[Sample], places: list[int], weigh: Weigh) -> list[Group]:
    """By their ranks, so that one absurd reward does not flatten all the others."""
    groups = []
    for part in _parts(places, _PEERS):
        rewards = _rewards(kept, part)
        weights = weigh([kept[place] for place in part])
        differs = torch.isclose(rewards[:, None], rewards, 1e-6, 1e-9).logical_not()
        ranks = ((rewards[:, None] - rewards).sign() * differs) @ weights
        if has_spread(ranks):
            pairs = zip(part, _standardised(ranks, weights), strict=True)
            groups += [Group([place], advantage[None], is_pick=False) for place, advantage in pairs]
    return groups


def _parts(places: list[int], most: int) -> list[list[int]]:
    """As few as can be, and of like sizes."""
    return [part.tolist() for part in torch.tensor(places).tensor_split(-(-len(places) // most))]


def _rewards(kept: Sequence[Sample], places: list[int]) -> torch.Tensor:
    return torch.tensor([kept[place].reward for place in places], dtype=torch.float64)


def _standardised(rewards: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Their weighted sum is 0 after clipping too, or the update would imitate or shun all that is served."""
    shares = weights / weights.sum()
    centred = rewards - shares @ rewards
    scores = (centred / (shares @ centred.square()).sqrt()).clamp(-_MAX_ADVANTAGE, _MAX_ADVANTAGE)
    return (scores - shares @ scores).float()
