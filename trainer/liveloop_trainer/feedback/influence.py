"""How much say a user has across batches, and a request in one.

A limit within a batch does nothing against someone who fills batches alone. So each user's feedback is
counted over time, and may not pass a burst plus twice what the other users have given on average. Rewards,
corrections and written feedback are counted apart: a correction can plant any text, and only other
corrections pull as hard.

A user's prompts decide what a teacher's lessons are about, so those are limited too. They have books of their
own: everyone gets them, and a crowd that never rates would take their say from those who do.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from liveloop_core.config import UpdateConfig
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_policies.training.samples import Sample

MAX_USERS = 2048  # the last that were heard from
ANONYMOUS = ""  # all requests that name no user
# The same for steps of episodes. They come by the million from a few machines, so they count as one person's.
_UNNAMED_FLEET = "-"
_UNNAMED = (ANONYMOUS, _UNNAMED_FLEET)
_TIMES_THE_MEAN = 2
_LARGEST_CROWD = 100  # so on a large site anyone may give 2% of the feedback
_LEAST_BURST = 8
_FEW_OTHERS = 4.5  # people; with no more, a user may be what the site is there for
_MAIN_USER_TIMES = 10  # all the others' feedback
_HALF_LIFE_MS = 7 * 86_400_000
# A site that begins to name its only user must not find them held back by their own earlier requests.
_ANONYMOUS_HALF_LIFE_MS = 3_600_000
_FORGOTTEN_BELOW = 0.01


class Amount(NamedTuple):
    """Of feedback, in answers or steps."""

    rewards: float = 0.0
    corrections: float = 0.0
    texts: float = 0.0

    def plus(self, other: "Amount") -> "Amount":
        return Amount(*(own + added for own, added in zip(self, other, strict=True)))

    def times(self, factor: float) -> "Amount":
        return Amount(*(own * factor for own in self))


@dataclass(frozen=True)
class Influence:
    """The feedback that has been let through lately."""

    given: dict[str, Amount] = field(default_factory=dict)  # by user's digest, the last heard from last
    time_ms: int = 0  # of the newest request; the records' own clock, so that an update repeats exactly
    taught: dict[str, Amount] = field(default_factory=dict)  # the same two, for a teacher's lessons
    taught_ms: int = 0

    def limit(
        self, samples: Sequence[Sample], config: UpdateConfig
    ) -> tuple[list[Sample | None], "Influence"]:
        """Each sample with its weights, or None if it has no say left; and the influence after them."""
        if config.max_user_share == 1:
            return list(samples), self
        limited, after = self._limit(list(map(_without_lesson, samples)), config)
        places = [at for at, sample in enumerate(samples) if _has_lesson(sample)]
        as_rewards = [Sample(samples[at].answer, 1.0, samples[at].group) for at in places]
        lessons, books = Influence(self.taught, self.taught_ms)._limit(as_rewards, config)
        for at, lesson in zip(places, lessons, strict=True):
            limited[at] = _with_lesson(samples[at], limited[at], lesson.reward_weight if lesson else 0.0)
        return limited, replace(after, taught=books.given, taught_ms=books.time_ms)

    def _limit(
        self, samples: Sequence[Sample], config: UpdateConfig
    ) -> tuple[list[Sample | None], "Influence"]:
        if not any(map(_has_say, samples)):
            return list(samples), self
        now_ms = max(self.time_ms, *(sample.answer.record.created_ms for sample in samples))
        given = self._faded(now_ms)

        # A group is let through whole or not at all, so that what is left of it can still be compared.
        units: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for position, sample in enumerate(samples):
            if _has_say(sample):
                units[_account_of(sample)][sample.group].append(position)
        burst = _burst(samples, config)

        # This batch's users are a crowd to each other already.
        heard = dict(given)
        for user, groups in units.items():
            offered = _amount([samples[at] for positions in groups.values() for at in positions])
            heard[user] = given.get(user, Amount()).plus(Amount(*(min(part, burst) for part in offered)))
        crowd = _Crowd(heard, burst)

        limited: list[Sample | None] = list(samples)
        for user, groups in units.items():
            allowance = None if user in _UNNAMED else crowd.allowance(user)
            is_trusted = user not in _UNNAMED and allowance is None
            used = given.pop(user, Amount())
            for positions in groups.values():
                unit = _with_requests_limited(
                    [samples[at] for at in positions], None if is_trusted else burst
                )
                cost = _amount(unit)
                shares = _shares_left(allowance, used, cost) if allowance else Amount(1, 1, 1)
                # Nobody edits so many choices by hand, and even a sliver of a step can tip a close call.
                if allowance and max(_corrections_by_request(unit).values(), default=0) > burst:
                    shares = shares._replace(corrections=0.0)
                for at, sample in zip(positions, unit, strict=True):
                    limited[at] = _weighed(sample, shares)
                used = used.plus(
                    Amount(*(own * bool(share) for own, share in zip(cost, shares, strict=True)))
                )
            given[user] = used
        kept = {user: crowd.forgiven(user, given[user]) for user in list(given)[-MAX_USERS:]}
        return limited, Influence(kept, now_ms)

    def _faded(self, now_ms: int) -> dict[str, Amount]:
        faded = {}
        for user, amount in self.given.items():
            half_life = _ANONYMOUS_HALF_LIFE_MS if user in _UNNAMED else _HALF_LIFE_MS
            left = amount.times(0.5 ** ((now_ms - self.time_ms) / half_life))
            if sum(left) >= _FORGOTTEN_BELOW:
                faded[user] = left
        return faded


def user_of(sample: Sample) -> str:
    name = sample.answer.record.context.user
    return Subject(USER, name).digest if name else ANONYMOUS


def _account_of(sample: Sample) -> str:
    return user_of(sample) or (_UNNAMED_FLEET if sample.answer.output.rewards else ANONYMOUS)


def _burst(samples: Sequence[Sample], config: UpdateConfig) -> float:
    """A user's share of a batch.

    Lone steps seldom fill one: a few dozen clicks make an update where `batch_size` is thousands, so that a
    share of that would be many whole updates. Their batch is what all but its busiest user have put in it.
    """
    size = config.batch_size
    said = list(filter(_has_say, samples))
    if config.counts_steps and not any(sample.answer.output.rewards for sample in said):
        named = Counter(filter(None, map(user_of, said)))
        size = min(size, len(said) - max(named.values(), default=0))
    return max(_LEAST_BURST, config.max_user_share * size)


def _has_say(sample: Sample) -> bool:
    if sample.is_pick:  # it is an operator's word, even on a user's prompt
        return False
    return not sample.is_silent and (sample.reward is not None or bool(sample.correction or sample.feedback))


def _has_lesson(sample: Sample) -> bool:
    return bool(sample.teacher) or sample.corrected_by_teacher


def _without_lesson(sample: Sample) -> Sample:
    if not _has_lesson(sample):
        return sample
    return replace(
        sample, teacher=None, correction=None if sample.corrected_by_teacher else sample.correction
    )


def _with_lesson(sample: Sample, rest: Sample | None, weight: float) -> Sample | None:
    """`rest` is what the limit has left of its other feedback."""
    if not weight and not (rest and (rest.is_silent or _has_say(rest))):
        return None
    own = rest or _scaled(sample, Amount())
    if sample.corrected_by_teacher:
        own = replace(own, correction=sample.correction if weight else None, correction_weight=weight)
    return replace(own, teacher=sample.teacher if weight else None, teacher_weight=weight)


class _Crowd:
    def __init__(self, heard: dict[str, Amount], burst: float) -> None:
        self._heard = heard
        self._burst = burst
        self._total = Amount(*map(sum, zip(*heard.values(), strict=True)))
        self._size = sum(_people(user, amount) for user, amount in heard.items())

    def allowance(self, user: str) -> Amount | None:
        """None where there is no crowd to protect: under two others, or hardly a word from them."""
        own = self._heard[user]
        others = self._total.plus(own.times(-1))
        people = self._size - _people(user, own)
        # Only someone who had the site to themselves can have got so far ahead.
        is_main_user = people < _FEW_OTHERS and sum(own) > _MAIN_USER_TIMES * sum(others)
        if people < 1.5 or sum(others) < self._burst or is_main_user:
            return None
        return others.times(_TIMES_THE_MEAN / min(people, _LARGEST_CROWD)).plus(
            Amount(self._burst, self._burst, self._burst)
        )

    def forgiven(self, user: str, used: Amount) -> Amount:
        """Nobody is more than a burst over their allowance, so their say returns as others have theirs."""
        allowance = None if user in _UNNAMED or max(used) <= self._burst else self.allowance(user)
        if allowance is None:
            return used
        return Amount(*(min(own, most + self._burst) for own, most in zip(used, allowance, strict=True)))


def _people(user: str, amount: Amount) -> float:
    """Someone who has long been silent counts as part of one. Each unnamed answer may be another person's."""
    return sum(amount) if user == ANONYMOUS else min(1.0, sum(amount))


def _with_requests_limited(unit: Sequence[Sample], most_choices: float | None) -> list[Sample]:
    """A request's corrections count as one, as do its texts, and its rewards as `most_choices` at most."""
    rewarded = Counter(sample.answer.record.id for sample in unit if sample.reward is not None)
    corrected = _corrections_by_request(unit)
    written = Counter(sample.answer.record.id for sample in unit if sample.feedback)
    limited = []
    for sample in unit:
        request = sample.answer.record.id
        reward_weight = min(1.0, most_choices / max(1, rewarded[request])) if most_choices else 1.0
        limited.append(
            replace(
                sample,
                reward_weight=reward_weight,
                correction_weight=1 / max(1, corrected[request]),
                feedback_weight=1 / max(1, written[request]),
            )
        )
    return limited


def _corrections_by_request(unit: Sequence[Sample]) -> Counter[str]:
    return Counter(sample.answer.record.id for sample in unit if sample.correction)


def _amount(samples: Sequence[Sample]) -> Amount:
    rewarded = [sample for sample in samples if sample.reward is not None]
    return Amount(
        sum(sample.reward_weight * _rewards_in(sample) for sample in rewarded),
        sum(bool(sample.correction) for sample in samples),  # each, though a request's weigh as one
        sum(bool(sample.feedback) for sample in samples),
    )


def _rewards_in(sample: Sample) -> float:
    """A segment of an episode has one for each step. A changed reward both undoes and teaches."""
    return max(1, len(sample.answer.output.rewards), abs(sample.revised.advantage) if sample.revised else 0)


def _shares_left(allowance: Amount, used: Amount, cost: Amount) -> Amount:
    """The part of each cost that fits. Room for less than half an answer is none."""
    rooms = allowance.plus(used.times(-1))
    return Amount(
        *(min(1.0, room / own) if own and room >= 0.5 else 0.0 for room, own in zip(rooms, cost, strict=True))
    )


def _weighed(sample: Sample, shares: Amount) -> Sample | None:
    scaled = _scaled(sample, shares)
    return scaled if _has_say(scaled) else None


def _scaled(sample: Sample, shares: Amount) -> Sample:
    return replace(
        sample,
        reward=sample.reward if shares.rewards else None,
        correction=sample.correction if shares.corrections else None,
        feedback=sample.feedback if shares.texts else None,
        revised=sample.revised if shares.rewards else None,
        reward_weight=sample.reward_weight * shares.rewards,
        correction_weight=sample.correction_weight * shares.corrections,
        feedback_weight=sample.feedback_weight * shares.texts,
    )
