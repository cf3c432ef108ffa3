"""A client that sends each command to the primary of its instance, once.

redis-py's own Cluster client repeats commands, cannot be made while the Cluster is down, and raises errors
that are no RedisError. Here a command that meets a fail-over fails, and the next finds the new primary.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis import exceptions
from redis.client import Pipeline, PubSub

from liveloop_core.redis.primaries import Primaries

_KEY_PREFIX = "liveloop:"
_WRONG_SERVER = (
    exceptions.AskError,  # and MOVED
    exceptions.ClusterDownError,
    exceptions.ConnectionError,
    exceptions.ReadOnlyError,
    exceptions.TimeoutError,
    exceptions.TryAgainError,
)


class _Turn(threading.local):
    slot = 0


class RoutedRedis(redis.Redis):
    """A command's first key, channel or pattern decides. One with none goes where the thread's last went."""

    wait_replicas = 0

    def __init__(self, primaries: Primaries) -> None:
        self.primaries = primaries
        self._turn = _Turn()
        super().__init__(connection_pool=primaries.url.pool())  # only its encoder is used

    def execute_command(self, *args: Any, **options: Any) -> Any:
        with self.primary(self.slot_of(args)) as primary:
            return primary.execute_command(*args, **options)

    def pipeline(self, transaction: bool = True, shard_hint: Any = None) -> Pipeline:
        return _RoutedPipeline(self, transaction)

    def pubsub(self, **options: Any) -> PubSub:
        return _RoutedPubSub(self, **options)

    def close(self) -> None:
        self.primaries.close()

    def __del__(self) -> None:
        """Pools close their own connections, and a finaliser must not wait for a lock."""

    def turn_to(self, key: str) -> None:
        self._turn.slot = self.primaries.slot_of(key)

    def slot_of(self, command: Sequence[Any]) -> int | None:
        for argument in command:
            if isinstance(argument, bytes) and argument.startswith(_KEY_PREFIX.encode()):
                return self.primaries.slot_of(argument.decode(errors="replace"))
            if isinstance(argument, str) and argument.startswith(_KEY_PREFIX):
                return self.primaries.slot_of(argument)
        return None

    @contextmanager
    def primary(self, slot: int | None) -> Iterator[Any]:
        if slot is not None:
            self._turn.slot = slot
        try:
            yield self.primaries.of(self._turn.slot)
        except _WRONG_SERVER:
            self.primaries.doubt()
            raise


class _RoutedPipeline(Pipeline):
    """One pipeline for each slot, so that in a Cluster a transaction is atomic for each instance."""

    def __init__(self, client: RoutedRedis, transaction: bool) -> None:
        super().__init__(client.connection_pool, client.response_callbacks, transaction, None)
        self._client = client

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        replies: dict[int, Any] = {}
        try:
            for slot, places in self._places_by_slot().items():
                with self._client.primary(slot) as primary:
                    part = primary.pipeline(self.transaction)
                    part.command_stack = [self.command_stack[at] for at in places]
                    part.scripts = self.scripts
                    for at, reply in zip(places, part.execute(raise_on_error), strict=True):
                        if isinstance(reply, _WRONG_SERVER):  # never to be taken for a missing key's error
                            raise reply
                        replies[at] = reply
        finally:
            self.reset()
        return [replies[at] for at in range(len(replies))]

    def immediate_execute_command(self, *args: Any, **options: Any) -> Any:
        raise exceptions.DataError("WATCH is not routed: guard a Change instead")

    def _places_by_slot(self) -> dict[int | None, list[int]]:
        """A command without a key goes with the one before it, or with the first that has one."""
        slots = [self._client.slot_of(command) for command, _ in self.command_stack]
        current = next((slot for slot in slots if slot is not None), None)
        places: dict[int | None, list[int]] = {}
        for at, slot in enumerate(slots):
            current = current if slot is None else slot
            places.setdefault(current, []).append(at)
        return places


class _RoutedPubSub(PubSub):
    """At the primary of its first channel, to which a Cluster passes on what is published elsewhere."""

    def __init__(self, client: RoutedRedis, **options: Any) -> None:
        super().__init__(client.connection_pool, **options)
        self._client = client

    def execute_command(self, *args: Any) -> None:
        with self._client.primary(self._client.slot_of(args)) as primary:
            if self.connection is None:
                self.connection_pool = primary.connection_pool
            super().execute_command(*args)
