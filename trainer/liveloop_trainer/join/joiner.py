"""The consumer of the `records` and `rewards` streams."""

import time
from collections.abc import Callable

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import decode
from liveloop_core.log.dead_letters import UNREADABLE
from liveloop_core.log.ledger import JOINED
from liveloop_core.log.steps import holds_steps
from liveloop_core.privacy.fence import Guards, fenced, wait_at_fence
from liveloop_core.redis.connection import entry_time_ms, server_time_ms
from liveloop_core.redis.keys import RECORDS_GROUP
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Entry, Fields, create_group
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.store import Store
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record, RecordBatch
from liveloop_trainer.join.closing import UNITS_PER_LOOK, Closing
from liveloop_trainer.join.filing import Filing
from liveloop_trainer.join.latecomers import Latecomers
from liveloop_trainer.join.retention import Retention
from liveloop_trainer.join.unfilled import stop_waiting_for_extras
from liveloop_trainer.join.unreadable import READER, Unreadable

Entries = list[Entry]

ENTRIES_PER_READ = 256
_BLOCK_MS = 100
_TIDY_SECONDS = 2.0
_REMEMBERED_SEEDS = 4096


class Joiner:
    def __init__(
        self,
        lease: Lease,
        config: PolicyConfig,
        on_record: Callable[[Record], None],
        store: Store | None = None,
    ) -> None:
        self._lease, self._client, self._keys = lease, lease.client, lease.keys
        self._config, self._on_record = config, on_record
        self._closing = Closing(self._client, self._keys, config)
        self._retention = Retention(lease, config)
        self._latecomers = Latecomers(lease, config, store)
        self._unreadable = Unreadable(lease, config)
        self._fence: Guards = []
        self._per_read = ENTRIES_PER_READ
        self._seeds: dict[int, None] = {}
        self.is_busy, self.is_behind = True, False  # the last step found work, and more than it could read
        self._tidy_at = 0.0
        for stream in (self._keys.records, self._keys.rewards):
            create_group(lease.client, lease.keys, stream, RECORDS_GROUP)
        self._unreadable.take_up()

    def step(self) -> bool:
        """File what has arrived and close what is due. Says whether a batch may have grown."""
        self._fence = wait_at_fence(self._client, self._keys)
        horizon = server_time_ms(self._client, self._keys)
        # Entries that were read and never acknowledged come first: their reader crashed or lost its lease.
        records, rewards = self._read("0", None)
        if records or rewards:
            horizon = 0
        else:
            records, rewards = self._read(">", None if self.is_busy else _BLOCK_MS)
        if (has_segments := self._file(records, rewards)) is None:
            return False  # a deletion has changed them, so they are read again
        is_full = len(records) == self._per_read
        self.is_behind = is_full or len(rewards) == self._per_read
        if is_full:
            # Behind on the stream, time stands where the stream does: an episode may have turns ahead.
            horizon = min(horizon, entry_time_ms(records[-1][0]))
        self._fit_reads_to(records)
        has_segments |= self._expire_episodes(horizon)
        if self._config.rewards.graders and (overdue := stop_waiting_for_extras(self._lease, horizon)):
            self._apply(*overdue)
        closings = self._closing.changes(horizon)
        if closings:
            self._apply(*closings)
        self.is_behind |= len(closings) >= UNITS_PER_LOOK
        self.is_busy = bool(records or rewards or closings)
        if horizon and time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDY_SECONDS
            self._unreadable.give_up(horizon, self._fence)
            self._retention.tidy(horizon)
        return bool(closings) or has_segments

    def _apply(self, *changes: Change) -> bool:
        return all(self._lease.apply(*fenced(self._fence, *changes)))

    def _read(self, start: str, block_ms: int | None) -> tuple[Entries, Entries]:
        streams = {self._keys.records: start, self._keys.rewards: start}
        reply = self._client.xreadgroup(RECORDS_GROUP, READER, streams, self._per_read, block_ms) or []
        # An entry that was deleted after it was first read has no fields.
        found = {
            name.decode(): [(id_.decode(), own or {}) for id_, own in entries] for name, entries in reply
        }
        return found.get(self._keys.records, []), found.get(self._keys.rewards, [])

    def _fit_reads_to(self, records: Entries) -> None:
        """Answers are small, so their reads keep one size."""

    def _file(self, records: Entries, rewards: Entries) -> bool | None:
        """Says whether any segment became whole. None: nothing was filed."""
        if not records and not rewards:
            return False
        filing, steps = Filing(self._client, self._keys, self._config), []
        logged, finished = self._records_in(records, filing.change)
        told = [(e, reward) for e, fields in rewards if (reward := self._reward_in(e, fields, filing.change))]
        if self._latecomers.drop(records, logged, told, self._fence):
            return None
        for entry, record in logged:
            if holds_steps(record):
                steps.append((entry, record))
                continue
            filing.add_record(entry, record)
            self._notice_repeated_seed(record, filing.change)
            self._on_record(record)
        filing.add_rewards(told)
        for stream, entries in ((self._keys.records, finished), (self._keys.rewards, rewards)):
            if entries:
                filing.change.add("XACK", stream, RECORDS_GROUP, *(entry for entry, _ in entries))
        has_segments = self._file_steps(steps, filing.change)
        return has_segments if self._apply(filing.change) else None

    def _file_steps(self, records: list[tuple[str, Record]], change: Change) -> bool:
        """Says whether any segment became whole. A policy of answers has no use for steps."""
        return False

    def _expire_episodes(self, now_ms: int) -> bool:
        """Of steps. Says whether any segment became whole."""
        return False

    def _records_in(self, entries: Entries, change: Change) -> tuple[list[tuple[str, Record]], Entries]:
        """Also gives the entries that are done with once those are filed."""
        logged, finished = list[tuple[str, Record]](), Entries()
        for entry, fields in entries:
            try:
                if fields and JOINED not in fields:
                    logged += [(entry, record) for record in decode(RecordBatch, fields[b"batch"]).records]
            except UNREADABLE as error:
                if self._unreadable.record(change, entry, fields, error):
                    continue
            finished.append((entry, fields))
        return logged, finished

    def _reward_in(self, entry: str, fields: Fields, change: Change) -> Reward | None:
        try:
            return decode(Reward, fields[b"reward"]) if fields else None
        except UNREADABLE as error:
            self._unreadable.reward(change, entry, fields, error)
            return None

    def _notice_repeated_seed(self, record: Record, change: Change) -> None:
        if record.noise_id in self._seeds:
            change.add("HINCRBY", self._keys.counts, "repeated_seed", len(record.outputs))
        elif record.noise_id:
            self._seeds[record.noise_id] = None
            if len(self._seeds) > _REMEMBERED_SEEDS:
                del self._seeds[next(iter(self._seeds))]
