"""What an episode, or a request that names none, has come to, and when that is final."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from liveloop_core.config import GuardConfig, RewardsConfig
from liveloop_core.config.release import OWN_GUARDS
from liveloop_core.log.slots import Feedback, weighted_sum
from liveloop_core.redis.connection import entry_time_ms

REWARD = "reward"
FEEDBACK_RATE, ERRORS, LENGTH = OWN_GUARDS
MAX_STEPS = 4096  # of a control episode; later ones are not counted

Metrics = dict[str, float]

_SILENCE = Feedback({}, discarded=False)


def guard_metric(name: str) -> str:
    """A guard may watch a reward that is named `reward`, which is not the weighted sum."""
    return name if name in OWN_GUARDS else f"rewards.{name}"


@dataclass(slots=True)
class Slots:
    """What each choice of an inference has been told; or an episode, which has one."""

    told: list[Feedback] = field(default_factory=lambda: [_SILENCE])
    rewarded_ms: int = 0

    def read(self, fields: Mapping[bytes, bytes], config: RewardsConfig) -> None:
        self.told = [Feedback.read(fields, index, config) for index in range(len(self.told))]
        self.rewarded_ms = entry_time_ms(fields.get(b"rewarded", b"0").decode())


@dataclass(slots=True)
class Turn:
    logged_ms: int
    length: float  # in actions, and a mean over its choices, as is the next
    errors: float
    slots: Slots

    @classmethod
    def unrewarded(cls, logged_ms: int, length: float, errors: float, choices: int) -> "Turn":
        return cls(logged_ms, length, errors, Slots([_SILENCE] * choices))

    @property
    def shown(self) -> list[Feedback]:
        return [told for told in self.slots.told if not told.discarded]


@dataclass(slots=True)
class Dialogue:
    """Inferences whose rewards are sent by id."""

    turns: list[Turn] = field(default_factory=list)
    slots: Slots = field(default_factory=Slots)
    has_last_turn: bool = False

    @property
    def has_ended(self) -> bool:
        return self.has_last_turn or bool(self.slots.told[0].values) or self.slots.told[0].discarded

    def is_final(self, now_ms: int, config: RewardsConfig) -> bool:
        if now_ms >= self.turns[-1].logged_ms + config.window * 1000:
            return True
        rewarded_ms = max(self.slots.rewarded_ms, *(turn.slots.rewarded_ms for turn in self.turns))
        is_settled = config.missing == "drop" and now_ms >= rewarded_ms + config.settle * 1000
        return is_settled and self.has_ended and self._is_complete(config)

    def metrics(self, config: RewardsConfig, guards: Mapping[str, GuardConfig]) -> Metrics:
        found = {
            LENGTH: fmean(turn.length for turn in self.turns),
            ERRORS: fmean(turn.errors for turn in self.turns),
        }
        if self.slots.told[0].discarded or not any(turn.shown for turn in self.turns):
            return found
        parts = [self.slots.told, *(turn.shown for turn in self.turns)]
        found[FEEDBACK_RATE] = float(any(told.values or told.correction for part in parts for told in part))
        totals = {REWARD: (self._reward(parts, config), config.missing)}
        for name in guards.keys() - OWN_GUARDS:
            total = _sum_of_means(
                [told.values[name] for told in part if name in told.values] for part in parts
            )
            totals[guard_metric(name)] = total, guards[name].missing
        for name, (total, missing) in totals.items():
            if total is not None:
                found[name] = total
            elif missing != "drop":
                found[name] = missing
        if not self._is_graded(config):  # a grader that failed has not said "nothing"
            found.pop(REWARD, None)
        return found

    def _reward(self, parts: list[list[Feedback]], config: RewardsConfig) -> float | None:
        """Each turn's, as a mean over its choices, plus the episode's own."""
        silence = [] if config.missing == "drop" or len(self.turns) > 1 else [config.missing]

        def values(part: list[Feedback]) -> list[float]:
            heard = [weighted_sum(told.values, config) for told in part if told.values]
            return heard and heard + silence * (len(part) - len(heard))

        return _sum_of_means(map(values, parts))

    def _is_graded(self, config: RewardsConfig) -> bool:
        return all(told.heard.issuperset(config.graders) for turn in self.turns for told in turn.shown)

    def _is_complete(self, config: RewardsConfig) -> bool:
        overall = self.slots.told[0]
        spoken = (told.heard | told.failed for turn in self.turns for told in turn.shown)
        awaited = [told.heard | told.failed | overall.heard for told in self.turns[-1].shown]
        return overall.discarded or (
            all(names.issuperset(config.graders) for names in spoken)
            and all(names and names.issuperset(config.weights) for names in awaited)
        )


@dataclass(slots=True)
class Run:
    """The steps of a control episode, each of which brings the reward for the one before."""

    total: float = 0.0
    end: int | None = None
    _seen: int = 0  # a bit for each step, so that a retry does not count twice

    @property
    def has_ended(self) -> bool:
        return self.end is not None or self._seen.bit_count() >= MAX_STEPS

    def add(self, step: int, reward: float, ends: bool) -> None:
        bit = 1 << step % MAX_STEPS
        if not self._seen & bit and (self.end is None or step < self.end):
            self._seen |= bit
            self.total += reward
            self.end = step if ends else self.end

    def metrics(self) -> Metrics:
        """One that was left before any action had its reward says nothing of them."""
        steps = self._seen.bit_count() - 1
        found = {LENGTH: float(steps), FEEDBACK_RATE: float(steps > 0)}
        return found | {REWARD: self.total} if steps else found


def _sum_of_means(parts: Iterable[list[float]]) -> float | None:
    means = [fmean(part) for part in parts if part]
    return sum(means) if means else None
