"""What becomes of the steps of episodes. They are too many for a hash each, so it is noted in a stream."""

from collections.abc import Sequence
from dataclasses import dataclass

from liveloop_core.formats import decode, encode
from liveloop_core.log.fates import GREEDY, TRAINED, WAITING
from liveloop_core.log.ledger import fate_count
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import StepOutcomes

_ENTRIES_PER_READ = 256


class Outcomes:
    """Gathers what one write has to say. A step is named by its `attempt`."""

    def __init__(self) -> None:
        self.rewards: dict[int, float] = {}
        self.fates: dict[str, list[int]] = {}
        self.greedy = 0  # only counted, since such a step's row tells its fate

    def settle(self, attempts: Sequence[int], fate: str) -> None:
        if attempts:
            self.fates.setdefault(fate, []).extend(attempts)

    def enter(self, change: Change, keys: Keys, version: int | None = None) -> None:
        note = StepOutcomes(rewarded=self.rewards, rewards=self.rewards.values(), version=version)
        for fate, attempts in self.fates.items():
            note.fates.add(fate=fate, attempts=attempts)
            change.add("HINCRBY", keys.counts, fate_count(fate), len(attempts))
        if self.greedy:
            change.add("HINCRBY", keys.counts, fate_count(GREEDY), self.greedy)
        if self.rewards or self.fates:
            change.add("XADD", keys.outcomes, "*", "outcomes", encode(note))


@dataclass
class Outcome:
    fate: str = WAITING
    reward: float | None = None
    trained_into: int | None = None


def find_outcome(client: Redis, keys: Keys, attempt: int, logged_ms: int, is_greedy: bool) -> Outcome:
    """Reads on from the time when the step was logged, until there is nothing more to learn of it."""
    outcome = Outcome(GREEDY if is_greedy else WAITING)
    start = b"%d" % logged_ms
    while entries := client.xrange(keys.outcomes, start, count=_ENTRIES_PER_READ):
        start = b"(" + entries[-1][0]
        for _, fields in entries:
            if attempt.to_bytes(8, "little") not in fields[b"outcomes"]:
                continue
            note = decode(StepOutcomes, fields[b"outcomes"])
            outcome.reward = dict(zip(note.rewarded, note.rewards, strict=True)).get(attempt, outcome.reward)
            outcome.fate = next((each.fate for each in note.fates if attempt in each.attempts), outcome.fate)
            if outcome.fate == TRAINED:
                outcome.trained_into = note.version
            if outcome.fate != WAITING:
                return outcome
    return outcome
