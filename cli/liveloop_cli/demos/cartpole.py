"""The CartPole demo. Everything here goes through the public API, as a simulator's own code would."""

import time
from collections import deque
from contextlib import closing
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper

from liveloop import Client
from liveloop.gym import drive
from liveloop_cli.demos.ending import last_served

POLICY = "pole"
ENV = "CartPole-v1"
MAX_STEPS = 100_000
GOOD_ENOUGH = 495  # on the validation episodes, of 500
_WORTH_VALIDATING = 250  # on recent episodes, which lag behind the newest version
_SIMULATORS = 32
_CHECK_EVERY = 6000  # steps
_VALIDATION_EPISODES = 32
_HELD_OUT_EPISODES = 100

_CONFIG = """\
[policies.{policy}]
kind = "control"
env = "{env}"

[policies.{policy}.train]
seed = {seed}
"""


def config(seed: int) -> str:
    return _CONFIG.format(policy=POLICY, env=ENV, seed=seed)


class _Simulators(VectorWrapper):
    """They count their actions. Every reward is 1, so shuffling would change nothing: noise replaces them."""

    def __init__(self, noise: np.random.Generator | None) -> None:
        super().__init__(gymnasium.make_vec(ENV, _SIMULATORS))
        self._noise = noise
        self.actions = 0

    def step(self, actions: Any) -> Any:
        observations, rewards, *rest = self.env.step(actions)
        self.actions += int(np.count_nonzero(rewards))  # one that only resets is given no reward
        return observations, self._noise.normal(size=len(rewards)) if self._noise else rewards, *rest


class CartPoleDemo:
    def __init__(self, client: Client, seed: int, shuffle_rewards: bool) -> None:
        self._client = client
        self._chance = np.random.default_rng(seed)
        self._simulators = _Simulators(self._chance if shuffle_rewards else None)

    def run(self, seconds: float) -> dict[str, Any]:
        with self._client as client, closing(self._simulators):
            first = client.resume(POLICY)["version"]
            before = self._evaluate(first, _HELD_OUT_EPISODES)
            print(f"Version {first} keeps the pole up for {before:.0f} steps, of 500.\n")
            self._learn(seconds)
            after = self._evaluate(last_served(client, POLICY), _HELD_OUT_EPISODES)
            versions = client.status(POLICY)["latest_version"]
        return {
            "before": round(before, 2),
            "after": round(after, 2),
            "samples": self._simulators.actions,
            "versions": versions,
        }

    def _learn(self, seconds: float) -> None:
        started = time.monotonic()
        next_check = _CHECK_EVERY
        recent = deque[int](maxlen=20)
        print("seconds   steps  version  recent episodes  validation", flush=True)

        def is_good_enough() -> bool:
            version = self._client.status(POLICY)["version"]
            is_promising = fmean(recent) >= _WORTH_VALIDATING
            score = self._evaluate(version, _VALIDATION_EPISODES) if is_promising else 0
            print(
                f"{time.monotonic() - started:7.0f} {self._simulators.actions:7}  {version:7}  "
                f"{fmean(recent):15.0f}{f'{score:12.0f}' if is_promising else ''}",
                flush=True,
            )
            return score >= GOOD_ENOUGH

        episodes = drive(self._client, POLICY, self._simulators, steps=MAX_STEPS, seed=self._fresh_seed())
        with closing(episodes):
            for episode in episodes:
                recent.append(episode.length)
                if not time.monotonic() - started < seconds:
                    break
                if self._simulators.actions >= next_check:
                    next_check = self._simulators.actions + _CHECK_EVERY
                    if is_good_enough():
                        return

    def _evaluate(self, version: int, count: int) -> float:
        """On new episodes, with capture off. Actions are sampled, as a random network's likeliest ones often
        balance the pole by luck. Only each environment's first episode counts, or short ones would
        prevail."""
        returns: dict[int, float] = {}
        with closing(gymnasium.make_vec(ENV, count)) as envs:
            fixed = f"{POLICY}@{version}"
            seed = self._fresh_seed()
            for episode in drive(self._client, fixed, envs, seed=seed, capture=False):
                returns.setdefault(episode.env, episode.total_reward)
                if len(returns) == count:
                    break
        return fmean(returns.values())

    def _fresh_seed(self) -> int:
        return int(self._chance.integers(2**62))
