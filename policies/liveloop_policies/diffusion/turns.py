"""Sharing one model among threads, a step at a time, so that a long job delays a short one only a little."""

import threading
from collections import deque


class Turns:
    """A lock that is handed on in order of arrival. Work that can wait gets it only if no other wants it."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._is_taken = False
        self._waiting: tuple[deque[threading.Event], deque[threading.Event]] = deque(), deque()

    def take(self, can_wait: bool = False) -> None:
        with self._guard:
            if not self._is_taken:
                self._is_taken = True
                return
            self._waiting[can_wait].append(turn := threading.Event())
        turn.wait()

    def give_up(self) -> None:
        with self._guard:
            self._hand_on()

    def let_others_go(self, can_wait: bool = False) -> None:
        """Returns with the turn held again."""
        with self._guard:
            self._waiting[can_wait].append(turn := threading.Event())
            self._hand_on()
        turn.wait()

    def _hand_on(self) -> None:
        if queue := self._waiting[False] or self._waiting[True]:
            queue.popleft().set()
        else:
            self._is_taken = False
