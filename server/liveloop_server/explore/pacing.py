"""How much of a replica searches may have: two at a time, each for under a second a request."""

import secrets
import threading
import time
from collections.abc import Callable, Generator

from liveloop_core.errors import Overloaded
from liveloop_server.explore.query import Cursor
from liveloop_server.explore.searching import Page

SECONDS = 0.7
WAIT_SECONDS = 20.0  # for a turn
LEAST_STEPS = 64  # so that a small log is never answered in parts, however slow the machine

_AT_ONCE = 2
_MOST_UNFINISHED = 8
_KEPT_SECONDS = 60.0

Steps = Generator[None, None, Page]


class Pacer:
    """An unfinished search rests until it is asked for again, so one that is given up costs nothing."""

    def __init__(self) -> None:
        self._turns = threading.BoundedSemaphore(_AT_ONCE)
        self._lock = threading.Lock()
        self._unfinished: dict[str, tuple[Steps, float]] = {}  # with when each was left, oldest first

    def run(self, cursor: Cursor, begin: Callable[[], Steps]) -> Page | Cursor:
        """The page, or the cursor to ask for it again with. Another replica would begin anew."""
        if not self._turns.acquire(timeout=WAIT_SECONDS):
            raise Overloaded("this replica is busy with other searches; retry later")
        try:
            steps = self._resume(cursor) or begin()
            page = _advance(steps)
        finally:
            self._turns.release()
        if page is not None:
            return page
        again = cursor.model_copy(update={"search": cursor.search or secrets.token_hex(8)})
        with self._lock:
            self._unfinished[again.encode()] = steps, time.monotonic()
        return again

    def forget_abandoned(self) -> None:
        with self._lock:
            newest = list(self._unfinished.items())[-_MOST_UNFINISHED:]
            self._unfinished = {
                name: own for name, own in newest if own[1] > time.monotonic() - _KEPT_SECONDS
            }

    def _resume(self, cursor: Cursor) -> Steps | None:
        with self._lock:
            found = self._unfinished.pop(cursor.encode(), None)
        self.forget_abandoned()
        return found[0] if found else None


def _advance(steps: Steps) -> Page | None:
    deadline = time.monotonic() + SECONDS
    taken = 0
    while taken < LEAST_STEPS or time.monotonic() < deadline:
        try:
            next(steps)
        except StopIteration as end:
            page: Page = end.value
            return page
        taken += 1
    return None
