"""The books of the next message's judge and of the teacher, as the trainer enters and a status shows them."""

import json
from collections import Counter
from dataclasses import dataclass

from liveloop_core.graders.grades import Failure
from liveloop_core.graders.grading import Json, failure_report
from liveloop_core.graders.replies import Reading
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change

FAILURES = "failures"
MISSED = "missed"  # it was behind

SCORED = "scored"
CORRECTED = "corrected"
UNSUITED = "unsuited"


@dataclass(frozen=True)
class Tally:
    name: str
    outcomes: tuple[str, ...]

    @property
    def _failure_report(self) -> str:
        """Named as a grader's, and so erased with those."""
        return failure_report(f"@{self.name}")

    def enter(self, change: Change, keys: Keys, outcome: str | Failure) -> None:
        if isinstance(outcome, Failure):
            change.add("HSET", keys.reports, self._failure_report, json.dumps(outcome.reason))
            outcome = FAILURES
        change.add("HINCRBY", keys.counts, f"{self.name}:{outcome}", 1)

    def read(self, counts: Counter[str]) -> dict[str, int]:
        return {outcome: counts[f"{self.name}:{outcome}"] for outcome in self.outcomes}

    def last_failure(self, reports: Json) -> str | None:
        reason: str | None = reports.get(self._failure_report)
        return reason


READINGS = tuple(reading.value for reading in Reading)
REPLIES = Tally("replies", (*READINGS, FAILURES, MISSED))
TEACHER = Tally("teacher", (SCORED, CORRECTED, UNSUITED, FAILURES, MISSED))
TEACHER_LACKS = "teacher_lacks"  # a report


def enter_what_teacher_lacks(change: Change, keys: Keys, lacks: str | None) -> None:
    """Why its answers serve in place of its scores, if they do."""
    change.add("HSET", keys.reports, TEACHER_LACKS, json.dumps(lacks and Failure(lacks).reason))
