"""The graders' own reader of the `records` stream."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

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


class GradingState(NamedTuple):
    is_open: bool  # it still takes rewards
    is_graded: bool
    now_ms: int


class GradingConsumer:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._client = lease.client
        self._keys = lease.keys
        self._start = "0"

    def subscribe(self) -> None:
        """The next reads begin with the entries that were read before and never acknowledged."""
        create_group(self._client, self._keys, self._keys.records, GRADERS_GROUP)
        self._start = "0"

    def unsubscribe(self) -> None:
        """A group that nobody reads would keep the stream from being trimmed."""
        with suppress(ResponseError):  # there is no stream yet
            self._client.xgroup_destroy(self._keys.records, GRADERS_GROUP)
        self._client.delete(self._keys.unfilled)  # only graders ask for extra samples

    def read(self, count: int, block_ms: int) -> list[tuple[str, list[Record]]]:
        """By entry. One that cannot be read has no records, and the join sets it aside."""
        streams = {self._keys.records: self._start}
        reply = self._client.xreadgroup(GRADERS_GROUP, READER, streams, count, block_ms)
        entries = reply[0][1] if reply else []
        is_catching_up = bool(entries) and self._start != ">"
        self._start = entries[-1][0].decode() if is_catching_up else ">"
        return [
            (entry.decode(), readable_records((fields or {}).get(b"batch", b""))) for entry, fields in entries
        ]

    def state(self, record: Record, slots: Sequence[Slot]) -> GradingState:
        """It is graded once all these slots are written."""
        key = self._keys.inference(record.id)
        entry, closed, *written = self._client.hmget(key, "entry", "closed", *map(slot_field, slots))
        is_deleted = Tombstones.of(self._client, self._keys, [record]).cover(record)  # and came late
        return GradingState(
            is_open=bool(entry) and not closed and not is_deleted,
            is_graded=all(written),
            now_ms=server_time_ms(self._client, self._keys),
        )

    def acknowledge(self, entry: str, change: Change) -> None:
        """Together with a change. Raises LeaseLost."""
        change.add("XACK", self._keys.records, GRADERS_GROUP, entry)
        self._lease.apply(change)
