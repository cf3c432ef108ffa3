"""Trimming what is past its retention and not needed, and moving the marks that tell recent traffic."""

import json

from liveloop_core.config import PolicyConfig
from liveloop_core.log.ledger import lifetime_ms
from liveloop_core.log.steps import holds_steps
from liveloop_core.privacy.erasing import records_in
from liveloop_core.redis.connection import entry_position
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change

_RECENT_INFERENCES = 500
_ENTRIES_PER_READ, _READS_PER_SWEEP = 64, 256
_ROUND_MS = 600_000  # after which the sweep looks again at what it has had to leave

Position = tuple[int, int]


class Retention:
    def __init__(self, lease: Lease, config: PolicyConfig, min_recent: int = 0) -> None:
        self._lease, self._client, self._keys, self._config = lease, lease.client, lease.keys, config
        self._recent = max(_RECENT_INFERENCES, min_recent)
        self._swept, self._rested_ms = b"-", 0

    def tidy(self, now_ms: int) -> None:
        client, keys, change = self._client, self._keys, Change()
        oldest = (max(0, now_ms - int(self._config.capture.retention * 1000)), 0)
        held = [(int(logged_ms), 0) for _, logged_ms in client.zrange(keys.holds, 0, 0, withscores=True)]
        wanted = min([oldest, *self._unfinished(keys.records)])
        change.add("XTRIM", keys.records, "MINID", _entry(min([wanted, *held])))
        change.add("XTRIM", keys.rewards, "MINID", _entry(min([oldest, *self._unfinished(keys.rewards)])))
        change.add("XTRIM", keys.outcomes, "MINID", _entry(oldest))
        if held and held[0] < wanted:
            change.add_many("XDEL", keys.records, self._needless_before(wanted, now_ms))
        change.add("XTRIM", keys.set_aside, "MINID", max(0, now_ms - lifetime_ms(self._config)))
        self._move_marks(change)
        self._lease.apply(change)

    def _unfinished(self, stream: str) -> list[Position]:
        """For each group of readers: the first entry that it has not read, and not acknowledged."""
        groups = self._client.xinfo_groups(stream)
        read = [entry_position(group["last-delivered-id"].decode()) for group in groups]
        pending = [
            self._client.xpending(stream, group["name"])["min"] for group in groups if group["pending"]
        ]
        unread = [(logged_ms, sequence + 1) for logged_ms, sequence in read]
        return unread + [entry_position(entry.decode()) for entry in pending if entry]

    def _needless_before(self, end: Position, now_ms: int) -> list[bytes]:
        """Steps, and inferences whose hashes have expired: one record that waits must not keep them all."""
        found = []
        for _ in range(_READS_PER_SWEEP):
            entries = self._client.xrange(
                self._keys.records, self._swept, f"({_entry(end)}", _ENTRIES_PER_READ
            )
            if not entries:
                if now_ms >= self._rested_ms:
                    self._swept, self._rested_ms = b"-", now_ms + _ROUND_MS
                break
            self._swept = b"(" + entries[-1][0]
            pipeline, asked = self._client.pipeline(transaction=False), []
            for entry, fields in entries:
                if ids := [record.id for record in records_in(fields) if not holds_steps(record)]:
                    pipeline.exists(*map(self._keys.inference, ids))
                    asked.append(entry)
                else:
                    found.append(entry)
            found += [entry for entry, count in zip(asked, pipeline.execute(), strict=True) if not count]
        return found

    def _move_marks(self, change: Change) -> None:
        counts = {
            name.decode(): int(count) for name, count in self._client.hgetall(self._keys.counts).items()
        }
        mark = self._client.hget(self._keys.marks, "new") or b"{}"
        if counts.get("logged", 0) - json.loads(mark).get("logged", 0) >= self._recent:
            change.add("HSET", self._keys.marks, "old", mark, "new", json.dumps(counts))


def _entry(position: Position) -> str:
    return "-".join(map(str, position))
