"""How far the trainer is behind: a hint by which a simulator can pace itself."""

import asyncio
import time
from typing import NamedTuple

from liveloop_core.log.queries import LogQueries
from liveloop_core.redis.errors import RedisError

_REFRESH_SECONDS = 0.025
_SILENCE_SECONDS = 1.0


class _Reading(NamedTuple):
    steps: int
    sent: int  # what this replica had logged when it was taken


class Backlog:
    """Steps that wait only for the trainer. Those that wait for a reward, or for their episode to go on, are
    left out: a caller that paused for them would never start again."""

    def __init__(self, queries: LogQueries) -> None:
        self._queries = queries
        self._sent = 0
        self._record_size = 1.0  # a running mean, in steps
        self._reading: _Reading | None = None
        self._refresh: asyncio.Future[None] | None = None
        self._asked_at = 0.0

    def note(self, steps: int, records: int) -> None:
        self._record_size += (steps / records - self._record_size) * (0.1 if self._sent else 1)
        self._sent += steps

    def steps(self) -> int | None:
        """Never waits: it has the next reading taken. None while Redis or the trainer is down."""
        waited = time.monotonic() - self._asked_at
        if self._refresh and not self._refresh.done():
            if waited > _SILENCE_SECONDS:
                return None
        elif waited > _REFRESH_SECONDS:
            self._asked_at = time.monotonic()
            self._refresh = asyncio.get_running_loop().run_in_executor(None, self._read)
        reading = self._reading
        return reading.steps + self._sent - reading.sent if reading else None

    def _read(self) -> None:
        sent = self._sent
        try:
            backlog = self._queries.trainer_backlog()
        except RedisError:
            backlog = None
        if backlog is None:
            self._reading = None
            return
        self._reading = _Reading(backlog.ready + round(backlog.unjoined_records * self._record_size), sent)
