"""The graders' own readers of the `records` stream. Each kind is a group, so that none holds up another."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import filterfalse
from typing import NamedTuple

from liveloop_core.log.comparisons import is_comparison
from liveloop_core.log.consumer import READER
from liveloop_core.log.records import readable_records
from liveloop_core.log.slots import slot_field
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.connection import server_time_ms
from liveloop_core.redis.errors import ResponseError
from liveloop_core.redis.keys import GRADERS_GROUP
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import create_group
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import Slot
from liveloop_proto.v1.record_pb2 import Record

REPLIES_GROUP = "replies"
TEACHER_GROUP = "teacher"


class GradingState(NamedTuple):
    is_open: bool  # it still takes rewards
    is_graded: bool
    now_ms: int


class AnswerState(NamedTuple):
    is_logged: bool
    value: float | None  # in the slot that was asked for
    now_ms: int


class GradingConsumer:
    def __init__(self, lease: Lease, group: str = GRADERS_GROUP) -> None:
        self.group = group
        self._lease = lease
        self._client = lease.client
        self._keys = lease.keys
        self._start = "0"

    def subscribe(self) -> None:
        """The next reads begin with the entries that were read before and never acknowledged."""
        create_group(self._client, self._keys, self._keys.records, self.group)
        self._start = "0"

    def leave(self) -> None:
        """A group that nobody reads would keep the stream from being trimmed."""
        with suppress(ResponseError):  # there is no stream yet
            self._client.xgroup_destroy(self._keys.records, self.group)
        if self.group == GRADERS_GROUP:
            self._client.delete(self._keys.unfilled)  # only graders ask for extra samples

    def unsubscribe(self) -> None:
        """Every kind of grader, from a policy that is no longer trained."""
        for group in (GRADERS_GROUP, REPLIES_GROUP, TEACHER_GROUP):
            GradingConsumer(self._lease, group).leave()

    def read(self, count: int, block_ms: int) -> list[tuple[str, list[Record]]]:
        """By entry. One that cannot be read has no records, and the join sets it aside."""
        streams = {self._keys.records: self._start}
        reply = self._client.xreadgroup(self.group, READER, streams, count, block_ms)
        entries = reply[0][1] if reply else []
        is_catching_up = bool(entries) and self._start != ">"
        self._start = entries[-1][0].decode() if is_catching_up else ">"
        logged = [(entry, readable_records((fields or {}).get(b"batch", b""))) for entry, fields in entries]
        # Only its pick may teach, so no grader or teacher sees a comparison.
        return [(entry.decode(), list(filterfalse(is_comparison, records))) for entry, records in logged]

    def state(self, record: Record, slots: Sequence[Slot]) -> GradingState:
        """It is graded once all these slots are written."""
        key = self._keys.inference(record.id)
        entry, closed, *written = self._client.hmget(key, "entry", "closed", *map(slot_field, slots))
        is_deleted = self.is_deleted(record)  # and came late
        return GradingState(
            is_open=bool(entry) and not closed and not is_deleted,
            is_graded=all(written),
            now_ms=server_time_ms(self._client, self._keys),
        )

    def answer_state(self, inference_id: str, slot: Slot | None = None) -> AnswerState:
        """Of an answer that may have closed: within its window, feedback opens it again."""
        key = self._keys.inference(inference_id)
        written = self._client.hget(key, slot_field(slot)) if slot else None
        return AnswerState(
            is_logged=bool(self._client.hexists(key, "entry")),
            value=float(written.split()[1]) if written else None,
            now_ms=server_time_ms(self._client, self._keys),
        )

    def is_deleted(self, record: Record) -> bool:
        return Tombstones.of(self._client, self._keys, [record]).cover(record)

    def acknowledge(self, entry: str, change: Change) -> None:
        """Together with a change. Raises LeaseLost."""
        change.add("XACK", self._keys.records, self.group, entry)
        self._lease.apply(change)
