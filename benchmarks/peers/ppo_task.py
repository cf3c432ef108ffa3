"""What both sides of the PPO benchmark share: the environments, their budgets, and how a policy is judged."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np

STEPS = {"Pendulum-v1": 100_000, "LunarLander-v3": 150_000, "Hopper-v5": 150_000, "HalfCheetah-v5": 150_000}
EPISODES = 20
JUDGING_SEED = 10**6


def mean_return(env: str, act: Callable[[Any], Any]) -> float:
    """Over the first episode of each of EPISODES environments. `act` takes all their observations at once."""
    envs = gymnasium.make_vec(env, EPISODES, "sync")
    observations, _ = envs.reset(seed=JUDGING_SEED)
    returns = np.zeros(EPISODES)
    is_playing = np.ones(EPISODES, bool)
    while is_playing.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        returns += rewards * is_playing
        is_playing &= ~(terminated | truncated)
    envs.close()
    return fmean(returns)
