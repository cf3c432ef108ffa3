"""Catch-ups: what a server asks the trainer to learn from the archive, and how far the trainer has come.

A server writes a job only while it is not queued, and the trainer only while it is. So they never collide.
"""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Literal, Self

from liveloop_core.errors import Conflict
from liveloop_core.formats import FORMAT, require_known
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms

MAX_QUEUED = 16
# Reasons for leaving rows out, which are no fault.
KNOWN = "they were learned from before"
DELETED = "their user or episode was deleted"


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    state: Literal["archiving", "learning", "ended"] = "archiving"
    created_ms: int = field(default_factory=now_ms)

    # Where its rows come from: a checked file, another policy, or else the policy's own archive.
    source: str = ""  # as those rows name it
    staged: str = ""  # a file's folder in the store
    origin: str = ""  # the other policy
    origin_since_ms: int = 0  # what that had archived before this was taken by an earlier run
    origin_until_ms: int = 0  # the same, for the next run
    position: int = 0  # the file's next part, or the next sequence of the other policy
    last_position: int = 0  # past the last
    arrived_from: int | None = None  # the first sequence that this run can have given to a row

    # Which rows it learns from: those of its source from `cursor` up to `end`.
    start: int | None = None  # where the cursor first was
    cursor: int = 0
    end: int = 0
    base: int | None = None  # but none that this version holds already
    undone: int | None = None  # and only those that this one held
    imitated: list[str] = field(default_factory=list)  # sources, whose demonstrations are learned all at once

    feedback: str = ""  # its own history of feedback, which leaves that of the traffic as it was
    examples: int = 0
    fates: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)  # by reason
    version: int | None = None  # the last that it made
    earlier_version: int | None = None  # the last that an earlier run made
    reason: str = ""  # why it failed, or why its last update made no version
    note: str = ""  # how well it acts as its demonstrations do

    @property
    def is_retraining(self) -> bool:
        return self.undone is not None

    @property
    def seen(self) -> int:
        return sum(self.fates.values())

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT} | asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        stored = json.loads(text)
        require_known("a catch-up", stored["format"])
        return cls(**{own.name: stored[own.name] for own in fields(cls) if own.name in stored})


class Jobs:
    """Of one instance."""

    def __init__(self, client: Redis, instance: str) -> None:
        self._client = client
        self._keys = Keys(instance)

    def queued(self) -> list[Job]:
        """In the order of their turns. The last retraining reaches furthest back, and so goes first."""
        jobs = [Job.from_json(text) for text in self._client.hvals(self._keys.catch_ups)]
        return sorted(jobs, key=lambda job: -job.created_ms if job.is_retraining else job.created_ms)

    def find(self, job_id: str) -> Job | None:
        # In this order, as a job may move from the first to the second in between.
        text = self._client.hget(self._keys.catch_ups, job_id)
        text = text or self._client.hget(self._keys.caught_up, job_id)
        return Job.from_json(text) if text else None

    def try_queue(self, job: Job, earlier: Job | None) -> bool:
        """In place of an earlier run that has ended. False if someone else has been quicker."""
        if len(self.queued()) >= MAX_QUEUED:
            raise Conflict(f"{MAX_QUEUED} files or policies wait to be learned from already; retry later")
        stored = self._client.hget(self._keys.caught_up, job.id)
        if (Job.from_json(stored) if stored else None) != earlier:
            return False
        change = Change()
        change.expect(self._keys.catch_ups, job.id, None)
        change.expect(self._keys.caught_up, job.id, stored)
        self.enter(change, job)
        return apply(self._client, self._keys, [change])[0]

    def enter(self, change: Change, job: Job) -> None:
        keys = self._keys
        if job.state == "ended":  # it is kept for good, and its history names users
            job = replace(job, feedback="")
        left, entered = (
            (keys.catch_ups, keys.caught_up) if job.state == "ended" else (keys.caught_up, keys.catch_ups)
        )
        change.add("HDEL", left, job.id)
        change.add("HSET", entered, job.id, job.to_json())
