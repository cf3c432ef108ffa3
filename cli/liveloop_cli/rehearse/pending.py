"""Feedback on its way, on the simulated clock.

The server's clock is the real one, where an hour's window would take an hour, and a slow machine would see
less traffic in it than a fast one. So the config's `window`, `settle` and `missing` are applied here, and the
server is told of each reward at the simulated moment when it would have been final.
"""

import heapq
from dataclasses import dataclass, field

from liveloop import RewardItem
from liveloop_cli.rehearse.users import Visit
from liveloop_core.config import RewardsConfig


@dataclass(frozen=True, order=True)
class Outcome:
    """All that becomes of one answer."""

    final_at: float
    asked_at: float
    items: list[RewardItem] = field(compare=False)
    is_feedback: bool = field(compare=False)  # or else the value of silence


class Pending:
    def __init__(self, rewards: RewardsConfig) -> None:
        self._rewards = rewards
        self._heap: list[Outcome] = []
        self.too_late = 0

    def add(self, visit: Visit, answer_id: str, feedback: RewardItem) -> None:
        rewards = self._rewards
        if feedback and visit.delay > rewards.window:
            self.too_late += 1
            feedback = {}
        items = [feedback] if feedback else []
        if rewards.missing == "drop":
            wait = min(visit.delay + rewards.settle, rewards.window)
        else:
            wait = rewards.window  # for every answer, or quick feedback would be over-represented
            if "value" not in feedback:
                items.append({"value": rewards.missing})
        if items:
            named: list[RewardItem] = [{**item, "id": answer_id} for item in items]
            heapq.heappush(self._heap, Outcome(visit.time + wait, visit.time, named, bool(feedback)))

    def take(self, now: float, most: int) -> list[Outcome]:
        """The oldest of those that are final by `now`."""
        due: list[Outcome] = []
        while self._heap and self._heap[0].final_at <= now and len(due) < most:
            due.append(heapq.heappop(self._heap))
        return due
