"""Reading a stream at a bounded rate, so that watching costs a busy server next to nothing. Blocks."""

import time

from liveloop_core.gates.canary.arms import EARLIER, LIVE
from liveloop_core.log.ledger import FIRST
from liveloop_core.redis.connection import Redis
from liveloop_proto.v1.record_pb2 import Record

_ENTRIES_PER_READ = 128
_BYTES_PER_READ = 4 << 20  # one entry of steps can hold 8 MiB


def is_watched(record: Record) -> bool:
    """A canary's and a holdback's own arms are for them to judge."""
    return record.assignment.arm in (LIVE, EARLIER)


class Allowance:
    """A token bucket, which may be overdrawn."""

    def __init__(self, per_second: float, at_once: float) -> None:
        self._per_second = per_second
        self._at_once = at_once
        self._left = at_once
        self._time = time.monotonic()

    @property
    def is_spent(self) -> bool:
        now = time.monotonic()
        self._left = min(self._at_once, self._left + (now - self._time) * self._per_second)
        self._time = now
        return self._left <= 0

    def spend(self, amount: float) -> None:
        self._left -= amount


class Tail:
    """One field of each entry of a stream, from a time on."""

    def __init__(self, client: Redis, stream: str, field: bytes, since_ms: int) -> None:
        self.is_behind = False
        self._client = client
        self._stream = stream
        self._field = field
        self._cursor = str(max(0, since_ms))
        self._count = 2

    def read(self, until_ms: int) -> list[tuple[str, bytes]]:
        found = self._client.xrange(self._stream, self._cursor, max(0, until_ms), self._count)
        self.is_behind = len(found) == self._count
        # What a deletion leaves of an entry comes again, and must not count twice.
        entries = [
            (entry.decode(), b"" if FIRST in own else own.get(self._field, b"")) for entry, own in found
        ]
        if entries:
            self._cursor = f"({entries[-1][0]}"
            fitting = _BYTES_PER_READ // max(1, *(len(data) for _, data in entries))
            self._count = max(1, min(fitting, 4 * self._count, _ENTRIES_PER_READ))
        return entries

    def skip(self, until_ms: int) -> None:
        """By time alone, so that what is read is a fair sample of either arm."""
        self.is_behind = False
        self._cursor = str(max(0, until_ms + 1))
