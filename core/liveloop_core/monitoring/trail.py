"""Copies of the books at short intervals, from which the diagnosis tells where the traffic last changed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from liveloop_core.formats import decode
from liveloop_core.log.dead_letters import UNREADABLE
from liveloop_core.log.fates import LIMITED, NO_SIGNAL, OUTRUN, TRAINED
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ledger import fate_count
from liveloop_core.monitoring.stored import read_field, write_field
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import RECORDS_GROUP, Keys
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import Reward

# What can become of an answer once it has been ready for a batch.
_BATCH_FATES = (TRAINED, NO_SIGNAL, LIMITED, OUTRUN, "stale", "rejected", "parity_failed", "off_policy")
BATCHED = tuple(map(fate_count, (*_BATCH_FATES, "audit_only", "evicted")))
QUEUED = ("ready", *BATCHED)
REQUESTS = "requests"  # beside the books' own counts: the records that the join has read

MAX_MARKS = 40
_STEP = 8  # entries in the books between two marks, at least
_LAG_MS = 2000  # for so long a join that is behind keeps a mark from being made
_DELAYS_READ = 256
_FIELD = "trail"


class Mark(NamedTuple):
    time_ms: int
    counts: dict[str, int]

    @property
    def activity(self) -> int:
        """How much has been entered in the books."""
        kinds = ("logged", TRAINED, "dropped:", "rewards:")
        return sum(count for name, count in self.counts.items() if name.startswith(kinds))


class Rise(NamedTuple):
    """Of a count, when it was last seen to grow."""

    total: int = 0
    logged: int = 0  # by then


@dataclass
class Trail:
    marks: list[Mark] = field(default_factory=list)  # oldest first, and the further apart the older
    rewarded: Rise = field(default_factory=Rise)
    queued: Rise = field(default_factory=Rise)

    @classmethod
    def read(cls, client: Redis, instance: str) -> Self:
        fields = read_field(client, Keys(instance), _FIELD)
        if not fields:
            return cls()
        marks = [Mark(*mark) for mark in fields["marks"]]
        return cls(marks, Rise(*fields["rewarded"]), Rise(*fields["queued"]))

    def write(self, change: Change, keys: Keys) -> None:
        write_field(change, keys, _FIELD, vars(self))

    def follow(self, now: Mark, is_joined: bool) -> bool:
        """Says whether there is anything new to store.

        An answer is logged before the join gives it a fate. Until then it would look like a sound one.
        """
        counts = Counter(now.counts)
        before = (self.rewarded, self.queued)
        if counts["rewards:accepted"] != self.rewarded.total:
            self.rewarded = Rise(counts["rewards:accepted"], counts["logged"])
        queued = sum(counts[name] for name in QUEUED)
        if queued != self.queued.total:
            self.queued = Rise(queued, counts["logged"])

        last = self.marks[-1] if self.marks else Mark(0, {})
        is_due = is_joined or now.time_ms - last.time_ms > _LAG_MS
        if not is_due or now.activity - last.activity < _STEP:
            return before != (self.rewarded, self.queued)
        self.marks.append(now)
        if len(self.marks) > MAX_MARKS:
            self._thin()
        return True

    def _thin(self) -> None:
        """Drop the mark whose neighbours are closest together, for their age."""
        places = [mark.activity for mark in self.marks]

        def gap(at: int) -> float:
            return (places[at + 1] - places[at - 1]) / (places[-1] - places[at])

        del self.marks[min(range(1, len(places) - 1), key=gap)]


def read_join(client: Redis, instance: str) -> tuple[int, bool]:
    """How many records the join has read, as far as Redis can tell, and whether it has finished with all."""
    (groups,) = (
        client.pipeline(transaction=False).xinfo_groups(Keys(instance).records).execute(raise_on_error=False)
    )
    for group in groups if isinstance(groups, list) else ():  # an error until there is a stream
        if group["name"] == RECORDS_GROUP.encode():
            return group.get("entries-read") or 0, not (group.get("lag") or group["pending"])
    return 0, True


def longest_delay_ms(client: Redis, instance: str) -> int | None:
    """From a request to its reward, among the newest. None if there are none, or one names no request."""
    delays = []
    for _, fields in client.xrevrange(Keys(instance).rewards, count=_DELAYS_READ):
        try:
            reward = decode(Reward, fields.get(b"reward", b""))
        except UNREADABLE:
            continue
        inference = InferenceId.parse(reward.inference_id)
        if inference is None:
            return None
        delays.append(reward.received_us // 1000 - inference.created_ms)
    return max(delays, default=None)
