"""What an episode, or a request that names none, has come to."""

from bisect import insort
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from liveloop_core.config import GuardConfig, RewardsConfig
from liveloop_core.config.release import OWN_GUARDS
from liveloop_core.log.finality import Turn, final_at, is_graded
from liveloop_core.log.slots import SILENCE, Feedback, Slots, weighted_sum

REWARD = "reward"
FEEDBACK_RATE, ERRORS, LENGTH = OWN_GUARDS
MAX_STEPS = 4096  # of a control episode; later ones are not counted

Metrics = dict[str, float]


def guard_metric(name: str) -> str:
    """A guard may watch a reward that is named `reward`, which is not the weighted sum."""
    return name if name in OWN_GUARDS else f"rewards.{name}"


@dataclass(slots=True)
class MeasuredTurn(Turn):
    length: float  # a mean over its choices, as is the next
    errors: float

    @property
    def shown(self) -> list[Feedback]:
        """What the choices were told whose feedback counts."""
        if all(self.passed_over):
            return []
        return [told for told in self.slots.feedback if not told.discarded]


@dataclass(slots=True)
class Dialogue:
    """Inferences whose rewards are sent by id."""

    slots: Slots | None  # of their episode; None for a request that names none
    turns: list[MeasuredTurn] = field(default_factory=list)  # in order

    def add(self, turn: MeasuredTurn) -> None:
        insort(self.turns, turn, key=lambda each: each.order)

    def is_final(self, now_ms: int, config: RewardsConfig) -> bool:
        return now_ms >= final_at(self.turns, self.slots, config)

    def metrics(self, config: RewardsConfig, guards: Mapping[str, GuardConfig]) -> Metrics:
        found = {
            LENGTH: fmean(turn.length for turn in self.turns),
            ERRORS: fmean(turn.errors for turn in self.turns),
        }
        overall = self.slots.feedback[0] if self.slots else SILENCE
        if overall.discarded or not any(turn.shown for turn in self.turns):
            return found
        parts = [[overall], *(turn.shown for turn in self.turns)]
        if overall.is_judged:
            parts = [[told.without_guess() for told in part] for part in parts]
        found[FEEDBACK_RATE] = float(any(told.is_judged for part in parts for told in part))
        totals = {REWARD: (self._reward(parts, config), config.missing)}
        for name in guards.keys() - OWN_GUARDS:
            values = ([told.values[name] for told in part if name in told.values] for part in parts)
            totals[guard_metric(name)] = _sum_of_means(values), guards[name].missing
        for name, (total, missing) in totals.items():
            if total is not None:
                found[name] = total
            elif missing != "drop":
                found[name] = missing
        if not all(is_graded(told, config) for turn in self.turns for told in turn.shown):
            found.pop(REWARD, None)  # a grader that failed has not said "nothing"
        return found

    def _reward(self, parts: list[list[Feedback]], config: RewardsConfig) -> float | None:
        """Each turn's, as a mean over its choices, plus the episode's own."""
        silence = [] if config.missing == "drop" or len(self.turns) > 1 else [config.missing]

        def values(part: list[Feedback]) -> list[float]:
            heard = [weighted_sum(told.values, config) for told in part if told.values]
            if not heard:
                return []
            return heard + silence * (len(part) - len(heard))

        return _sum_of_means(map(values, parts))


@dataclass(slots=True)
class Run:
    """The steps of a control episode, each of which brings the reward for the one before."""

    total: float = 0.0
    end: int | None = None
    _seen: int = 0  # a bit for each step, so that a retry does not count twice
    _newest: tuple[int, float] = (-1, 0.0)  # a step, and the reward that it brought

    @property
    def has_ended(self) -> bool:
        return self.end is not None or self._seen.bit_count() >= MAX_STEPS

    def add(self, step: int, reward: float, ends: bool) -> None:
        bit = 1 << step % MAX_STEPS
        if not self._seen & bit and (self.end is None or step < self.end):
            self._seen |= bit
            self.total += reward
        elif step == self._newest[0] and self.end is None:
            # A caller that missed its deadline asks again, with what it has earned meanwhile too.
            self.total += reward - self._newest[1]
        else:
            return
        if step >= self._newest[0]:
            self._newest = step, reward
        if ends:
            self.end = step

    def metrics(self) -> Metrics:
        """One that was left before any action had its reward says nothing of them."""
        steps = self._seen.bit_count() - 1
        found = {LENGTH: float(steps), FEEDBACK_RATE: float(steps > 0)}
        return found | {REWARD: self.total} if steps else found


def _sum_of_means(parts: Iterable[list[float]]) -> float | None:
    means = [fmean(part) for part in parts if part]
    return sum(means) if means else None
