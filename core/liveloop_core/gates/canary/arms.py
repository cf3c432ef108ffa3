"""Which version a request is assigned to. Every replica draws the same for a user or an episode."""

import hashlib
import random
from dataclasses import dataclass
from typing import NamedTuple

from liveloop_proto.v1.record_pb2 import Assignment

LIVE = "live"
CANARY = "canary"
HOLDBACK = "holdback"
FIXED = "fixed"


def draw(salt: str, key: str | None) -> float:
    """From 0 up to 1, and afresh each time where there is no key."""
    if not key:
        return random.random()
    return int.from_bytes(hashlib.blake2b(f"{salt}:{key}".encode(), digest_size=6).digest()) / 2**48


def unit_of(user: str, episode_id: str, sticky: str) -> str:
    """What keeps its arm. Empty for a request that stands alone."""
    if user and sticky == "user":
        return f"user:{user}"
    return episode_id and f"episode:{episode_id}"


class Arm(NamedTuple):
    name: str
    version: int
    probability: float = 1.0
    trial: int = 0

    def assignment(self, explore_probability: float) -> Assignment:
        return Assignment(
            arm=self.name,
            arm_probability=self.probability,
            explore_probability=explore_probability,
            trial=self.trial,
        )


@dataclass(frozen=True)
class Split:
    """What is served beside the live version."""

    policy: str
    holdback: float = 0.0
    trial: int = 0
    candidate: int = 0
    share: float = 0.0

    @property
    def versions(self) -> set[int]:
        return {version for version, share in ((0, self.holdback), (self.candidate, self.share)) if share}

    def assign(self, unit: str, live: int) -> Arm:
        """The holdback is always the same units. Each trial draws anew, so that nobody bears every risk."""
        if self.holdback and draw(f"{self.policy}:holdback", unit) < self.holdback:
            return Arm(HOLDBACK, 0, self.holdback)
        if self.share and draw(f"{self.policy}:trial:{self.trial}", unit) < self.share / (1 - self.holdback):
            return Arm(CANARY, self.candidate, self.share, self.trial)
        return Arm(LIVE, live, 1 - self.holdback - self.share, self.trial)
