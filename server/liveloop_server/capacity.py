"""An engine's running sequences. Extra samples borrow what requests leave, and give it back at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from liveloop_policies.interfaces import Rollout


class Capacity:
    """Used only on the event loop."""

    def __init__(self, size: int, is_shared: bool) -> None:
        """Unless it `is_shared`, extras run only while no request does."""
        self.is_shared = is_shared
        self._size, self._taken = size, 0
        self._lent: dict[asyncio.Task[Any], tuple[int, Rollout[Any]]] = {}  # oldest first

    def has_spare(self, count: int) -> bool:
        """Half is kept free, so that arrivals seldom have to throw extras' work away."""
        return (self.is_shared or not self._taken) and self._used + count <= max(self._size // 2, count)

    @contextmanager
    def taken(self, count: int) -> Iterator[None]:
        self._taken += count
        try:
            while self._lent and (self._used > self._size or not self.is_shared):
                self._evict_newest()
            yield
        finally:
            self._taken -= count

    @contextmanager
    def lent(self, count: int, rollout: Rollout[Any]) -> Iterator[None]:
        """To the current task, which is cancelled if a request needs the room."""
        task = asyncio.current_task()
        assert task
        self._lent[task] = count, rollout
        try:
            yield
        finally:
            self._lent.pop(task, None)

    def is_lent_to(self, task: asyncio.Task[Any]) -> bool:
        return task in self._lent

    def evict_extras(self) -> None:
        while self._lent:
            self._evict_newest()

    @property
    def _used(self) -> int:
        return self._taken + sum(count for count, _ in self._lent.values())

    def _evict_newest(self) -> None:
        task, (_, rollout) = self._lent.popitem()
        rollout.close()  # now, since the task only learns of it after the request has been submitted
        task.cancel()
