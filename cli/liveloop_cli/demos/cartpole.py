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

POLICY, ENV = "pole", "CartPole-v1"
MAX_STEPS = 100_000
GOOD_ENOUGH = 495  # on the validation episodes, of 500
_WORTH_VALIDATING = 250  # on recent episodes, which lag behind the newest version
_SIMULATORS = 32
_CHECK_EVERY = 6000  # steps
_VALIDATION_EPISODES, _HELD_OUT_EPISODES = 32, 100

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
        self._noise, self.actions = noise, 0

    def step(self, actions: Any) -> Any:
        observations, rewards, *rest = self.env.step(actions)
        self.actions += int(np.count_nonzero(rewards))  # one that only resets is given no reward
        return observations, self._noise.normal(size=len(rewards)) if self._noise else rewards, *rest


class CartPoleDemo:
    def __init__(self, url: str, key: str, seed: int, shuffle_rewards: bool) -> None:
        self._client = Client(url, api_key=key, admin_key=key, timeout=30)
        self._chance = np.random.default_rng(seed)
        self._simulators = _Simulators(self._chance if shuffle_rewards else None)
        self._validated: dict[int, float] = {}

    def run(self, seconds: float) -> dict[str, Any]:
        with self._client as client, closing(self._simulators):
            first = client.resume(POLICY)["version"]
            before = self._evaluate(first, _HELD_OUT_EPISODES)
            print(f"Version {first} keeps the pole up for {before:.0f} steps, of 500.\n")
            self._learn(seconds)
            best = max(self._validated, key=lambda version: (self._validated[version], version))
            print(f"\nVersion {best} did best on validation, so the server is pinned to it.\n", flush=True)
            versions = client.status(POLICY)["latest_version"]
            client.reload(POLICY, best)
            after = self._evaluate(best, _HELD_OUT_EPISODES)
        return {
            "before": round(before, 2),
            "after": round(after, 2),
            "samples": self._simulators.actions,
            "versions": versions,
        }

    def _learn(self, seconds: float) -> None:
        started, next_check, recent = time.monotonic(), _CHECK_EVERY, deque[int](maxlen=20)
        print("seconds   steps  version  recent episodes  validation", flush=True)

        def check(validate: bool) -> float:
            version, shown = self._client.status(POLICY)["version"], ""
            if validate:
                self._validated[version] = self._evaluate(version, _VALIDATION_EPISODES)
                shown = f"{self._validated[version]:12.0f}"
            elapsed, steps = time.monotonic() - started, self._simulators.actions
            print(f"{elapsed:7.0f} {steps:7}  {version:7}  {fmean(recent):15.0f}{shown}", flush=True)
            return self._validated.get(version, 0)

        episodes = drive(self._client, POLICY, self._simulators, steps=MAX_STEPS, seed=self._fresh_seed())
        with closing(episodes):
            for episode in episodes:
                recent.append(episode.length)
                if not time.monotonic() - started < seconds:
                    break
                if self._simulators.actions >= next_check:
                    next_check = self._simulators.actions + _CHECK_EVERY
                    if check(fmean(recent) >= _WORTH_VALIDATING) >= GOOD_ENOUGH:
                        return
        check(validate=True)

    def _evaluate(self, version: int, count: int) -> float:
        """On new episodes, with capture off. Actions are sampled, as a random network's likeliest ones often
        balance the pole by luck. Only each environment's first episode counts, or short ones would
        prevail."""
        returns: dict[int, float] = {}
        with closing(gymnasium.make_vec(ENV, count)) as envs:
            fixed, seed = f"{POLICY}@{version}", self._fresh_seed()
            for episode in drive(self._client, fixed, envs, seed=seed, capture=False):
                returns.setdefault(episode.env, episode.total_reward)
                if len(returns) == count:
                    break
        return fmean(returns.values())

    def _fresh_seed(self) -> int:
        return int(self._chance.integers(2**62))
