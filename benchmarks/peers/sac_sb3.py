"""Stable-Baselines3's side of the SAC benchmark: its defaults."""

import math

import torch
from stable_baselines3 import SAC

from benchmarks.peers import sac_task as task


def steps_to_goal(seed: int) -> float:
    torch.set_num_threads(1)
    model = SAC("MlpPolicy", task.ENV, seed=1000 * seed, device="cpu")
    while model.num_timesteps < task.MAX_STEPS:
        model.learn(task.JUDGED_EVERY, reset_num_timesteps=False)
        judged = task.mean_return(lambda observations: model.predict(observations, deterministic=True)[0])
        print(f"  Stable-Baselines3, seed {seed}: {judged:.0f} after {model.num_timesteps} steps", flush=True)
        if judged >= task.GOAL:
            return model.num_timesteps
    return math.inf
