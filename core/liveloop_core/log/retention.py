"""Trimming what is past its retention and not needed, and moving the marks that tell recent traffic."""

import json

from liveloop_core.config import PolicyConfig
from liveloop_core.log.ledger import lifetime_ms
from liveloop_core.log.records import records_in
from liveloop_core.log.steps import holds_steps
from liveloop_core.redis.commands import RawEntry
from liveloop_core.redis.connection import entry_position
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

    def trim(self, change: Change, now_ms: int) -> None:
        """Never what a reader has yet to finish, nor a record that an open or queued unit holds."""
        keys = self._keys
        expired = (max(0, now_ms - int(self._config.capture.retention * 1000)), 0)
        oldest_hold = self._client.zrange(keys.holds, 0, 0, withscores=True)
        held = [(int(logged_ms), 0) for _, logged_ms in oldest_hold]
        wanted = min([expired, *self._unfinished(keys.records)])
        change.add("XTRIM", keys.records, "MINID", _entry(min([wanted, *held])))
        change.add("XTRIM", keys.rewards, "MINID", _entry(min([expired, *self._unfinished(keys.rewards)])))
        change.add("XTRIM", keys.outcomes, "MINID", _entry(expired))
        if held and held[0] < wanted:  # one record that waits must not keep all that came after it
            change.add_many("XDEL", keys.records, self._sweep(wanted, now_ms))
        change.add("XTRIM", keys.dead_letters, "MINID", max(0, now_ms - lifetime_ms(self._config)))

    def move_marks(self, change: Change, span: int) -> None:
        """Copy the counts every `span` inferences. What came after the last copy but one is recent."""
        stored = self._client.hgetall(self._keys.counts)
        counts = {name.decode(): int(count) for name, count in stored.items()}
        mark = self._client.hget(self._keys.marks, "new") or b"{}"
        if counts.get("logged", 0) - json.loads(mark).get("logged", 0) >= span:
            change.add("HSET", self._keys.marks, "old", mark, "new", json.dumps(counts))

    def _unfinished(self, stream: str) -> list[Position]:
        """For each group of readers: the first entry that it has not read, and not acknowledged."""
        positions = []
        for group in self._client.xinfo_groups(stream):
            logged_ms, sequence = entry_position(group["last-delivered-id"].decode())
            positions.append((logged_ms, sequence + 1))
            pending = self._client.xpending(stream, group["name"])["min"] if group["pending"] else None
            if pending:
                positions.append(entry_position(pending.decode()))
        return positions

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
