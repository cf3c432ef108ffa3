"""Keeping the rewards that the verdict rests on, for as long as one lease is held. Blocks."""

import math

from liveloop_core.gates.decline.answers import Answers
from liveloop_core.gates.decline.samples import Observation
from liveloop_core.gates.lift.earnings import MAX_REWARDS, Earnings
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_server.policy import Policy

_WRITE_MS = 1000  # between two writes


class EarningsKeeper:
    def __init__(self, policy: Policy, lease: Lease) -> None:
        self._registry = policy.registry
        self._lease = lease
        self._earnings = Earnings.read(policy.client, policy.name)
        self._has_news = False
        self._written_ms = 0

    @property
    def silence(self) -> float | None:
        return self._earnings.silence

    def add(self, observations: list[Observation], latest: int, now_ms: int) -> None:
        """`latest` is the newest version."""
        self._has_news |= bool(observations) or latest > self._earnings.known
        self._earnings.catch_up(self._registry, latest)
        for seen in _finite(observations):
            self._earnings.add(seen)
        if self._has_news and now_ms >= self._written_ms + _WRITE_MS:
            change = Change()
            self._earnings.write(change, self._lease.keys)
            self._lease.apply(change)
            self._has_news = False
            self._written_ms = now_ms

    def measure_anew(self, silence: float | None, log: Answers, until_ms: int) -> None:
        """Feedback shows itself to have one side only once the base model is gone, so its log is read again.

        The reader's allowance alone would not bound that, as it refills while large entries are read.
        """
        past = log.read(until_ms)
        while log.is_behind and len(past) < 2 * MAX_REWARDS:
            past += log.read(until_ms)
        self._earnings.measure_anew(silence, _finite(past + log.close_episodes()))
        self._has_news = True


def _finite(observations: list[Observation]) -> list[Observation]:
    return [seen for seen in observations if math.isfinite(seen.reward)]
