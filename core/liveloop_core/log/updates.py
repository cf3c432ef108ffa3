"""What a trainer keeps in Redis of its updates: the checkpoint of the one under way, reports and charts."""

import json
from typing import Any

from liveloop_core.formats import decode, encode
from liveloop_core.log.events import add_event, read_events
from liveloop_core.log.ready import Span
from liveloop_core.privacy.tombstones import deleted_until
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import EpisodeReturns, UpdateCheckpoint

Json = dict[str, Any]


class UpdateLog:
    """Every write is fenced by the lease."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._client = lease.client
        self._keys = lease.keys

    def checkpoint(self) -> UpdateCheckpoint:
        """Blank unless an update was interrupted, or is under way."""
        return decode(UpdateCheckpoint, self._client.hget(self._keys.checkpoint, "state") or b"")

    def begun(self) -> Span | None:
        """The batch of that update."""
        checkpoint = self.checkpoint()
        return Span(checkpoint.first_entry, checkpoint.last_entry) if checkpoint.last_entry else None

    def save_checkpoint(self, checkpoint: UpdateCheckpoint) -> None:
        self._lease.apply(Change(commands=[("HSET", self._keys.checkpoint, "state", encode(checkpoint))]))

    def discard_checkpoint(self) -> None:
        self._lease.apply(Change(commands=[("DEL", self._keys.checkpoint)]))

    def note_step(self, event: Json) -> None:
        change = Change()
        add_event(change, self._keys.events, event)
        self._lease.apply(change)

    def report_audit(self, report: Json) -> None:
        self._report("audit", report)

    def withdraw_audit(self) -> None:
        self._lease.apply(Change(commands=[("HDEL", self._keys.reports, "audit")]))

    def report_failure(self, report: Json) -> None:
        """In place of the last update's, when none can be made."""
        self._report("last_update", report)

    def end_update(self, change: Change, report: Json, point: Json) -> None:
        """Adds to the write that uses up its batch. `point` is for the dashboard's charts."""
        change.add("DEL", self._keys.checkpoint)
        change.add("HSET", self._keys.reports, "last_update", json.dumps(report))
        add_event(change, self._keys.history, point)

    def feedback_history(self) -> bytes | None:
        return self._client.get(self._keys.feedback)

    def keep_feedback_history(self, change: Change, history: str) -> None:
        change.add("SET", self._keys.feedback, history)

    def last_point(self) -> Json:
        """Empty before the first."""
        return next(iter(read_events(self._client, self._keys.history, 1)), {})

    def episode_returns(self) -> EpisodeReturns:
        return decode(EpisodeReturns, self._client.get(self._keys.returns) or b"")

    def deleted_until(self, digests: list[str]) -> dict[str, float]:
        """When those of these users or episodes that have been deleted were."""
        return deleted_until(self._client, self._keys, digests)

    def _report(self, name: str, report: Json) -> None:
        self._lease.apply(Change(commands=[("HSET", self._keys.reports, name, json.dumps(report))]))
