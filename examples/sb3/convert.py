"""Carry a Stable-Baselines3 PPO policy over to liveloop.

    python examples/sb3/convert.py model.zip hopper --env Hopper-v5 --statistics vecnormalize.pkl
    liveloop up hopper/liveloop.toml

Both of its inputs hold pickles, so run it only on files that you trust. liveloop reads only what it writes.
"""

import argparse
import json
import pickle
import runpy
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from safetensors.torch import save_file
from stable_baselines3 import PPO
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

NETS = Path(__file__).with_name("nets.py")
CONFIG = """\
[policies.imported]
kind = "control"
env = {env}
network = "nets.py:Actor"
weights = "actor.safetensors"
train.discount = {discount}  # as at home: under a shorter horizon it would trade its future away
"""


def convert(model: PPO, statistics: VecNormalize | None, env: str, folder: Path) -> None:
    policy = model.policy
    is_plain = isinstance(policy.pi_features_extractor, FlattenExtractor) and not model.use_sde
    has_numbers = isinstance(model.observation_space, Box) and not is_image_space(model.observation_space)
    if not (is_plain and has_numbers and isinstance(model.action_space, Box | Discrete | MultiDiscrete)):
        raise SystemExit("this converts an MlpPolicy that reads a Box of numbers, without gSDE")

    with gymnasium.make(env) as made:  # a wrapper that rescaled the actions would go unnoticed
        if (made.observation_space.shape, made.action_space) != (
            model.observation_space.shape,
            model.action_space,
        ):
            raise SystemExit(
                f"the model reads {model.observation_space} and acts in {model.action_space}, and {env} has "
                f"{made.observation_space} and {made.action_space}. Was it trained behind a wrapper?"
            )

    hidden = policy.mlp_extractor.policy_net
    is_normalised = statistics is not None and statistics.norm_obs
    layers = {
        "widths": [layer.out_features for layer in hidden[::2]],
        "activation": policy.activation_fn.__name__,
        "clip": float(statistics.clip_obs) if is_normalised else None,
    }
    actor = runpy.run_path(str(NETS))["Actor"](model.observation_space, model.action_space, layers)
    actor.hidden.load_state_dict(hidden.state_dict())
    actor.output.load_state_dict(policy.action_net.state_dict())
    with torch.no_grad():
        if actor.log_std is not None:
            actor.log_std.copy_(policy.log_std)
        if is_normalised:
            actor.mean.copy_(torch.tensor(statistics.obs_rms.mean).flatten())
            actor.deviation.copy_(
                torch.tensor(np.sqrt(statistics.obs_rms.var + statistics.epsilon)).flatten()
            )

    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise SystemExit(f"{folder} is not empty: give a new or empty folder")
    save_file(actor.state_dict(), folder / "actor.safetensors")
    shutil.copy(NETS, folder)
    (folder / "actor.json").write_text(json.dumps(layers), encoding="utf-8")
    (folder / "liveloop.toml").write_text(
        CONFIG.format(env=json.dumps(env), discount=float(model.gamma)), encoding="utf-8"
    )


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="what model.save() wrote")
    parser.add_argument("folder", type=Path, help="new or empty")
    parser.add_argument("--env", required=True, help="its Gymnasium id")
    # A policy whose statistics were forgotten would load, and act wildly.
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--statistics", type=Path, help="what VecNormalize.save() wrote")
    given.add_argument("--no-statistics", action="store_true", help="it was trained without VecNormalize")
    arguments = parser.parse_args(words)
    statistics = pickle.loads(arguments.statistics.read_bytes()) if arguments.statistics else None
    convert(PPO.load(arguments.model, device="cpu"), statistics, arguments.env, arguments.folder)


if __name__ == "__main__":
    main()
