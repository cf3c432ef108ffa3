"""Taking turns at swaps that pause a replica, so that most of a fleet serves on."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis import RedisError

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.locks import LapsingLock
from liveloop_core.versions.replicas import DEAD_AFTER_MS, Replicas

REPLICAS_PER_TURN = 4  # one in so many may pause at once, and always one
PATIENCE_SECONDS = 90.0  # a replica that hangs in its turn must not keep the others on an old version
_POLL_SECONDS = 0.02


class Turns:
    def __init__(self, client: Redis, instance: str, replica_id: str) -> None:
        self._client, self._keys, self._id = client, Keys(instance), replica_id
        self._replicas = Replicas(client, instance)
        self._held: LapsingLock | None = None

    @contextmanager
    def taken(self) -> Iterator[None]:
        with suppress(RedisError):  # with no way to agree, swapping is better than not
            self._wait()
        try:
            yield
        finally:
            turn, self._held = self._held, None
            if turn:
                with suppress(RedisError):
                    turn.give_up(self._id)

    def renew(self) -> None:
        """With each heartbeat."""
        if turn := self._held:
            turn.renew(self._id)

    def _wait(self) -> None:
        holders: list[str] = []
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            turns = self._turns()
            for turn in turns:
                if turn.take(self._id):
                    self._held = turn
                    return
            if holders != (holders := [turn.holder() for turn in turns]):
                deadline = time.monotonic() + PATIENCE_SECONDS
            time.sleep(_POLL_SECONDS)

    def _turns(self) -> list[LapsingLock]:
        keys = map(self._keys.turn, range(max(1, len(self._replicas.live()) // REPLICAS_PER_TURN)))
        return [LapsingLock(self._client, self._keys, key, DEAD_AFTER_MS) for key in keys]
