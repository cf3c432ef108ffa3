"""One round of the join: read the log, file what has come, close what is due, and trim what has expired."""

import time
from collections.abc import Callable

from liveloop_core.config import PolicyConfig
from liveloop_core.errors import UnknownFormat
from liveloop_core.log.consumer import JoinConsumer, Page
from liveloop_core.log.ledger import lifetime_ms
from liveloop_core.log.retention import Retention
from liveloop_core.log.silence import add_milestones, may_infer_silence, trim_milestones
from liveloop_core.log.steps import holds_steps
from liveloop_core.log.unfilled import stop_waiting_for_extras
from liveloop_core.log.units import OpenUnits
from liveloop_core.privacy.fence import Guards, fenced, wait_at_fence
from liveloop_core.privacy.late_arrivals import erase_late_arrivals
from liveloop_core.redis.connection import entry_time_ms, server_time_ms
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.store import Store
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.join.closing import UNITS_PER_LOOK, Closing
from liveloop_trainer.join.filing import Filing
from liveloop_trainer.join.room import RoomMaker

ENTRIES_PER_READ = 256
_BLOCK_MS = 100
_TRIM_SECONDS = 2.0
_RECENT_INFERENCES = 500  # at least so many are what the status calls recent
_REMEMBERED_SEEDS = 4096


class Joiner:
    """Joins answers, whose rewards come by id. `StepJoiner` fills in the last three methods."""

    def __init__(
        self,
        lease: Lease,
        config: PolicyConfig,
        on_record: Callable[[Record], None],
        store: Store | None = None,
    ) -> None:
        self.is_busy = True  # the last round found work
        self.is_behind = False  # and more than it could take
        self._lease = lease
        self._config = config
        self._on_record = on_record
        self._store = store
        self._closing = Closing(lease, config)
        self._retention = Retention(lease, config)
        self._room = RoomMaker(lease, config, self._closing)
        self._per_read = ENTRIES_PER_READ
        self._recent_inferences = _RECENT_INFERENCES
        self._fence: Guards = []  # voids this round's writes if a deletion comes between
        self._seeds: dict[int, None] = {}  # oldest first
        self._trim_at = 0.0
        self._consumer = JoinConsumer(lease, config)
        self._consumer.subscribe()

    def step(self) -> bool:
        """Says whether a batch may have grown."""
        self._fence = wait_at_fence(self._lease.client, self._lease.keys)
        page, horizon_ms = self._read()
        has_segments = self._file(page)
        if has_segments is None:
            return False  # a deletion has changed the page, so it is read again
        self.is_behind = self._per_read in (len(page.record_entries), len(page.reward_entries))
        self._fit_reads_to(page)
        has_segments |= self._expire_episodes(horizon_ms)
        has_closed = self._close(horizon_ms)
        if horizon_ms:
            has_closed |= self._room.step(horizon_ms, self._fence)
        self.is_busy = has_closed or not page.is_empty
        if horizon_ms and time.monotonic() >= self._trim_at:
            self._trim_at = time.monotonic() + _TRIM_SECONDS
            self._trim(horizon_ms)
        return has_closed or has_segments

    def _read(self) -> tuple[Page, int]:
        """The next page, and its horizon: the time up to which every record has then been read.

        Nothing closes beyond the horizon, since an episode may have turns further on in the stream.
        """
        now_ms = server_time_ms(self._lease.client, self._lease.keys)
        page = self._consumer.read_pending(self._per_read)
        if not page.is_empty:
            return page, 0
        page = self._consumer.read_new(self._per_read, None if self.is_busy else _BLOCK_MS)
        if len(page.record_entries) < self._per_read:
            return page, now_ms
        last_entry, _ = page.record_entries[-1]
        return page, min(now_ms, entry_time_ms(last_entry))

    def _file(self, page: Page) -> bool | None:
        """In one write. Says whether any segment became whole. None: nothing was filed."""
        if page.is_empty:
            return False
        if erase_late_arrivals(self._lease, self._config, self._store, page, self._fence):
            return None
        change = Change()
        postponed = self._set_unreadable_aside(page, change)
        units = OpenUnits(self._lease, self._config, change)
        filing = Filing(units, self._config.rewards)
        steps = []
        for entry, record in page.records:
            if holds_steps(record):
                steps.append((entry, record))
                continue
            filing.add_record(entry, record)
            self._notice_repeated_seed(record, units)
            self._on_record(record)
        filing.add_rewards(page.rewards)
        if may_infer_silence(self._config.rewards):
            add_milestones(change, self._lease.keys, [entry for entry, _ in page.record_entries])
        has_segments = self._file_steps(steps, change)
        self._consumer.acknowledge(change, page, postponed)
        return has_segments if self._apply(change) else None

    def _set_unreadable_aside(self, page: Page, change: Change) -> set[str]:
        """What is damaged is dropped. Returns the entries of a later format, which wait for an upgrade."""
        postponed = set()
        for unreadable in page.unreadable_records:
            if isinstance(unreadable.error, UnknownFormat):
                self._consumer.postpone_records(change, unreadable)
                postponed.add(unreadable.entry)
            else:
                self._consumer.drop_records(change, unreadable)
        for unreadable in page.unreadable_rewards:
            self._consumer.drop_reward(change, unreadable)
        return postponed

    def _notice_repeated_seed(self, record: Record, units: OpenUnits) -> None:
        """The same noise gives the same answer, so the status warns of a client that fixes its seed."""
        if record.noise_id in self._seeds:
            units.count_repeated_seed(len(record.outputs))
        elif record.noise_id:
            self._seeds[record.noise_id] = None
            if len(self._seeds) > _REMEMBERED_SEEDS:
                del self._seeds[next(iter(self._seeds))]

    def _close(self, horizon_ms: int) -> bool:
        """Says whether anything was due."""
        if self._config.rewards.graders:
            self._apply(*stop_waiting_for_extras(self._lease, horizon_ms))
        changes = self._closing.changes(horizon_ms)
        self._apply(*changes)
        self.is_behind |= len(changes) >= UNITS_PER_LOOK
        return bool(changes)

    def _trim(self, horizon_ms: int) -> None:
        # What waits for an upgrade keeps the log from being trimmed, so it cannot wait for ever.
        self._consumer.drop_postponed(horizon_ms - lifetime_ms(self._config), self._fence)
        change = Change()
        self._retention.trim(change, horizon_ms)
        trim_milestones(change, self._lease.keys, self._config, horizon_ms)
        self._retention.move_marks(change, self._recent_inferences)
        self._lease.apply(change)

    def _apply(self, *changes: Change) -> bool:
        """Says whether they all held."""
        return not changes or all(self._lease.apply(*fenced(self._fence, *changes)))

    def _file_steps(self, records: list[tuple[str, Record]], change: Change) -> bool:
        """Says whether any segment became whole. A policy of answers has no use for steps."""
        return False

    def _expire_episodes(self, now_ms: int) -> bool:
        """Those of steps. Says whether any segment became whole."""
        return False

    def _fit_reads_to(self, page: Page) -> None:
        """Reads of answers keep one size."""
