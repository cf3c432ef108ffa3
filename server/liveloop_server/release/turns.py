"""Taking turns at swaps that pause a replica, so that most of a fleet serves on."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import LeaseLost, RedisError
from liveloop_core.redis.lease import Lease, swap_turn
from liveloop_core.versions.replicas import DEAD_AFTER_MS, Replicas

REPLICAS_PER_TURN = 4  # one in so many may pause at once, and always one
PATIENCE_SECONDS = 90.0  # a replica that hangs in its turn must not keep the others on an old version
_POLL_SECONDS = 0.02


class Turns:
    def __init__(self, client: Redis, instance: str, replica_id: str) -> None:
        self._client = client
        self._instance = instance
        self._id = replica_id
        self._replicas = Replicas(client, instance)
        self._held: Lease | None = None

    @contextmanager
    def taken(self) -> Iterator[None]:
        with suppress(RedisError):  # with no way to agree, swapping is better than not
            self._wait()
        try:
            yield
        finally:
            turn = self._held
            self._held = None
            if turn:
                turn.give_up()

    def renew(self) -> None:
        """With each heartbeat."""
        turn = self._held
        if turn:
            with suppress(LeaseLost):  # a swap that has begun goes on
                turn.renew()

    def _wait(self) -> None:
        holders: list[str] = []
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            turns = self._turns()
            for turn in turns:
                if turn.acquire():
                    self._held = turn
                    return
            current = [turn.holder() for turn in turns]
            if current != holders:  # the queue moves, so no replica hangs
                holders = current
                deadline = time.monotonic() + PATIENCE_SECONDS
            time.sleep(_POLL_SECONDS)

    def _turns(self) -> list[Lease]:
        count = max(1, len(self._replicas.live()) // REPLICAS_PER_TURN)
        roles = [swap_turn(number, DEAD_AFTER_MS) for number in range(count)]
        return [Lease(self._client, self._instance, role, token=self._id) for role in roles]
