"""Judging a batch's rewards against those that the policy has had.

Advantages are standardised within a batch, which by itself cannot tell a wild reward from a rare large
one, or float residue from a reward that is really tiny. What has come before, and from how many people, can.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median_low

import numpy as np
import numpy.typing as npt

from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.feedback.influence import user_of
from liveloop_trainer.feedback.levels import SILENCE, THUMBS_FOR_EACH_OTHER, Levels

Floats = npt.NDArray[np.float64]
Rated = tuple[float, str]  # a reward, and a tag for who gave it

MAX_REWARDS = 1024
MAX_BATCHES = 32
_TAG_LENGTH = 4  # of a user's digest: enough to tell a few apart, and too little to name one
_RARE = 200  # what under one rater in so many reaches is not typical
_FENCE = 3  # times the typical distance from the centre
_STEP_FENCE = 1000  # a goal may well pay far more than the steps on the way
_BEYOND_FENCE = 0.01  # of the typical distance: enough to keep the order in a group that lies out there
_RESIDUE = 1e-6  # of the typical distance
_LARGEST_RESIDUE = 1e-3  # so that no run of wild rewards can make thumbs look like residue
_QUIET = 0.25  # of the usual deviation. One thumb down among 32 up has 0.35 of the most that thumbs can have


@dataclass(frozen=True)
class RewardScale:
    rewards: tuple[Rated, ...] = ()  # the latest, as they were sent; of a segment, its largest
    variances: tuple[float, ...] = ()  # within each of the latest batches, as judged
    batches: int = 0
    equal: int = 0  # how many of the latest rewards are all the same

    @cached_property
    def levels(self) -> Levels | None:
        if not self.rewards:
            return None
        centre = _centre(self.rewards)
        fence = _FENCE * _typical_distance(self.rewards, centre)
        # A wild reward is taken in to the fence, but thumbs are what they are.
        low = min(centre - fence, -1.0)
        high = max(centre + fence, 1.0)
        return Levels.of([(max(low, min(reward, high)), rater) for reward, rater in self.rewards])

    def judge(self, samples: Sequence[Sample]) -> tuple[list[Sample], "RewardScale"]:
        """The same samples in the same order, with the rewards to train on; and the scale after them."""
        # A pick is 1 or 0 whatever the policy's scale, of which it says nothing.
        positions = [at for at, own in enumerate(samples) if own.reward is not None and not own.is_pick]
        if not positions:
            return list(samples), self
        rewarded = [samples[at] for at in positions]
        sent = [np.array(sample.answer.output.rewards or [sample.reward], np.float64) for sample in rewarded]
        has_steps = any(sample.answer.output.rewards for sample in rewarded)
        rated = [
            (float(own[np.abs(own).argmax()]), self._rater(sample))
            for sample, own in zip(rewarded, sent, strict=True)
        ]

        known = [*self.rewards, *rated]
        centre = 0.0 if has_steps else _centre(known)
        typical = _typical_distance(known, centre)
        is_over_thumbs = not has_steps and typical > _FENCE and _are_thumbs(known)
        if is_over_thumbs:
            typical = 1.0
        residue = min(_RESIDUE * typical, _LARGEST_RESIDUE)
        fence = typical * (_STEP_FENCE if has_steps else _FENCE)
        tame = [own for own, _ in known if abs(own - centre) <= fence]
        if has_steps or is_over_thumbs:  # a goal, or what several have sent: it stays far from the others
            tame = [centre - fence, centre + fence]

        def as_judged(rewards: Floats) -> Floats:
            return _tamed(_without_residue(rewards, residue), centre, fence, tame, _BEYOND_FENCE * typical)

        judged = as_judged(np.concatenate(sent))
        is_flat = judged.min() == judged.max()
        variance = 0.0 if is_flat else float(judged.var())
        # Steps also teach by when their episodes end, which their variance does not show.
        weight = 1.0 if has_steps or is_flat else _strength(variance, self.variances)
        result = list(samples)
        parts = np.split(judged, np.cumsum([len(own) for own in sent[:-1]]))
        for at, before, after in zip(positions, sent, parts, strict=True):
            sample = samples[at] if np.array_equal(before, after) else _with_rewards(samples[at], after)
            if sample.revised:  # a wild first word was tamed too, so that is all there is to undo
                first, last = as_judged(np.array([sample.revised.first, sample.revised.last])).tolist()
                sample = replace(sample, revised=replace(sample.revised, first=first, last=last))
            result[at] = replace(sample, reward_weight=sample.reward_weight * weight)

        # A long run of equal rewards must not push out all that shows the scale.
        remembered = [*self.rewards, *(rated[:1] if is_flat else rated)][-MAX_REWARDS:]
        goes_on = self.rewards and self.rewards[-1][0] == rated[0][0]
        equal = len(rated) + self.equal * bool(goes_on) if is_flat else 0
        return result, RewardScale(
            tuple(remembered), (*self.variances, variance)[-MAX_BATCHES:], self.batches + 1, equal
        )

    def _rater(self, sample: Sample) -> str:
        if sample.is_silent:
            return SILENCE
        return user_of(sample)[:_TAG_LENGTH] or f"{self.batches}.{sample.group}"


def _centre(rewards: Sequence[Rated]) -> float:
    """A median in which each rater counts once. Of two in the middle, it is the nearer to 0."""
    by_rater = defaultdict[str, list[float]](list)
    for reward, rater in rewards:
        by_rater[rater].append(reward)
    medians = sorted(map(median_low, by_rater.values()))
    return min(medians[(len(medians) - 1) // 2], medians[len(medians) // 2], key=abs)


def _typical_distance(rewards: Sequence[Rated], centre: float) -> float:
    """How far from the centre two raters have gone, or one in `_RARE` of those who left it at all."""
    away = [(abs(reward - centre), rater) for reward, rater in rewards if reward != centre]
    furthest = defaultdict[str, float](float)
    for distance, rater in away:
        furthest[rater] = max(furthest[rater], distance)
    # Where one rater has given them all, they can only be compared with each other.
    distances = sorted(furthest.values() if len(furthest) > 1 else (own for own, _ in away), reverse=True)
    return distances[min(1 + len(distances) // _RARE, len(distances) - 1)] if distances else 0.0


def _are_thumbs(rewards: Sequence[Rated]) -> bool:
    """Whether the few others are strangers among them, and not the sales among a shop's many zeros."""
    thumbs = sum(abs(reward) == 1 for reward, _ in rewards)
    others = sum(reward not in (-1, 0, 1) for reward, _ in rewards)
    return thumbs > THUMBS_FOR_EACH_OTHER * others


def _without_residue(rewards: Floats, residue: float) -> Floats:
    """Those that lie within `residue` of the next lower one take its value."""
    levels, places = np.unique(rewards, return_inverse=True)
    starts_run = np.diff(levels, prepend=-np.inf) > residue
    merged: Floats = levels[starts_run][starts_run.cumsum() - 1][places]
    return merged


def _tamed(rewards: Floats, centre: float, fence: float, tame: Sequence[float], step: float) -> Floats:
    """One beyond the fence counts as the most extreme tame one, and a step more for each factor of e."""
    if not fence:
        return rewards
    beyond = np.maximum(np.abs(rewards - centre) / fence, 1)
    tamed = rewards.clip(min(tame), max(tame)) + np.sign(rewards - centre) * step * np.log(beyond)
    return np.where(beyond > 1, tamed, rewards)


def _strength(variance: float, earlier: Sequence[float]) -> float:
    """The part of a full step that a batch has earned.

    Standardising makes a batch of small differences as loud as one that holds a large sale. Then what pays a
    little every time would beat what pays far more on average. One loud batch alone may have been a fault.
    """
    usual = fmean([variance, *sorted(earlier)[:-1]])
    ratio = math.sqrt(variance / usual) if usual else 1.0
    return min(1.0, max(ratio, (ratio / _QUIET) ** 2))


def _with_rewards(sample: Sample, rewards: Floats) -> Sample:
    if not sample.answer.output.rewards:
        return replace(sample, reward=float(rewards[0]))
    record = Record()
    record.CopyFrom(sample.answer.record)
    record.outputs[sample.answer.index].rewards[:] = rewards.tolist()
    return replace(sample, answer=replace(sample.answer, record=record), reward=float(rewards.mean()))
