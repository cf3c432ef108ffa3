"""Whether a policy's feedback has only one side, and what its silence is then worth. Pure functions."""

import math
from collections import Counter
from collections.abc import Sequence

from liveloop_proto.v1.ledger_pb2 import Rating

SILENT_PER_RATED = 2  # at most
MAX_RATINGS = 512
LEAST_RATINGS = 8  # with fewer, even thumbs of both kinds are often all up
_MOST_OF_ONE_USER = MAX_RATINGS // 4  # so that nobody can push the others' out
_LEAST_BESIDE_STRAYS = 16
_RATINGS_PER_STRAY = 100
_USUAL = 0.95  # of the feedback comes within the usual delay
# Of the answers, beside two more. Even where every answer is rewarded, some rewards come very late.
_LEAST_UNRATED = 0.05


def latest(ratings: Sequence[Rating]) -> list[Rating]:
    """Those that are remembered, oldest first."""
    kept: list[Rating] = []
    counts = Counter[int]()
    for rating in reversed(ratings):
        counts[rating.rater] += 1
        if not rating.rater or counts[rating.rater] <= _MOST_OF_ONE_USER:
            kept.append(rating)
    return kept[:MAX_RATINGS][::-1]


def silence_reward(ratings: Sequence[Rating]) -> float | None:
    """The other side of the one value that they have. None if they have several, or are too few to tell."""
    value = _only_value(ratings, LEAST_RATINGS)
    raters = Counter(rating.rater for rating in ratings if rating.rater)
    for rater, _ in raters.most_common():
        if value is None:  # no one user's word switches it off
            value = _only_value([own for own in ratings if own.rater != rater], _LEAST_BESIDE_STRAYS)
    if value is None:
        return None
    return 1.0 if value == 0 else 0.0


def patience_ms(ratings: Sequence[Rating]) -> int:
    """How much older than some feedback an unrated answer must be, to have been passed over.

    Twice the usual delay: where all answers were given before any was rated, none is as old as that.
    """
    delays = sorted(rating.delay_ms for rating in ratings)
    return 2 * delays[math.ceil(_USUAL * len(delays)) - 1]


def is_often_silent(rated: float, unrated: float) -> bool:
    """Given how many were so among the answers that had been passed over."""
    return unrated > _LEAST_UNRATED * (rated + unrated) + 2


def _only_value(ratings: Sequence[Rating], least: int) -> float | None:
    if len(ratings) < least:
        return None
    ((value, count),) = Counter(rating.value for rating in ratings).most_common(1)
    strays = max(1, len(ratings) // _RATINGS_PER_STRAY) if len(ratings) >= _LEAST_BESIDE_STRAYS else 0
    return value if len(ratings) - count <= strays else None
