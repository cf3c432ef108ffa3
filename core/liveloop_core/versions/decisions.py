"""The audit log: every release decision, with who took it, why, and on what evidence."""

from dataclasses import dataclass, field
from typing import Any, Literal

from liveloop_core.formats import FORMAT
from liveloop_core.log.events import add_event, read_events
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms

MAX_DECISIONS = 100_000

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
