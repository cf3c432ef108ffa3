"""Which reward each turn of an episode answers for.

A rating closes a *stretch*: its own turn, and the unrated ones since the rating before. The join has given
each turn the rating of its stretch, plus the episode's reward. Adding up later ratings too would praise a
turn that was thumbed down for the thumbs up that followed it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from liveloop_policies.training.samples import Sample

# Under 1, so that thumbs which pass for shaping (down, down, up) still rank each down below the up.
_LATER_SHARE = 0.5


def credit_turns(samples: Sequence[Sample], earlier_praise: float) -> list[Sample]:
    """The same samples in the same order. Each stretch is an episode to the estimators.

    `earlier_praise` is the `early_praise` of recent batches.
    """
    rewarded = [sample for sample in samples if sample.reward is not None]
    if not any(sample.credit.ratings_left for sample in rewarded):
        return list(samples)

    # Beside turns that have both a rating and an episode's reward, one that lacks either is not the worse.
    both = [sample for sample in rewarded if sample.credit.ratings_left and _overall(sample) is not None]
    usual_rating = _neutral(rewarded, _rating) if both else 0.0
    usual_overall = _neutral(rewarded, _overall) if both else 0.0
    shaped = _shaped_groups(rewarded, earlier_praise)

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
        if sample.group in shaped:
            credited.append(replace(sample, reward=reward + _LATER_SHARE * sample.credit.later_ratings))
            continue
        stretch = stretches.setdefault(
            (sample.group, sample.episode, sample.credit.ratings_left), len(stretches)
        )
        # A rating is the whole of what its turn earns, even if the episode was then cut short.
        is_unfinished = sample.unfinished and not sample.credit.ratings_left
        credited.append(replace(sample, reward=reward, episode=stretch, unfinished=is_unfinished))
    return credited


def fade_revisions(samples: Sequence[Sample], discount: float) -> list[Sample]:
    """After `credit_turns`. A changed reward reaches an earlier turn no more than the first one did."""
    turns = defaultdict[tuple[int, int], set[int]](set)
    for sample in samples:
        if sample.reward is not None:
            turns[sample.group, sample.episode].add(sample.turn)
    faded = []
    for sample in samples:
        revised = sample.revised
        if revised:
            later = sum(turn > sample.turn for turn in turns[sample.group, sample.episode])
            revised = replace(revised, fade=discount**later)
        faded.append(replace(sample, revised=revised))
    return faded


def early_praise(samples: Sequence[Sample]) -> float | None:
    """The highest rating that another has followed, and at least 0. None if there is no such rating."""
    early = _early_ratings(samples)
    return max(0.0, *early) if early else None


def _shaped_groups(samples: Sequence[Sample], earlier_praise: float) -> set[int]:
    """Those whose earlier ratings are an agent's small costs or zeros, and the last ones its results.

    Thumbs are as large on an early turn as on the last, and users leave some turns unrated.
    """
    early = _early_ratings(samples)
    if not early or not (any(early) or all(sample.credit.is_rated for sample in samples)):
        return set()
    largest_early = max(map(abs, early))
    if min(early) >= 0:  # a batch of a few chats may well have no early thumb up
        largest_early = max(largest_early, earlier_praise)
    with_results = {
        sample.group
        for sample in samples
        if sample.credit.ratings_left == 1 and abs(_rating(sample) or 0) > 2 * largest_early
    }
    # One alone may be a wild reward, which must not change what the others' thumbs mean.
    return {sample.group for sample in samples} if len(with_results) > 1 else with_results


def _early_ratings(samples: Sequence[Sample]) -> list[float]:
    return [_rating(sample) or 0.0 for sample in samples if sample.credit.ratings_left > 1]


def _neutral(samples: Sequence[Sample], reward_of: Callable[[Sample], float | None]) -> float:
    """What stands in for one that was not given. Where 0 is not the low end of a scale, it is 0."""
    by_group = defaultdict[int, list[float]](list)
    for sample in samples:
        reward = reward_of(sample)
        if reward is not None:
            by_group[sample.group].append(reward)
    # Each counts up to what a second group has reached, or a wild one would pass to all that lack one.
    ceiling = min(sorted(filter(None, map(max, by_group.values())))[-2:], default=0.0)
    given = [min(reward, ceiling) for own in by_group.values() for reward in own]
    return fmean(given) if 0 <= min(given) < max(given) else 0.0


def _rating(sample: Sample) -> float | None:
    overall = _overall(sample)
    if sample.reward is None or overall is None:
        return sample.reward
    return sample.reward - overall if sample.credit.ratings_left else None


def _overall(sample: Sample) -> float | None:
    return sample.credit.episode_reward
