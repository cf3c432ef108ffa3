"""Sharing one model among threads, a step at a time, so that a long job delays a short one only a little."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from liveloop_policies.openmp import dismiss_helpers


class Ticket:
    """One thread's claim to turns."""

    def __init__(self, can_wait: bool) -> None:
        self.can_wait = can_wait
        self.granted = threading.Semaphore(0)


T = TypeVar("T", bound=Ticket)


class Turns(Generic[T]):
    """A lock that is handed on in order of arrival. Work that can wait gets it only if no other wants it."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._holder: T | None = None
        self._queues: dict[bool, deque[T]] = {False: deque(), True: deque()}  # by `can_wait`

    def enqueue(self, tickets: Sequence[T]) -> None:
        """With no turn between them. Each one's thread must `wait`, and then `give_up`."""
        with self._guard:
            for ticket in tickets:
                self._queues[ticket.can_wait].append(ticket)
            if self._holder is None:
                self._hand_on()

    def wait(self, ticket: T) -> None:
        if self._holder is not ticket:
            dismiss_helpers()  # or they would slow those of the thread that computes
        ticket.granted.acquire()

    def waiting(self, can_wait: bool) -> list[T]:
        """They stay in the queue for as long as the caller holds the turn."""
        with self._guard:
            return list(self._queues[can_wait])

    def go_last(self, ticket: T) -> None:
        """Returns with the turn held again."""
        with self._guard:
            self._queues[ticket.can_wait].append(ticket)
            self._hand_on()
        self.wait(ticket)

    def go_first(self, ticket: T, followers: Sequence[T]) -> None:
        """The same, but to the head of its queue, and with some that wait in it right behind."""
        with self._guard:
            queue = self._queues[ticket.can_wait]
            for follower in followers:
                queue.remove(follower)
            queue.extendleft(reversed([ticket, *followers]))
            self._hand_on()
        self.wait(ticket)

    def give_up(self) -> None:
        with self._guard:
            self._hand_on()
        dismiss_helpers()

    def _hand_on(self) -> None:
        queue = self._queues[False] or self._queues[True]
        self._holder = queue.popleft() if queue else None
        if self._holder:
            self._holder.granted.release()
