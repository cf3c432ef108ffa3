"""What goes into an update, and what comes out."""

from dataclasses import dataclass, field
from typing import Any

from liveloop_policies.weights import Tensors
from liveloop_proto.v1.record_pb2 import Record

PUBLISHED = "published"


@dataclass
class UpdateResult:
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

    def enter(self, update: UpdateResult) -> UpdateResult:
        update.outcome, update.fates = "rejected", [self.fate] * len(update.fates)
        update.report |= {"reason": str(self), "stop_reason": "rejected"}
        return update
