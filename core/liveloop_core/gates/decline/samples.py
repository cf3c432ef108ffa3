"""Samples of rewards that neither one user nor one huge value can sway."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from liveloop_core.gates.canary.arms import draw
from liveloop_core.gates.canary.sequential import Moments

WINDOW = 2560  # rewards
GROUPS = 32  # users are hashed into these, which bounds the memory and stores nothing that names one
CROWD = 5  # with fewer groups than this, there is no majority to hold one user against
_CROWD_MS = 86_400_000  # for so long a group counts as present
_RECENT = 200  # rewards, among which a group's are counted
_LEAD = 4  # by which the busiest group may be ahead of the next
_OUTLIERS = 2  # at either end

Values = npt.NDArray[np.float64]
Groups = npt.NDArray[np.uint8]


class Observation(NamedTuple):
    """The reward of one request or one episode."""

    reward: float
    group: int
    version: int
    served_ms: int
    comparison: int = 0  # the number of the one that it was drawn for


def group_of(name: str) -> int:
    """Of a user; or of an episode or a request that has none."""
    return int(draw("group", name) * GROUPS)


@dataclass
class Window:
    """The newest rewards, oldest first."""

    rewards: list[float] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    loads: list[int] = field(default_factory=lambda: [0] * GROUPS)  # each group's recent count
    heard_ms: list[int] = field(default_factory=lambda: [-_CROWD_MS] * GROUPS)

    @property
    def is_crowded(self) -> bool:
        newest_first = sorted(self.heard_ms, reverse=True)
        return newest_first[CROWD - 1] > newest_first[0] - _CROWD_MS

    def admit(self, seen: Observation) -> bool:
        """In a crowd, the busiest user is heard only as often as the next busiest."""
        self.heard_ms[seen.group] = max(self.heard_ms[seen.group], seen.served_ms)
        runner_up = sorted(self.loads)[-2]
        if self.loads[seen.group] >= runner_up + _LEAD and self.is_crowded:
            return False
        self.rewards.append(seen.reward)
        self.groups.append(seen.group)
        self.loads[seen.group] += 1
        if len(self.groups) > _RECENT:
            self.loads[self.groups[-_RECENT - 1]] -= 1
        return True

    def trim(self) -> None:
        del self.rewards[:-WINDOW]
        del self.groups[:-WINDOW]

    def clipped(self) -> Values:
        rewards = np.fromiter(self.rewards, float, len(self.rewards))
        groups = np.frombuffer(bytes(self.groups), np.uint8)
        return rewards.clip(*limits(rewards, groups, self.is_crowded))


def limits(rewards: Values, groups: Groups, is_crowded: bool) -> tuple[float, float]:
    """What to clip to: a reward counts as no more extreme than others that came, from other users too."""
    return -_ceiling(-rewards, groups, is_crowded), _ceiling(rewards, groups, is_crowded)


def moments_of(rewards: Values) -> Moments:
    if not len(rewards):
        return Moments()
    mean = float(rewards.mean())
    deviations = rewards - mean
    squares = float(deviations @ deviations)
    return Moments(len(rewards), mean, squares, float(rewards.min()), float(rewards.max()))


def deviation(*samples: Moments) -> float:
    """The largest standard deviation among them. Float residue is no spread."""
    largest = max(math.sqrt(each.squares / max(each.count - 1, 1)) for each in samples)
    return max(largest, *(1e-6 * abs(each.mean) for each in samples), 1e-300)


def z_score(first: Moments, second: Moments) -> float:
    """By how many standard errors the first mean is above the second."""
    error = deviation(first, second) * math.sqrt(1 / first.count + 1 / second.count)
    return (first.mean - second.mean) / error


def _ceiling(rewards: Values, groups: Groups, is_crowded: bool) -> float:
    rank = max(len(rewards) - 1 - _OUTLIERS, len(rewards) // 2)
    ceiling = float(np.partition(rewards, rank)[rank])
    others = rewards[groups != groups[rewards.argmax()]]
    return min(ceiling, float(others.max())) if is_crowded and len(others) else ceiling
