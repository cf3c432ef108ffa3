"""The live version against an earlier one, on the same traffic. Nothing else may roll a decline back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from liveloop_core.gates.canary.sequential import Interval, Moments, compare
from liveloop_core.gates.decline.samples import (
    CROWD,
    Groups,
    Observation,
    Values,
    deviation,
    limits,
    moments_of,
)
from liveloop_core.versions.decisions import Json

MIN_UNITS = 20  # in each arm
MAX_UNITS = 4000  # in both
SMALLEST_LOSS = 0.15  # that is looked for, in standard deviations of the reward
_CLEARING_ODDS = 3.0  # their logarithm. A loss of just the size that is looked for is missed one time in 20


class Result(NamedTuple):
    verdict: Literal["worse", "no_worse"] | None
    live: Moments
    earlier: Moments
    interval: Interval | None  # of the live version's mean less the earlier one's

    def describe(self) -> Json:
        arms = {"live": self.live, "earlier": self.earlier}
        means = {name: arm.mean if arm.count else None for name, arm in arms.items()}
        interval = self.interval._asdict() if self.interval else dict.fromkeys(Interval._fields)
        return {"units": {name: int(arm.count) for name, arm in arms.items()}, "reward": means | interval}


@dataclass
class Comparison:
    number: int
    version: int  # the earlier one
    earned: float  # its mean reward, back when it was good
    risk: float  # the chance that an equal live version is ever called worse
    began_ms: int
    heard_ms: int  # when its last reward came
    rewards: list[float] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    is_live: list[bool] = field(default_factory=list)

    def add(self, seen: Observation, now_ms: int) -> None:
        self.heard_ms = now_ms
        self.rewards.append(seen.reward)
        self.groups.append(seen.group)
        self.is_live.append(seen.version != self.version)

    def judge(self, is_crowded: bool) -> Result:
        live, earlier = self._arms(is_crowded)
        interval = compare(live, earlier, 2 * self.risk)  # of which only one side can roll back
        verdict: Literal["worse", "no_worse"] | None = None
        if interval and min(live.count, earlier.count) >= MIN_UNITS:
            if interval.high < 0:
                verdict = "worse"
            elif self._is_cleared(live, earlier):
                verdict = "no_worse"
        if not verdict and len(self.rewards) >= MAX_UNITS:
            verdict = "no_worse"
        return Result(verdict, live, earlier, interval)

    def _is_cleared(self, live: Moments, earlier: Moments) -> bool:
        """Wald's test of no loss, against a loss of half the fall. Stopping here adds no false rollback."""
        spread = deviation(live, earlier)
        loss = max(SMALLEST_LOSS * spread, (self.earned - live.mean) / 2)
        size = 1 / (1 / live.count + 1 / earlier.count)
        gain = live.mean - earlier.mean
        return size * (loss / spread) * ((gain + loss / 2) / spread) > _CLEARING_ODDS

    def _arms(self, is_crowded: bool) -> tuple[Moments, Moments]:
        rewards = np.array(self.rewards)
        groups = np.array(self.groups, np.uint8)
        is_live = np.array(self.is_live)
        present = np.unique(groups)
        if len(present) < (CROWD if is_crowded else 1):
            return Moments(), Moments()
        rewards = rewards.clip(*limits(rewards, groups, is_crowded))
        counts = np.ones(len(rewards), bool)
        if is_crowded:
            counts = groups != _most_deviant(groups, (rewards - rewards.mean()) * np.where(is_live, 1, -1))
        return moments_of(rewards[counts & is_live]), moments_of(rewards[counts & ~is_live])


def _most_deviant(groups: Groups, favour: Values) -> int:
    """The group that pulls the result furthest from what the typical one finds, whichever way.

    It is left out, so that one user can neither cause a rollback nor block one. `favour` is how much each
    reward speaks for the live version.
    """
    sums = np.bincount(groups, favour)
    sizes = np.bincount(groups)
    typical = np.median(sums[sizes > 0] / sizes[sizes > 0])
    return int(np.abs(sums - typical * sizes).argmax())
