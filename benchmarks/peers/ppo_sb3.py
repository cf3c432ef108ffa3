"""Stable-Baselines3's side of the PPO benchmark."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.peers import ppo_task as task
from benchmarks.peers.pairs import Figures


class Setup(NamedTuple):
    settings: dict[str, Any]
    environments: int = 1
    is_normalised: bool = False


_WIDE = {"net_arch": [256, 256], "activation_fn": torch.nn.ReLU, "ortho_init": False, "log_std_init": -2}
# RL Baselines3 Zoo's. All but Pendulum's were tuned for a million steps.
ZOO = {
    "Pendulum-v1": Setup(
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}, 4
    ),
    "LunarLander-v3": Setup(
        {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}, 16
    ),
    "Hopper-v5": Setup(
        {"n_steps": 512, "batch_size": 32, "n_epochs": 5, "gamma": 0.999, "gae_lambda": 0.99}
        | {"learning_rate": 9.80828e-5, "ent_coef": 0.00229519, "vf_coef": 0.835671, "max_grad_norm": 0.7}
        | {"policy_kwargs": _WIDE},
        is_normalised=True,
    ),
    "HalfCheetah-v5": Setup(
        {"n_steps": 512, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.92, "clip_range": 0.1}
        | {"learning_rate": 2.0633e-5, "ent_coef": 0.000401762, "vf_coef": 0.58096, "max_grad_norm": 0.8}
        | {"policy_kwargs": _WIDE},
        is_normalised=True,
    ),
}


def train(env: str, seed: int, is_tuned: bool, save_to: Path | None = None) -> Figures:
    """It ends the rollout in which its budget runs out, so it takes a few steps more."""
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)  # faster, with the same numbers
    setup = ZOO[env] if is_tuned else Setup({})
    envs = make_vec_env(env, setup.environments)
    if setup.is_normalised:
        envs = VecNormalize(envs, gamma=setup.settings["gamma"])
    model = PPO("MlpPolicy", envs, seed=1000 * seed, device="cpu", **setup.settings)
    started = time.monotonic()
    model.learn(task.STEPS[env])
    seconds = time.monotonic() - started
    if save_to:
        model.save(save_to / "model.zip")
        if setup.is_normalised:
            envs.save(save_to / "statistics.pkl")

    def judge(deterministic: bool) -> float:
        normalise = envs.normalize_obs if setup.is_normalised else lambda seen: seen
        return task.mean_return(
            env, lambda seen: model.predict(normalise(seen), None, None, deterministic)[0]
        )

    return {"greedy": judge(True), "sampled": judge(False), "steps": model.num_timesteps, "seconds": seconds}
