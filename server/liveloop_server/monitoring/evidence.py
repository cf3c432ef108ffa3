"""What a diagnosis goes by."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from liveloop_core.config import ControlConfig, DiffusionConfig, PolicyConfig
from liveloop_core.log.fates import OUTRUN, TRAINED
from liveloop_core.log.ledger import Books, fate_count
from liveloop_core.monitoring.trail import BATCHED, QUEUED, REQUESTS, Trail
from liveloop_core.versions.replicas import Replica
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.monitoring.launch import Launch
from liveloop_server.monitoring.shifts import LEAST_UNITS, last_shift

MOST = 0.5
MANY = 0.1
_LONG_QUEUE = 4  # batches


@dataclass(frozen=True)
class Evidence:
    config: PolicyConfig
    books: Books
    recent: Books  # the last 500 to 1,000 inferences
    release: Release
    replicas: list[Replica]
    trainer_is_running: bool
    last_update: dict[str, Any] | None
    audit: dict[str, Any] | None
    log_trouble: str | None = None
    grader_failures: dict[str, str] = field(default_factory=dict)  # the last one's reason, by reward name
    episodes: dict[str, float | None] | None = None
    stages: dict[str, "Evidence"] = field(default_factory=dict)  # of a workflow
    trial: dict[str, Any] | None = None  # as the status shows it
    watch: dict[str, Any] | None = None  # likewise
    reports: dict[str, Any] = field(default_factory=dict)
    cannot_learn: str | None = None  # why its pipeline is only served
    policy: str = "POLICY"
    launch: Launch = field(default_factory=Launch)
    trail: Trail = field(default_factory=Trail)
    now_ms: int = 0  # by the trail's clock
    longest_delay_ms: Callable[[], int | None] = lambda: None  # of rewards. It reads the log, so ask late

    @property
    def is_control(self) -> bool:
        return isinstance(self.config, ControlConfig)

    @property
    def kind(self) -> str:
        return "steps" if self.is_control else "answers"

    @property
    def learns_from_finished(self) -> bool:
        """Whether its pictures or videos are the stock pipelines', and so have no log-probabilities."""
        if self.stages:
            return all(self.stages[name].learns_from_finished for name in self.config.trained_stages)
        return isinstance(self.config, DiffusionConfig) and self.config.train.learns_from_finished

    @property
    def learns_from_silence(self) -> bool:
        """Whether the last batch took unrated answers as the other side of one-sided feedback."""
        return bool((self.last_update or {}).get("silent"))

    @cached_property
    def outrun_share(self) -> float:
        return share_of(OUTRUN, self.since_shift_in(OUTRUN))

    @property
    def is_behind(self) -> bool:
        """Whether feedback comes faster than a running trainer takes it."""
        has_long_queue = self.books.counts["ready"] >= _LONG_QUEUE * self.config.train.batch_size
        is_working = self.trainer_is_running and not self.release.paused
        return is_working and (has_long_queue or self.outrun_share > MANY)

    @cached_property
    def request_size(self) -> float:
        """The answers or steps of one request tend to share their fate, and so are one observation."""
        marks = [counts for counts in self._marks if counts[REQUESTS]]
        if len(marks) < 2 or marks[-1][REQUESTS] <= marks[0][REQUESTS]:
            return 1.0
        logged = marks[-1]["logged"] - marks[0]["logged"]
        return max(1.0, logged / (marks[-1][REQUESTS] - marks[0][REQUESTS]))

    def command(self, verb: str, *arguments: object) -> str:
        return self.launch.command(verb, self.policy, *arguments)

    def since_shift(self, part: Collection[str], whole: Collection[str], least: int = 0) -> Books:
        """The recent books, from where these counts' share of those last jumped, at least `least` ago."""
        if not any(self.recent.counts[name] for name in part):
            return self.recent
        marks = [self.books.counts - self.recent.counts, *self._marks]
        size = self.request_size
        points = [
            (sum(mark[name] for name in part) / size, sum(mark[name] for name in whole) / size)
            for mark in marks
        ]
        start = last_shift(points, max(LEAST_UNITS, least / size))
        return Books(marks[-1] - marks[start]) if start else self.recent

    def since_shift_in(self, fate: str) -> Books:
        """Batches end in lumps, so their fates are held only against each other."""
        name = fate_count(fate)
        if name in BATCHED:
            return self.since_shift([name], BATCHED, 2 * self.config.train.batch_size)
        return self.since_shift([name], ["ready", TRAINED, *map(fate_count, self.books.dropped)])

    def since_shift_on_arrival(self, name: str) -> tuple[float, Books]:
        """For what is known of an answer as it is logged: its share of them, and those books."""
        books = self.since_shift([name], ["logged"])
        return books.counts[name] / max(books.counts["logged"], books.counts[name], 1), books

    @cached_property
    def _marks(self) -> list[Counter[str]]:
        """Those within `recent`."""
        first = self.books.counts["logged"] - self.recent.counts["logged"]
        marks = (Counter(mark.counts) for mark in self.trail.marks)
        return [counts for counts in marks if counts["logged"] > first]


def share_of(fate: str, books: Books) -> float:
    """Among the answers that have got as far as that fate is given."""
    name = fate_count(fate)
    waiting = 0 if name in BATCHED else books.counts["ready"]
    return books.counts[name] / max(books.settled + waiting, 1)


def queued(books: Books) -> int:
    """The answers that have become ready for a batch."""
    return sum(books.counts[name] for name in QUEUED)
