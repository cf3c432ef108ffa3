"""What goes into an update, and what comes out."""

from dataclasses import dataclass, field
from typing import Any

from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.record_pb2 import Record

PUBLISHED = "published"


@dataclass(frozen=True)
class Sample:
    answer: Answer
    reward: float | None  # its own and all that followed in its episode; None: it was only corrected
    group: int = 0
    episode: int = 0  # within the group
    turn: int = 0  # within the episode
    unfinished: bool = False  # its episode was cut short, so more reward would have followed
    correction: tuple[Answer, Answer] | None = None  # as `Scorer.corrected` gives it


@dataclass
class Update:
    """What became of a batch. Only with the outcome `published` have the weights moved."""

    outcome: str
    fates: list[str]  # per sample: "trained", or the reason for dropping it
    report: dict[str, Any] = field(default_factory=dict)
    probes: list[Record] = field(default_factory=list)
    details: Tensors = field(default_factory=dict)  # for inspection


class Refusal(Exception):
    """A guard has tripped. The message says which, and the batch gets this fate."""

    def __init__(self, reason: str, fate: str = "rejected") -> None:
        super().__init__(reason)
        self.fate = fate

    def enter(self, update: Update) -> Update:
        update.outcome, update.fates = "rejected", [self.fate] * len(update.fates)
        update.report |= {"reason": str(self), "stop_reason": "rejected"}
        return update
