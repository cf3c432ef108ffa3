"""Entries that the join cannot read. A damaged record is dropped, and one of a later format waits."""

from liveloop_core import formats
from liveloop_core.config import PolicyConfig
from liveloop_core.errors import UnknownFormat
from liveloop_core.log.dead_letters import set_aside
from liveloop_core.log.ledger import enter_fate, fate_count, lifetime_ms
from liveloop_core.log.outcomes import INVALID
from liveloop_core.log.steps import count_inferences, holds_steps
from liveloop_core.log.writer import CORRECTION_HOLD
from liveloop_core.privacy.erasing import records_in
from liveloop_core.privacy.fence import Guards, fenced
from liveloop_core.redis.keys import RECORDS_GROUP
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Fields, entries_at
from liveloop_core.redis.transaction import Change

READER = "holder"  # the join's name as a consumer

_ENTRIES_PER_WRITE = 64


class Unreadable:
    """What waits stays pending, with a consumer that is named after the last format that could be read."""

    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._lease, self._client, self._keys, self._config = lease, lease.client, lease.keys, config

    def record(self, change: Change, entry: str, fields: Fields, error: Exception) -> bool:
        """Says whether it waits, in which case it must not be acknowledged."""
        set_aside(change, self._keys, "record", entry, error, fields.get(b"batch"))
        if waits := isinstance(error, UnknownFormat):
            self._claim(change, _waiter(formats.FORMAT), [entry])
        else:
            self._drop(change, fields)
        return waits

    def reward(self, change: Change, entry: str, fields: Fields, error: Exception) -> None:
        """Its slots count all the same, since the server wrote them."""
        set_aside(change, self._keys, "reward", entry, error, fields.get(b"reward"))
        change.add("ZREM", self._keys.holds, CORRECTION_HOLD + entry)

    def take_up(self) -> None:
        """Have the join read what earlier releases left waiting."""
        for number in range(1, formats.FORMAT):
            while entries := self._waiting(number, "+"):
                self._claim(change := Change(), READER, entries)
                self._lease.apply(change)

    def give_up(self, now_ms: int, fence: Guards) -> None:
        """On what has waited for a lifetime, since it keeps the log from being trimmed."""
        while entries := self._waiting(formats.FORMAT, str(max(0, now_ms - lifetime_ms(self._config)))):
            change = Change()
            for _, fields in entries_at(self._client, self._keys.records, entries):
                self._drop(change, fields)
            change.add("XACK", self._keys.records, RECORDS_GROUP, *entries)
            if not self._lease.apply(*fenced(fence, change))[0]:
                return

    def _waiting(self, number: int, end: str) -> list[str]:
        found = self._client.xpending_range(
            self._keys.records, RECORDS_GROUP, "-", end, _ENTRIES_PER_WRITE, _waiter(number)
        )
        return [pending["message_id"].decode() for pending in found]

    def _claim(self, change: Change, consumer: str, entries: list[str]) -> None:
        change.add("XCLAIM", self._keys.records, RECORDS_GROUP, consumer, 0, *entries, "JUSTID")

    def _drop(self, change: Change, fields: Fields) -> None:
        keys = self._keys
        if not (records := records_in(fields)):
            change.add("HINCRBY", keys.counts, "logged", 1)  # no server counted it
            change.add("HINCRBY", keys.counts, fate_count(INVALID), 1)
        for record in records:
            if holds_steps(record):
                change.add("HINCRBY", keys.counts, fate_count(INVALID), count_inferences(record))
            for index in range(len(record.outputs)):
                enter_fate(change, keys, record.id, index, INVALID)
            change.add("PEXPIRE", keys.inference(record.id), lifetime_ms(self._config))


def _waiter(number: int) -> str:
    return f"beyond-{number}"
