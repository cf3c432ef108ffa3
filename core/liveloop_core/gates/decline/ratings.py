"""What the ratings of an episode's turns come to.

Thumbs are averaged, or a longer chat would look better. An agent's costs and its result are added up, or a
longer run would look worse. They are told apart as in training: costs are small beside the results.
"""

from dataclasses import dataclass, field

from liveloop_proto.v1.record_pb2 import Record

MAX_RATINGS = 64  # of an episode: its last ones, since a result comes last


@dataclass(slots=True)
class Ratings:
    """Of one episode."""

    by_turn: dict[tuple[int, int, str], float] = field(default_factory=dict)
    silent_turns: int = 0  # counted only where silence has a value

    def add(self, turn: Record, rating: float) -> None:
        self.by_turn[turn.context.step, turn.created_ms, turn.id] = rating
        if len(self.by_turn) > MAX_RATINGS:
            del self.by_turn[min(self.by_turn)]


@dataclass
class RatingSizes:
    """The largest that any episode has had."""

    early: float = 0.0
    last: float = 0.0

    def combine(self, ratings: Ratings, silence: float) -> float:
        """There must be at least one rating."""
        values = [ratings.by_turn[turn] for turn in sorted(ratings.by_turn)]
        self.early = max([self.early, *map(abs, values[:-1])])
        self.last = max(self.last, abs(values[-1]))
        if self.early < self.last / 2:
            return sum(values)
        return (sum(values) + silence * ratings.silent_turns) / (len(values) + ratings.silent_turns)
