"""Trimming what is past its retention and not needed, and moving the marks that tell recent traffic."""

import json
from contextlib import suppress

from google.protobuf.message import DecodeError

from liveloop_core.config import ControlConfig, PolicyConfig
from liveloop_core.connection import entry_position
from liveloop_core.formats import decode
from liveloop_core.steps import holds_steps
from liveloop_core.transaction import Change
from liveloop_proto.v1.record_pb2 import RecordBatch
from liveloop_trainer.lease import Lease

_RECENT_INFERENCES = 500
_RECENT_BATCHES = 4  # of steps, which come so fast that a shorter span might hold no update
_ENTRIES_PER_READ, _READS_PER_SWEEP = 64, 256

Position = tuple[int, int]


class Tidying:
    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._lease, self._client, self._keys, self._config = lease, lease.client, lease.keys, config
        self._is_control = isinstance(config, ControlConfig)
        self._swept = b"-"

    def tidy(self, now_ms: int) -> None:
        client, keys, change = self._client, self._keys, Change()
        oldest = (max(0, now_ms - int(self._config.capture.retention * 1000)), 0)
        held = [(int(logged_ms), 0) for _, logged_ms in client.zrange(keys.holds, 0, 0, withscores=True)]
        wanted = min([oldest, *self._unfinished(keys.records)])
        change.add("XTRIM", keys.records, "MINID", _entry(min([wanted, *held])))
        change.add("XTRIM", keys.rewards, "MINID", _entry(min([oldest, *self._unfinished(keys.rewards)])))
        if self._is_control:
            change.add("XTRIM", keys.outcomes, "MINID", _entry(oldest))
            if held and held[0] < wanted:
                change.add_many("XDEL", keys.records, self._steps_before(wanted))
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

    def _steps_before(self, end: Position) -> list[bytes]:
        """A lone step that awaits its reward must not keep all that a simulator has logged after it."""
        found = []
        for _ in range(_READS_PER_SWEEP):
            entries = self._client.xrange(
                self._keys.records, self._swept, f"({_entry(end)}", _ENTRIES_PER_READ
            )
            if not entries:
                break
            self._swept = b"(" + entries[-1][0]
            for entry, fields in entries:
                with suppress(DecodeError, KeyError):
                    if all(map(holds_steps, decode(RecordBatch, fields[b"batch"]).records)):
                        found.append(entry)
        return found

    def _move_marks(self, change: Change) -> None:
        counts = {
            name.decode(): int(count) for name, count in self._client.hgetall(self._keys.counts).items()
        }
        mark = self._client.hget(self._keys.marks, "new") or b"{}"
        span = max(_RECENT_INFERENCES, _RECENT_BATCHES * self._config.train.batch_size * self._is_control)
        if counts.get("logged", 0) - json.loads(mark).get("logged", 0) >= span:
            change.add("HSET", self._keys.marks, "old", mark, "new", json.dumps(counts))


def _entry(position: Position) -> str:
    return "-".join(map(str, position))
