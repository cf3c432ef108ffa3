"""An interval for a difference of two means that may be looked at after every observation.

It is Robbins's normal mixture with the variance estimated, and so holds asymptotically: Waudby-Smith et al.,
"Time-uniform central limit theory and asymptotic confidence sequences" (2024).
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

_PRIOR_UNITS = 50  # makes the interval tightest, for its size, at about 400 units in the smaller arm
_MOST_GROWTH = 1e9


@dataclass
class Moments:
    count: float = 0
    mean: float = 0.0
    squares: float = 0.0  # of the deviations from the mean
    least: float = 0.0
    most: float = 0.0

    def add(self, value: float) -> None:
        self.least, self.most = (
            (min(self.least, value), max(self.most, value)) if self.count else (value, value)
        )
        self.count += 1
        deviation = value - self.mean
        self.mean += deviation / self.count
        self.squares += deviation * (value - self.mean)


class Interval(NamedTuple):
    difference: float
    low: float
    high: float


def compare(first: Moments, second: Moments, alpha: float) -> Interval | None:
    """The first mean less the second. The chance that it ever misses the truth is `alpha`."""
    if min(first.count, second.count) < 2:
        return None
    difference = first.mean - second.mean
    radius = _radius(first, second, alpha)
    return Interval(difference, difference - radius, difference + radius)


def growth_needed(first: Moments, second: Moments, alpha: float, radius: float) -> float | None:
    """By what factor the counts must grow for the interval to be so narrow, if the spread stays."""
    factor = 1.0
    while _radius(_grown(first, factor), _grown(second, factor), alpha) >= radius:
        factor = factor * 1.05
        if factor > _MOST_GROWTH:
            return None
    return factor


def _radius(first: Moments, second: Moments, alpha: float) -> float:
    """z * standard error, where z^2 = (1 + r/n)(ln(1 + n/r) + 2 ln(1/alpha)) and 1/n = 1/n1 + 1/n2."""
    size = 1 / (1 / first.count + 1 / second.count)
    pooled = (first.squares + second.squares) / (first.count + second.count - 2) / size
    apart = sum(arm.squares / (arm.count - 1) / arm.count for arm in (first, second))
    # A small arm may not have met a rare outcome yet, so it is given the doubt of one such unit.
    reach = max(first.most, second.most) - min(first.least, second.least) or 1.0
    variance = max(pooled, apart) + (reach / min(first.count, second.count)) ** 2
    return math.sqrt(
        variance * (1 + _PRIOR_UNITS / size) * (math.log1p(size / _PRIOR_UNITS) - 2 * math.log(alpha))
    )


def _grown(moments: Moments, factor: float) -> Moments:
    return replace(moments, count=moments.count * factor, squares=moments.squares * factor)
