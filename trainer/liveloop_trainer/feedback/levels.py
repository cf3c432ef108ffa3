"""What a policy's rewards range over, so that each can be read as the chance that its answer was liked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import torch

from liveloop_policies.training.trajectories import has_spread

SILENCE = "-"  # the rater of an answer that nobody rated
_THUMB_VALUES = (-1.0, 0.0, 1.0)
THUMBS_FOR_EACH_OTHER = 4
_RARE = 50  # of other rewards, one in so many may lie beyond each end


@dataclass(frozen=True)
class Levels:
    low: float
    high: float
    are_thumbs: bool
    usual: float = 0.5  # the mean target

    @classmethod
    def of(cls, rated: Sequence[tuple[float, str]]) -> Self | None:
        """From rewards, each with its rater. None while they are all equal."""
        rewards = [reward for reward, _ in rated]
        if not has_spread(torch.tensor(rewards, dtype=torch.float64)):
            return None
        counts = Counter(rewards)
        first, second, _ = sorted(_THUMB_VALUES, key=lambda value: -counts[value])
        by_rater = Counter(
            rater for reward, rater in rated if reward not in (first, second) and rater != SILENCE
        )
        others = by_rater.total()
        if others and len({rater for _, rater in rated} - {SILENCE}) > 2:
            others -= max(by_rater.values()) - 1  # no one user changes what the others' thumbs mean
        if counts[second] > THUMBS_FOR_EACH_OTHER * others:
            levels = cls(min(first, second), max(first, second), are_thumbs=True)
        else:
            ordered = sorted(rewards)
            margin = len(ordered) // _RARE
            margin *= ordered[margin] != ordered[-1 - margin]
            levels = cls(ordered[margin], ordered[-1 - margin], are_thumbs=False)
        return cls(levels.low, levels.high, levels.are_thumbs, fmean(map(levels.target, rewards)))

    @property
    def mean(self) -> float:
        return self.low + self.usual * (self.high - self.low)

    def target(self, reward: float) -> float:
        return max(0.0, min(1.0, (reward - self.low) / (self.high - self.low)))


THUMBS = Levels(0.0, 1.0, are_thumbs=True)  # of a pick, and of any rating where there is no scale yet
