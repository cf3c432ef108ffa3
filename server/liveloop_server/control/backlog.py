"""How far the trainer is behind: a hint by which a simulator can pace itself."""

import asyncio
import time
from typing import NamedTuple

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import RedisError
from liveloop_core.redis.keys import RECORDS_GROUP, Keys

_REFRESH_SECONDS = 0.025
_SILENCE_SECONDS = 1.0


class _Reading(NamedTuple):
    steps: int
    sent: int  # what this replica had logged when it was taken


class Backlog:
    """Steps that wait only for the trainer. Those that wait for a reward, or for their episode to go on, are
    left out: a caller that paused for them would never start again."""

    def __init__(self, client: Redis, instance: str) -> None:
        self._client, self._keys = client, Keys(instance)
        self._sent, self._record_size = 0, 1.0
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
        keys, sent = self._keys, self._sent
        try:
            pipeline = self._client.pipeline().exists(keys.lease).hget(keys.counts, "ready")
            is_training, ready, groups = pipeline.xinfo_groups(keys.records).execute(raise_on_error=False)
        except RedisError:
            is_training = False
        if not is_training:
            self._reading = None
            return
        unjoined = sum(
            (group.get("lag") or 0) + group["pending"]
            for group in (groups if isinstance(groups, list) else [])  # an error until there is a stream
            if group["name"] == RECORDS_GROUP.encode()
        )
        self._reading = _Reading(max(0, int(ready or 0)) + round(unjoined * self._record_size), sent)
