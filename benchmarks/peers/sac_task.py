"""What both sides of the SAC benchmark share: the task, and how a policy is judged."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

ENV = "Pendulum-v1"
GOAL = -200.0
MAX_STEPS = 10_000
JUDGED_EVERY = 250  # steps
EPISODES = 20
JUDGING_SEED = 10**6


def mean_return(act: Callable[[Any], Any]) -> float:
    """From the same starts every time. `act` takes all the episodes' observations at once."""
    envs = gymnasium.make_vec(ENV, EPISODES, "sync")
    observations, _ = envs.reset(seed=JUDGING_SEED)
    returns = np.zeros(EPISODES)
    is_over = False
    while not is_over:
        observations, rewards, _, truncated, _ = envs.step(act(observations))
        returns += rewards
        is_over = truncated.all()
    envs.close()
    return float(returns.mean())
