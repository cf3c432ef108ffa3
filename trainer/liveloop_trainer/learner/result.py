"""What comes out of an update."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.record_pb2 import Record

PUBLISHED = "published"
NON_FINITE = "it met non-finite numbers"


class Refusal(Exception):
    """A guard has tripped. The message says which, and the batch gets this fate."""

    def __init__(self, reason: str, fate: str = "rejected") -> None:
        super().__init__(reason)
        self.fate = fate


@dataclass
class UpdateResult:
    """What became of a batch. Only with the outcome `published` have the weights moved."""

    outcome: str
    fates: list[str]  # per sample: "trained", or the reason for dropping it
    report: dict[str, Any] = field(default_factory=dict)
    probes: list[Record] = field(default_factory=list)
    details: Tensors = field(default_factory=dict)  # for inspection

    @classmethod
    def untrained(cls, batch: TrainBatch, samples: int) -> Self:
        """What holds unless the update gets further."""
        fates = [batch.dropped.get(position, "no_signal") for position in range(samples)]
        return cls(batch.empty_outcome, fates, dict(batch.report))

    def mark(self, fate: str, positions: Sequence[int]) -> None:
        """Give these samples a fate. It is the outcome too, unless the update gets further."""
        for position in positions:
            self.fates[position] = fate
            self.outcome = fate

    def refuse(self, refusal: Refusal, spared: Container[int] = ()) -> None:
        """`spared` are the positions of samples that had no part in the update, and keep their fates."""
        self.outcome = "rejected"
        self.fates = [fate if at in spared else refusal.fate for at, fate in enumerate(self.fates)]
        self.report |= {"reason": str(refusal), "stop_reason": "rejected"}
