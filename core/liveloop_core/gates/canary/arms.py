"""Which version a request is assigned to. Every replica draws the same for a user or an episode."""

import hashlib
import random
from dataclasses import dataclass
from typing import NamedTuple

from liveloop_proto.v1.record_pb2 import Assignment

LIVE = "live"
CANARY = "canary"
HOLDBACK = "holdback"
EARLIER = "earlier"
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
    comparison: int = 0

    def assignment(self, explore_probability: float) -> Assignment:
        return Assignment(
            arm=self.name,
            arm_probability=self.probability,
            explore_probability=explore_probability,
            trial=self.trial,
            comparison=self.comparison,
        )


@dataclass(frozen=True)
class Split:
    """What is served beside the live version."""

    policy: str
    holdback: float = 0.0
    trial: int = 0
    candidate: int = 0
    share: float = 0.0
    comparison: int = 0
    earlier: int = 0  # the version that the live one is compared with
    takes_turns: bool = False  # the two are not held at once: each is the live one in turn

    @property
    def versions(self) -> set[int]:
        is_halved = self.comparison and not self.takes_turns
        arms = ((0, self.holdback), (self.candidate, self.share), (self.earlier, is_halved))
        return {version for version, is_served in arms if is_served}

    def assign(self, unit: str, live: int, episode_id: str = "") -> Arm:
        """The holdback is always the same units. Each trial draws anew, so that nobody bears every risk."""
        if self.holdback and draw(f"{self.policy}:holdback", unit) < self.holdback:
            return Arm(HOLDBACK, 0, self.holdback)
        if self.share and draw(f"{self.policy}:trial:{self.trial}", unit) < self.share / (1 - self.holdback):
            return Arm(CANARY, self.candidate, self.share, self.trial)
        rest = 1 - self.holdback - self.share
        if not self.comparison:
            return Arm(LIVE, live, rest, self.trial)
        # By episode or request and not by user, so that a site with one user can be compared too.
        if self.takes_turns:
            is_earlier = live == self.earlier
        else:
            is_earlier = draw(f"{self.policy}:comparison:{self.comparison}", episode_id) < 0.5
        if is_earlier:
            return Arm(EARLIER, self.earlier, rest / 2, comparison=self.comparison)
        return Arm(LIVE, live, rest / 2, self.trial, self.comparison)
