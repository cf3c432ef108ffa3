"""Which reward each turn of an episode answers for.

A rating closes a *stretch*: its own turn, and the unrated ones since the rating before. The join has given
each turn the rating of its stretch, plus the episode's reward. Adding up later ratings too would praise a
turn that was thumbed down for the thumbs up that followed it.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from liveloop_policies.training.samples import Sample

# Under 1, so that thumbs which pass for shaping (down, down, up) still rank each down below the up.
_LATER_SHARE = 0.5


def credit_turns(samples: Sequence[Sample]) -> list[Sample]:
    """The same samples in the same order. Each stretch is an episode to the estimators."""
    rewarded = [sample for sample in samples if sample.reward is not None]
    if not any(sample.credit.ratings_left for sample in rewarded):
        return list(samples)

    # Beside turns that have both a rating and an episode's reward, one that lacks either is not the worse.
    both = [sample for sample in rewarded if sample.credit.ratings_left and _overall(sample) is not None]
    usual_rating = _neutral([_rating(sample) for sample in rewarded]) if both else 0.0
    usual_overall = _neutral([_overall(sample) for sample in rewarded]) if both else 0.0
    is_shaping = _is_shaping(rewarded)

    stretches: dict[tuple[int, int, int], int] = {}
    credited = []
    for sample in samples:
        if sample.reward is None:
            credited.append(sample)
            continue
        reward = sample.reward
        if _rating(sample) is None:
            reward += usual_rating
        if _overall(sample) is None:
            reward += usual_overall
        if is_shaping:
            credited.append(replace(sample, reward=reward + _LATER_SHARE * sample.credit.later_ratings))
            continue
        stretch = stretches.setdefault(
            (sample.group, sample.episode, sample.credit.ratings_left), len(stretches)
        )
        # A rating is the whole of what its turn earns, even if the episode was then cut short.
        is_unfinished = sample.unfinished and not sample.credit.ratings_left
        credited.append(replace(sample, reward=reward, episode=stretch, unfinished=is_unfinished))
    return credited


def _is_shaping(samples: Sequence[Sample]) -> bool:
    """Whether the earlier ratings are an agent's small costs or zeros, and the last ones its results.

    Thumbs are as large on an early turn as on the last, and users leave some turns unrated.
    """
    early = [abs(_rating(sample) or 0) for sample in samples if sample.credit.ratings_left > 1]
    last = [abs(_rating(sample) or 0) for sample in samples if sample.credit.ratings_left == 1]
    if not early or not last or max(early) >= max(last) / 2:
        return False
    return max(early) > 0 or all(sample.credit.is_rated for sample in samples)


def _neutral(rewards: Sequence[float | None]) -> float:
    """What stands in for one that was not given. Where 0 is not the low end of a scale, it is 0."""
    given = [reward for reward in rewards if reward is not None]
    return fmean(given) if 0 <= min(given) < max(given) else 0.0


def _rating(sample: Sample) -> float | None:
    overall = _overall(sample)
    if sample.reward is None or overall is None:
        return sample.reward
    return sample.reward - overall if sample.credit.ratings_left else None


def _overall(sample: Sample) -> float | None:
    return sample.credit.episode_reward
