"""What the two gates have in common: 95% intervals, and the rule that turns one into a finding."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from liveloop_core.versions.decisions import Finding, Json

CONFIDENCE = 0.95

Numbers = npt.NDArray[np.float64]

_ANGLES = np.linspace(0, math.pi / 2, 8193)
_ALMOST_NORMAL = 1000  # degrees of freedom


class Interval(NamedTuple):
    mean: float
    low: float
    high: float

    @classmethod
    def around(cls, mean: float, error: float, freedom: float) -> "Interval":
        reach = student_quantile(int(min(max(freedom, 1), _ALMOST_NORMAL))) * error
        return cls(float(mean), float(mean - reach), float(mean + reach))

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> "Interval":
        """Of at least two that are independent."""
        error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
        return cls.around(float(np.mean(values)), error, len(values) - 1)


@cache
def student_quantile(freedom: int) -> float:
    """What |t| stays below at our confidence. With t = √n tan θ, the density of θ goes as cos θ ^ (n - 1)."""
    mass = np.append(0, np.cumsum(np.cos((_ANGLES[1:] + _ANGLES[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, _ANGLES))


def judge_difference(difference: Interval, margin: float, evidence: Json) -> Finding:
    """Of the candidate less the live version. A rollback throws training away, so it alone needs proof."""
    mean, low, high = difference
    found = f"it differs from the live version by {mean:+.3g} ({low:+.3g} to {high:+.3g})"
    if high < -margin:
        return Finding("rollback", f"{found}, so it is worse by more than {margin:g}", evidence)
    if mean < -margin:
        return Finding("skip", f"{found}, so it may be worse by more than {margin:g}", evidence)
    return Finding("pass", found, evidence)
