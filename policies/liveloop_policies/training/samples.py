"""A closed example: an answer whose feedback is final."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from liveloop_core.log.comparisons import is_comparison
from liveloop_policies.interfaces import Answer
from liveloop_proto.v1.ledger_pb2 import TeacherScores

MAX_ADVANTAGE = 5.0


@dataclass(frozen=True)
class Revised:
    """Of an answer that was trained on before its reward changed."""

    first: float  # the reward that the weights hold
    last: float
    peers: int  # the rewarded answers in the batch that it was first trained in
    deviation: float  # of their rewards
    fade: float = 1.0  # by the discount, where the reward was for a later turn
    is_withdrawn: bool = False  # then `last` was never sent, and only stands for no word

    @property
    def advantage(self) -> float:
        """What its last word would have had, less what it was trained with."""
        change = (self.last - self.first) / self.deviation
        return self.fade * max(-MAX_ADVANTAGE, min(change, MAX_ADVANTAGE))


@dataclass(frozen=True)
class Credit:
    """What the reward of a turn of an episode is made of. A rating is a reward that was sent for one turn."""

    is_rated: bool = False  # else it answers for the next rating, if there is one
    ratings_left: int = 0  # in its episode, from the one that it answers for on
    later_ratings: float = 0.0  # the sum of those after that one
    episode_reward: float | None = None


@dataclass(frozen=True)
class Sample:
    answer: Answer
    reward: float | None  # its rating or the next one, plus its episode's; None: it has other feedback
    group: int = 0
    episode: int = 0  # within the group
    turn: int = 0  # within the episode
    unfinished: bool = False  # its episode was cut short, so more reward would have followed
    correction: tuple[Answer, Answer] | None = None  # as `Scorer.corrected` gives it
    revised: Revised | None = None  # then it needs no others to be compared with
    corrected_by_teacher: bool = field(default=False, kw_only=True)  # `correction` is no user's text
    feedback: str | None = field(default=None, kw_only=True)  # written, and never empty
    teacher: TeacherScores | None = field(default=None, kw_only=True)  # of its leading tokens
    reviewed: frozenset[str] = field(default=frozenset(), kw_only=True)  # the kinds that an operator gave
    credit: Credit = field(default=Credit(), kw_only=True)
    is_silent: bool = field(default=False, kw_only=True)  # unrated: the other side of one-sided feedback
    # Of a ranked list: the reward of each leading position, and NaN for one that was not shown.
    position_rewards: tuple[float, ...] = field(default=(), kw_only=True)
    # Of a fresh lone step, for a click model: how long its feedback took, or its silence has lasted.
    waited_ms: int | None = field(default=None, kw_only=True)
    age: int = field(default=0, kw_only=True)  # of a kept one: the examples that have come since
    # What each counts for in the loss and in the length of the step, where a whole answer has 1.
    reward_weight: float = field(default=1.0, kw_only=True)
    correction_weight: float = field(default=1.0, kw_only=True)
    feedback_weight: float = field(default=1.0, kw_only=True)
    teacher_weight: float = field(default=1.0, kw_only=True)

    @property
    def is_pick(self) -> bool:
        """Its reward is then from 0 to 1, and not on the scale of the others."""
        return is_comparison(self.answer.record)

    @property
    def is_rated_by_operator(self) -> bool:
        return self.is_pick or "reward" in self.reviewed


def any_revised(samples: Iterable[Sample]) -> bool:
    """Then they teach something even if their rewards are all equal."""
    return any(sample.revised for sample in samples)


def delivered_length(answer: Answer) -> int:
    """In tokens, and 0 unless it is text. An option is delivered whole, as one action."""
    output = answer.output
    tokens = len(output.language.token_ids)
    return tokens if output.delivered >= len(output.logprobs) else min(tokens, output.delivered)
