"""Self-normalised importance sampling: a version's value is Σ w r / Σ w, with w = π(actions) / μ(actions).

Samples of one unit may be correlated, so intervals come from the jackknife that leaves out a unit at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from liveloop_core.gates.gating import Interval, Numbers

_LARGEST_LOG = 50.0  # of a mean weight that is reported


class Weighed(NamedTuple):
    """One answer, episode or segment. The last four are logarithms, summed over its actions."""

    unit: int  # the user, or else the episode or group
    reward: float
    candidate: float  # its weight
    live: float
    candidate_inside: float = 0.0  # the chance that sampling without truncation stays in the logged support
    live_inside: float = 0.0


@dataclass(frozen=True)
class Estimate:
    """The intervals are None where one unit has most of the weight."""

    samples: int
    ess: float  # (Σ w)² / Σ w², of the version that has less
    effective_units: float  # the same, with each unit's weights added up
    candidate: Interval | None
    live: Interval | None
    difference: Interval | None
    mean_weight: Interval | None  # the candidate's; what it lacks of 1 is on actions that were never drawn
    outside_support: float  # the candidate's probability outside the logged support
    live_outside_support: float
    moved_outside: float  # the share of what the live version has inside that the candidate has not


class _Version:
    def __init__(self, log_weights: Numbers, rewards: Numbers, units: npt.NDArray[np.intp]) -> None:
        self._scale = float(log_weights.max())
        self.weights = np.exp(log_weights - self._scale)
        self.by_unit = np.bincount(units, self.weights).astype(np.float64)
        self.value = self.mean_of(rewards)
        self._errors = np.bincount(units, self.weights * (rewards - self.value))
        self._sizes = np.bincount(units)

    def mean_of(self, values: Numbers) -> float:
        return float(self.weights @ values / self.weights.sum())

    def shifts(self) -> Numbers:
        """Of the value, as each unit is left out."""
        return np.asarray(self._errors / (self.by_unit - self.by_unit.sum()))

    def mean_weight(self, freedom: float) -> Interval:
        totals = self.by_unit * math.exp(min(self._scale, _LARGEST_LOG))
        sizes = self._sizes
        mean = float(totals.sum() / sizes.sum())
        return _jackknife(mean, (totals - mean * sizes) / (sizes - sizes.sum()), freedom)


def estimate(samples: Sequence[Weighed]) -> Estimate:
    """Of at least one sample. Every number must be finite."""
    labels, rewards, *logs, inside, live_inside = np.array(samples, np.float64).T
    units = np.unique(labels, return_inverse=True)[1]
    candidate, live = (_Version(log_weights, rewards, units) for log_weights in logs)
    count = min(_effective(candidate.by_unit), _effective(live.by_unit))
    value = live_value = difference = mean_weight = None
    if count >= 2:
        shifts = candidate.shifts()
        live_shifts = live.shifts()
        freedom = count - 1
        value = _jackknife(candidate.value, shifts, freedom)
        live_value = _jackknife(live.value, live_shifts, freedom)
        difference = _jackknife(candidate.value - live.value, shifts - live_shifts, freedom)
        mean_weight = candidate.mean_weight(freedom)
    return Estimate(
        samples=len(samples),
        ess=min(_effective(candidate.weights), _effective(live.weights)),
        effective_units=count,
        candidate=value,
        live=live_value,
        difference=difference,
        mean_weight=mean_weight,
        outside_support=candidate.mean_of(_rest(inside)),
        live_outside_support=live.mean_of(_rest(live_inside)),
        moved_outside=candidate.mean_of(_rest(inside - live_inside)),
    )


def _effective(weights: Numbers) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def _rest(logs: Numbers) -> Numbers:
    return np.asarray(1 - np.exp(np.minimum(logs, 0)))


def _jackknife(mean: float, shifts: Numbers, freedom: float) -> Interval:
    """A variance that comes from a few units is itself uncertain: Satterthwaite's freedom is 2 / its CV²."""
    squares = (shifts - shifts.mean()) ** 2
    if squares.any():
        uncertainty = 1 / _effective(squares / squares.max()) - 1 / len(squares)
        freedom = 2 / max(uncertainty, 2 / freedom)
    return Interval.around(mean, math.sqrt(squares.sum() * (len(shifts) - 1) / len(shifts)), freedom)
