"""The states of episodes under way, which the client passes back so that its caller need not."""

import threading
from collections.abc import Sequence

from liveloop._types import Acted, Step

MAX_BYTES = 256 << 20  # beyond it, the episodes that have been silent longest are forgotten

_EPISODE_BYTES = 1024

States = dict[int, str]  # by the step that brings each


class Carried:
    """An episode whose steps have a `state` key, even None, is left to its caller."""

    def __init__(self) -> None:
        self._episodes: dict[tuple[str, str], States] = {}  # the longest silent first
        self._bytes, self._lock = 0, threading.Lock()

    def attach(self, policy: str, steps: Sequence[Step]) -> list[Step]:
        def with_state(step: Step) -> Step:
            if (place := _place(policy, step)) and "state" not in step:
                return {**step, "state": self._episodes.get(place[0], {}).get(place[1])}
            return step

        return [with_state(step) for step in steps]

    def keep(self, policy: str, steps: Sequence[Step], reply: Acted) -> Acted:
        with self._lock:
            for step, action in zip(steps, reply.steps, strict=True):
                if action.error or not (place := _place(policy, step)):
                    continue
                (key, number), before = place, self._forget(place[0])
                if action.state and "state" not in step:
                    # This step's own state stays, for a caller that asks for the step again.
                    own = {number: before[number]} if number in before else {}
                    self._episodes[key] = states = own | {number + 1: action.state}
                    self._bytes += _size(states)
            while self._bytes > MAX_BYTES:
                self._forget(next(iter(self._episodes)))
        return reply

    def _forget(self, key: tuple[str, str]) -> States:
        if states := self._episodes.pop(key, {}):
            self._bytes -= _size(states)
        return states


def _place(policy: str, step: Step) -> tuple[tuple[str, str], int] | None:
    """None for a lone step, and for one that the server will refuse."""
    try:
        episode_id, number = step["episode_id"], int(step["step"])
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        return None
    return ((policy.partition("@")[0], episode_id), number) if isinstance(episode_id, str) else None


def _size(states: States) -> int:
    return _EPISODE_BYTES + sum(map(len, states.values()))
