"""The join's reader of the `records` and `rewards` streams.

An entry is acknowledged in the write that files it, so after a crash it is either filed or read again.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import LATEST, decode
from liveloop_core.log.blocks import read_blocks
from liveloop_core.log.chains import BrokenChain, joined
from liveloop_core.log.dead_letters import UNREADABLE, add_dead_letter
from liveloop_core.log.fates import INVALID
from liveloop_core.log.ledger import JOINED, enter_fate, fate_count, lifetime_ms
from liveloop_core.log.records import decode_records, records_in
from liveloop_core.log.steps import count_inferences, holds_steps, pieces_in
from liveloop_core.log.writer import CORRECTION_HOLD
from liveloop_core.privacy.fence import Guards, fenced
from liveloop_core.redis.keys import RECORDS_GROUP
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Entry, Fields, create_group, entries_at
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record

READER = "holder"  # every holder of the lease reads under this name, and so inherits what was left pending

_ENTRIES_PER_WRITE = 64


class UnreadableEntry(NamedTuple):
    entry: str
    fields: Fields
    error: Exception


@dataclass
class Page:
    """One read of both streams. Each record and reward comes with its entry."""

    record_entries: list[Entry]
    reward_entries: list[Entry]
    records: list[tuple[str, Record]] = field(default_factory=list)
    rewards: list[tuple[str, Reward]] = field(default_factory=list)
    unreadable_records: list[UnreadableEntry] = field(default_factory=list)
    unreadable_rewards: list[UnreadableEntry] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not self.record_entries and not self.reward_entries

    @property
    def record_bytes(self) -> int:
        pieces = sum(len(data) for _, record in self.records for data in pieces_in(record).values())
        return pieces + sum(len(fields.get(b"batch", b"")) for _, fields in self.record_entries)


class JoinConsumer:
    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._lease = lease
        self._client = lease.client
        self._keys = lease.keys
        self._config = config

    def subscribe(self) -> None:
        """Also takes up the records that earlier releases postponed."""
        for stream in (self._keys.records, self._keys.rewards):
            create_group(self._client, self._keys, stream, RECORDS_GROUP)
        for number in range(1, _latest_format()):
            while entries := self._postponed(number, "+"):
                change = Change()
                self._claim(change, READER, entries)
                self._lease.apply(change)

    def read_pending(self, count: int) -> Page:
        """What was read and never acknowledged: its reader crashed, or lost its lease."""
        return self._read("0", count, None)

    def read_new(self, count: int, block_ms: int | None) -> Page:
        return self._read(">", count, block_ms)

    def acknowledge(self, change: Change, page: Page, postponed: Collection[str]) -> None:
        records = [entry for entry, _ in page.record_entries if entry not in postponed]
        if records:
            change.add("XACK", self._keys.records, RECORDS_GROUP, *records)
        rewards = [entry for entry, _ in page.reward_entries]
        if rewards:
            change.add("XACK", self._keys.rewards, RECORDS_GROUP, *rewards)

    def drop_records(self, change: Change, unreadable: UnreadableEntry) -> None:
        self._set_records_aside(change, unreadable)
        self._count_invalid(change, unreadable.fields)

    def postpone_records(self, change: Change, unreadable: UnreadableEntry) -> None:
        """For a later release. They stay pending, with a reader that is named after this one's format."""
        self._set_records_aside(change, unreadable)
        self._claim(change, _reader_beyond(_latest_format()), [unreadable.entry])

    def drop_reward(self, change: Change, unreadable: UnreadableEntry) -> None:
        """Its slots count all the same, since the server wrote them."""
        entry, fields, error = unreadable
        add_dead_letter(change, self._keys, "reward", entry, error, fields.get(b"reward"))
        change.add("ZREM", self._keys.holds, CORRECTION_HOLD + entry)

    def drop_postponed(self, before_ms: int, fence: Guards) -> None:
        """Those logged before a time. Stops if a deletion has come between."""
        while entries := self._postponed(_latest_format(), str(max(0, before_ms))):
            change = Change()
            for _, fields in entries_at(self._client, self._keys.records, entries):
                self._count_invalid(change, fields)
            change.add("XACK", self._keys.records, RECORDS_GROUP, *entries)
            if not all(self._lease.apply(*fenced(fence, change))):
                return

    def _read(self, start: str, count: int, block_ms: int | None) -> Page:
        streams = {self._keys.records: start, self._keys.rewards: start}
        found = {}
        for stream, entries in self._client.xreadgroup(RECORDS_GROUP, READER, streams, count, block_ms) or []:
            # An entry that was deleted after it was first read has no fields.
            found[stream.decode()] = [(entry.decode(), fields or {}) for entry, fields in entries]
        page = _decoded(found.get(self._keys.records, []), found.get(self._keys.rewards, []))
        self._make_whole(page)
        return page

    def _make_whole(self, page: Page) -> None:
        """A record that lacks a block is damaged. One that has any is alone in its entry."""
        blocks = read_blocks(self._client, self._keys, (record for _, record in page.records))
        whole = []
        for entry, record in page.records:
            try:
                whole.append((entry, joined(record, blocks)))
            except BrokenChain as error:
                page.unreadable_records.append(
                    UnreadableEntry(entry, dict(page.record_entries)[entry], error)
                )
        page.records = whole

    def _postponed(self, number: int, end: str) -> list[str]:
        found = self._client.xpending_range(
            self._keys.records, RECORDS_GROUP, "-", end, _ENTRIES_PER_WRITE, _reader_beyond(number)
        )
        return [pending["message_id"].decode() for pending in found]

    def _claim(self, change: Change, reader: str, entries: list[str]) -> None:
        change.add("XCLAIM", self._keys.records, RECORDS_GROUP, reader, 0, *entries, "JUSTID")

    def _set_records_aside(self, change: Change, unreadable: UnreadableEntry) -> None:
        entry, fields, error = unreadable
        add_dead_letter(change, self._keys, "record", entry, error, fields.get(b"batch"))

    def _count_invalid(self, change: Change, fields: Fields) -> None:
        keys = self._keys
        records = records_in(fields)
        if not records:
            change.add("HINCRBY", keys.counts, "logged", 1)  # no server counted it
            change.add("HINCRBY", keys.counts, fate_count(INVALID), 1)
        for record in records:
            if holds_steps(record):
                change.add("HINCRBY", keys.counts, fate_count(INVALID), count_inferences(record))
            for index in range(len(record.outputs)):
                enter_fate(change, keys, record.id, index, INVALID)
            change.add("PEXPIRE", keys.inference(record.id), lifetime_ms(self._config))


def _decoded(record_entries: list[Entry], reward_entries: list[Entry]) -> Page:
    page = Page(record_entries, reward_entries)
    for entry, fields in record_entries:
        if not fields or JOINED in fields:  # deleted, or what a deletion left of an entry that was filed
            continue
        try:
            page.records += [(entry, record) for record in decode_records(fields[b"batch"])]
        except UNREADABLE as error:
            page.unreadable_records.append(UnreadableEntry(entry, fields, error))
    for entry, fields in reward_entries:
        if not fields:
            continue
        try:
            page.rewards.append((entry, decode(Reward, fields[b"reward"])))
        except UNREADABLE as error:
            page.unreadable_rewards.append(UnreadableEntry(entry, fields, error))
    return page


def _latest_format() -> int:
    return LATEST["RecordBatch"]


def _reader_beyond(number: int) -> str:
    return f"beyond-{number}"
