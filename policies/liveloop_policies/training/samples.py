"""A closed example: an answer whose feedback is final."""

from dataclasses import dataclass

from liveloop_policies.interfaces import Answer


@dataclass(frozen=True)
class Sample:
    answer: Answer
    reward: float | None  # its own and all that followed in its episode; None: it was only corrected
    group: int = 0
    episode: int = 0  # within the group
    turn: int = 0  # within the episode
    unfinished: bool = False  # its episode was cut short, so more reward would have followed
    correction: tuple[Answer, Answer] | None = None  # as `Scorer.corrected` gives it
