"""The returns of a sample of a control policy's episodes, read from the log. Blocks.

Episodes count in the order that they began. Otherwise the short ones would be seen first, and they are the
worst or the best.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from liveloop_core.config import PolicyConfig
from liveloop_core.gates.canary.outcomes import REWARD, Run
from liveloop_core.gates.decline.samples import Observation, group_of
from liveloop_core.gates.decline.sampling import Allowance, Tail, is_watched
from liveloop_core.log.finality import window_ms
from liveloop_core.log.records import readable_records
from liveloop_core.log.step_rows import step_rewards
from liveloop_core.log.steps import holds_steps, row_episodes, row_users
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_proto.v1.record_pb2 import Record

ROWS_PER_SECOND = 5000  # beyond them, it follows the episodes that it has, and then rests
_ROWS_AT_ONCE = 300_000
_ROWS_PER_ENTRY = 16  # what an entry costs by itself
_MAX_FOLLOWED = 4096
_ROUNDS = 64  # an episode has been left once the others have taken about so many steps without it


@dataclass(slots=True)
class _Followed:
    seen: Observation  # of its first step, less the reward
    heard_row: int = 0
    heard_ms: int = 0
    longest_gap: int = 0  # in rows of others, between two of its steps
    run: Run = field(default_factory=Run)


class Returns:
    def __init__(self, client: Redis, instance: str, config: PolicyConfig, since_ms: int) -> None:
        self._tail = Tail(client, Keys(instance).records, b"batch", since_ms)
        self._allowance = Allowance(ROWS_PER_SECOND, _ROWS_AT_ONCE)
        self._window_ms = window_ms(config.rewards)
        self._followed: OrderedDict[str, _Followed] = OrderedDict()
        self._rows = 0

    @property
    def is_behind(self) -> bool:
        return self._tail.is_behind

    def read(self, now_ms: int, *, is_urgent: bool) -> list[Observation]:
        """A comparison is urgent, since half of the traffic waits for its end."""
        may_follow_more = is_urgent or not self._allowance.is_spent
        if not may_follow_more and not self._followed:
            self._tail.skip(now_ms)
            return []
        for _, data in self._tail.read(now_ms):
            self._allowance.spend(_ROWS_PER_ENTRY)
            for record in filter(holds_steps, readable_records(data)):
                with suppress(ValueError, TypeError, KeyError):  # the join counts a damaged record
                    self._add(record, may_follow_more, now_ms)
        return list(self._close(now_ms))

    def _add(self, record: Record, may_follow_more: bool, now_ms: int) -> None:
        names = row_episodes(record)
        self._rows += len(names)
        self._allowance.spend(len(names))
        if not is_watched(record):
            return
        rows = zip(names, row_users(record), step_rewards(record), strict=True)
        for name, user, (step, reward, ends) in rows:
            followed = self._followed.get(name)
            if not followed:
                if step or not name or not may_follow_more or len(self._followed) >= _MAX_FOLLOWED:
                    continue
                comparison = record.assignment.comparison
                seen = Observation(0.0, group_of(user or name), record.version, record.created_ms, comparison)
                followed = self._followed[name] = _Followed(seen, self._rows)
            followed.longest_gap = max(followed.longest_gap, self._rows - followed.heard_row)
            followed.heard_row = self._rows
            followed.heard_ms = now_ms
            followed.run.add(step, reward, ends)

    def _close(self, now_ms: int) -> Iterator[Observation]:
        while self._followed:
            followed = next(iter(self._followed.values()))
            gap = followed.longest_gap or len(self._followed)
            is_left = self._rows - followed.heard_row > _ROUNDS * gap
            if not (followed.run.has_ended or is_left or now_ms - followed.heard_ms > self._window_ms):
                return
            self._followed.popitem(last=False)
            total = followed.run.metrics().get(REWARD)
            if total is not None:
                yield followed.seen._replace(reward=total)
