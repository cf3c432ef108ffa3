"""The audit log: every release decision, with who took it, why, and on what evidence."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from liveloop_core.formats import FORMAT
from liveloop_core.log.events import add_event, read_events
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms
from liveloop_proto.v1.version_pb2 import Release

MAX_DECISIONS = 100_000
_PER_READ = 1000
_VERDICTS = ("promoted", "rolled_back", "skipped", "trial_ended")

Json = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    """What a gate or a canary makes of a candidate."""

    action: Literal["pass", "skip", "rollback"]  # only a rollback rewinds the trainer
    reason: str  # a clause for people, with no full stop
    evidence: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    action: str
    by: str  # "admin", or what decided by itself: "canary", "holdback", a gate's name, ...
    version: int | None = None  # that it is about
    reason: str = ""
    evidence: Json = field(default_factory=dict)

    def enter(self, change: Change, instance: str, serving: int) -> None:
        """In the same write as its effect. `serving` is the released version after it."""
        entry = {"format": FORMAT, "time_ms": now_ms(), "policy": instance, "serving": serving, **vars(self)}
        entry["text"] = self.describe(instance)
        add_event(change, Keys(instance).decisions, entry, MAX_DECISIONS)

    def write(self, client: Redis, instance: str, serving: int) -> None:
        """By itself, for one that leaves the release as it is."""
        change = Change()
        self.enter(change, instance, serving)
        apply(client, Keys(instance), [change])

    def describe(self, instance: str) -> str:
        subject = instance if self.version is None else f"{instance}@{self.version}"
        reason = f": {self.reason}" if self.reason else ""
        return f"{subject} {self.action.replace('_', ' ')} ({self.by}){reason}"


def enter_ended_trial(
    change: Change, instance: str, before: Release, after: Release, cause: Decision | None
) -> None:
    """Gives a trial that this write ends an entry, unless `cause`, the write's own, is its verdict."""
    trial = before.trial
    if not trial.number or after.trial.number == trial.number:
        return
    if cause and cause.version == trial.candidate and cause.action in _VERDICTS:
        return
    if cause is None:  # with no decision, only settings that have no place for it end one
        by = "config"
        event = "the release settings changed"
    elif cause.action == "rolled_back":
        by = cause.by
        event = f"serving was rolled back to version {after.version}"
    elif cause.action == "withdrawn":  # that entry names only the newest of several
        by = cause.by
        event = "it was withdrawn"
    else:
        by = cause.by
        event = f"version {cause.version} was {cause.action}"
    phase = "its canary" if trial.share else "its trial at the gates"
    ending = Decision("trial_ended", by, trial.candidate, f"{phase} ended undecided, as {event}")
    ending.enter(change, instance, after.version)


def all_decisions(client: Redis, instance: str) -> Iterator[Json]:
    """Oldest first, in bounded memory."""
    after = "0"
    while entries := read_events(client, Keys(instance).decisions, _PER_READ, after):
        yield from entries
        after = entries[-1]["id"]


def next_unnotified(lease: Lease, since_ms: int) -> Json | None:
    """The oldest decision that the webhook has not had. A new webhook gets none from before `since_ms`."""
    last = (lease.client.get(lease.keys.notified) or b"").decode()
    if not last:
        last = str(since_ms)
        mark_notified(lease, last)
    found = read_events(lease.client, lease.keys.decisions, 1, after=last)
    return found[0] if found else None


def mark_notified(lease: Lease, decision_id: str) -> None:
    lease.apply(Change(commands=[("SET", lease.keys.notified, decision_id)]))
