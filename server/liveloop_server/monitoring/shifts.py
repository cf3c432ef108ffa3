"""Finding where the share of some kind of answer last jumped, so that only what came since is judged.

A short window would follow the traffic quickly, and flap on any mixture. So the long one stays unless a
stretch at its end differs from the one before beyond doubt.
"""

import math
from collections.abc import Sequence

LEAST_UNITS = 24  # since a shift
_LEAST_JUMP = 0.4
_LEAST_EVIDENCE = 30.0  # the G-test's statistic, which chance passes about once in 20 million tries

Point = tuple[float, float]  # running totals of the part and of the whole, in independent units


def last_shift(points: Sequence[Point], least_units: float = LEAST_UNITS) -> int:
    """The index of the point at which it began, or 0 if there is none."""
    start = 0
    while True:
        splits = (
            (_evidence(points[first], points[middle], points[-1]), middle)
            for middle in range(start + 1, len(points) - 1)
            if points[-1][1] - points[middle][1] >= least_units
            for first in range(start, middle)
        )
        evidence, middle = max(splits, default=(0.0, start))
        if evidence < _LEAST_EVIDENCE:
            return start
        start = middle


def _evidence(first: Point, middle: Point, last: Point) -> float:
    before = middle[1] - first[1]
    after = last[1] - middle[1]
    if before <= 0:
        return 0.0
    old = min(max((middle[0] - first[0]) / before, 0.0), 1.0)
    new = min(max((last[0] - middle[0]) / after, 0.0), 1.0)
    if abs(new - old) < _LEAST_JUMP:
        return 0.0
    pooled = (old * before + new * after) / (before + after)
    return 2 * ((before + after) * _entropy(pooled) - before * _entropy(old) - after * _entropy(new))


def _entropy(share: float) -> float:
    return -sum(part * math.log(part) for part in (share, 1 - share) if part > 0)
