"""A closed example: an answer whose feedback is final."""

from collections.abc import Iterable
from dataclasses import dataclass

from liveloop_policies.interfaces import Answer


@dataclass(frozen=True)
class Revised:
    """Of an answer that was trained on before its reward changed."""

    advantage: float  # what its last word would have had, less what it was trained with
    peers: int  # the rewarded answers in the batch that it was first trained in


@dataclass(frozen=True)
class Sample:
    answer: Answer
    reward: float | None  # its own and all that followed in its episode; None: it was only corrected
    group: int = 0
    episode: int = 0  # within the group
    turn: int = 0  # within the episode
    unfinished: bool = False  # its episode was cut short, so more reward would have followed
    correction: tuple[Answer, Answer] | None = None  # as `Scorer.corrected` gives it
    revised: Revised | None = None  # then it needs no others to be compared with


def any_revised(samples: Iterable[Sample]) -> bool:
    """Then they teach something even if their rewards are all equal."""
    return any(sample.revised for sample in samples)
