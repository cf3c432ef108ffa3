"""Trimming what is past its retention and not needed, and moving the marks that tell recent traffic."""

import json

from liveloop_core.config import PolicyConfig
from liveloop_core.log.blocks import release_blocks
from liveloop_core.log.ledger import lifetime_ms
from liveloop_core.log.records import records_in
from liveloop_core.log.steps import holds_steps
from liveloop_core.redis.commands import RawEntry
from liveloop_core.redis.connection import Redis, entry_position, entry_time_ms
from liveloop_core.redis.errors import RedisError
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change

_ENTRIES_PER_READ = 64
_READS_PER_SWEEP = 256
_ROUND_MS = 600_000  # after which the sweep looks again at what it has had to leave

Position = tuple[int, int]


class Retention:
    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._client = lease.client
        self._keys = lease.keys
        self._config = config
        self._sweep_from = b"-"
        self._next_round_ms = 0
        self._swept: list[bytes] = []  # by the last trim

    def trim(self, change: Change, now_ms: int) -> None:
        """Never what a reader has yet to finish, nor a record that an open or queued unit holds."""
        keys = self._keys
        self._release_blocks(now_ms)
        expired = (max(0, now_ms - int(self._config.capture.retention * 1000)), 0)
        oldest_hold = self._client.zrange(keys.holds, 0, 0, withscores=True)
        held = [(int(logged_ms), 0) for _, logged_ms in oldest_hold]
        wanted = min([expired, *_unfinished(self._client, keys.records)])
        change.add("XTRIM", keys.records, "MINID", _entry(min([wanted, *held])))
        change.add(
            "XTRIM", keys.rewards, "MINID", _entry(min([expired, *_unfinished(self._client, keys.rewards)]))
        )
        change.add("XTRIM", keys.outcomes, "MINID", _entry(expired))
        if held and held[0] < wanted:  # one record that waits must not keep all that came after it
            self._swept = self._sweep(wanted, now_ms)
            change.add_many("XDEL", keys.records, self._swept)
        change.add("XTRIM", keys.dead_letters, "MINID", max(0, now_ms - lifetime_ms(self._config)))

    def move_marks(self, change: Change, span: int) -> None:
        """Copy the counts every `span` inferences. What came after the last copy but one is recent."""
        stored = self._client.hgetall(self._keys.counts)
        counts = {name.decode(): int(count) for name, count in stored.items()}
        mark = self._client.hget(self._keys.marks, "new") or b"{}"
        if counts.get("logged", 0) - json.loads(mark).get("logged", 0) >= span:
            change.add("HSET", self._keys.marks, "old", mark, "new", json.dumps(counts))

    def _release_blocks(self, now_ms: int) -> None:
        """Of what earlier trims took, and of all that is older than the log, whoever took it."""
        oldest = self._client.xrange(self._keys.records, count=1)
        oldest_ms = entry_time_ms(oldest[0][0].decode()) if oldest else now_ms
        release_blocks(self._client, self._keys, 0, oldest_ms)
        swept_ms = [entry_time_ms(entry.decode()) for entry in self._swept]
        if swept_ms:
            release_blocks(self._client, self._keys, min(swept_ms), max(swept_ms))
        self._swept = []

    def _sweep(self, end: Position, now_ms: int) -> list[bytes]:
        """Entries before `end` that nothing needs. Each call goes on from the last, for a bounded time."""
        needless = []
        for _ in range(_READS_PER_SWEEP):
            entries = self._client.xrange(
                self._keys.records, self._sweep_from, f"({_entry(end)}", _ENTRIES_PER_READ
            )
            if not entries:
                if now_ms >= self._next_round_ms:
                    self._sweep_from = b"-"
                    self._next_round_ms = now_ms + _ROUND_MS
                break
            self._sweep_from = b"(" + entries[-1][0]
            needless += self._needless(entries)
        return needless

    def _needless(self, entries: list[RawEntry]) -> list[bytes]:
        """Steps, which the join has copied, and inferences whose hashes have expired."""
        of_steps = []
        asked = []
        pipeline = self._client.pipeline(transaction=False)
        for entry, fields in entries:
            ids = [record.id for record in records_in(fields) if not holds_steps(record)]
            if ids:
                pipeline.exists(*map(self._keys.inference, ids))
                asked.append(entry)
            else:
                of_steps.append(entry)
        return of_steps + [entry for entry, count in zip(asked, pipeline.execute(), strict=True) if not count]


def _entry(position: Position) -> str:
    return "-".join(map(str, position))


class Awaited:
    """Which spans of time have a record that is unread, or waits for its update or for the archive."""

    def __init__(self, client: Redis, instance: str) -> None:
        self._client = client
        self._keys = Keys(instance)
        # By a span's start, if it has waited: once it no longer does, the last entry that may archive it.
        self._until: dict[int, bytes | None] = {}

    def __call__(self, first_ms: int, last_ms: int) -> bool:
        """Feedback outlasts a pause or the trainer's absence, and would be of no use without its files."""
        try:
            return self._waits(first_ms, last_ms)
        except RedisError:
            return True

    def _waits(self, first_ms: int, last_ms: int) -> bool:
        client, keys = self._client, self._keys
        # In the order in which a record passes through them, so that none slips by between two reads.
        if self._is_unread(first_ms, last_ms) or client.zcount(keys.holds, first_ms, last_ms):
            self._until[first_ms] = None
            return True
        if first_ms not in self._until:
            return False
        newest = client.xrevrange(keys.unarchived, "+", "-", 1)
        last = self._until[first_ms] or (newest[0][0] if newest else None)
        if last and client.xrange(keys.unarchived, "-", last, 1):
            self._until[first_ms] = last
            return True
        del self._until[first_ms]
        return False

    def _is_unread(self, first_ms: int, last_ms: int) -> bool:
        records = self._keys.records
        if not self._client.exists(records):
            return False
        unread = min(_unfinished(self._client, records), default=(0, 0))
        return bool(self._client.xrange(records, _entry(max(unread, (first_ms, 0))), last_ms, 1))


def _unfinished(client: Redis, stream: str) -> list[Position]:
    """For each group of readers: the first entry that it has not read, and not acknowledged."""
    positions = []
    for group in client.xinfo_groups(stream):
        logged_ms, sequence = entry_position(group["last-delivered-id"].decode())
        positions.append((logged_ms, sequence + 1))
        pending = client.xpending(stream, group["name"])["min"] if group["pending"] else None
        if pending:
            positions.append(entry_position(pending.decode()))
    return positions
