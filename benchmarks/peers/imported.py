"""A half-trained Hopper policy from Stable-Baselines3, carried over by examples/sb3 and trained on by `up`.

It must act as it did at home, never fall more than a tenth below its start, and end above it. Its start and
its end are the mean returns of the first and the last version, sampled, from the same 30 first states. Its
lowest is the lowest mean of 20 consecutive live episodes, in the order in which they began.
"""

import argparse
import json
import pickle
import runpy
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO

from benchmarks.peers import ppo_sb3
from benchmarks.peers.servers import POLICY, as_toml, liveloop_up, temporary_folder
from liveloop import Client
from liveloop.gym import drive
from tests.ports import reserved_port

ENV = "Hopper-v5"
STEPS = 64_000
ENVIRONMENTS = 16
JUDGED_EPISODES = 30
COMPARED_EPISODES = 3
WINDOW = 20
LONGEST_EPISODE = 1000
JUDGING_SEED = 10**6
CONVERT = Path(__file__).parents[2] / "examples/sb3/convert.py"

Watch = Callable[[np.ndarray, list[Any]], None]  # is shown each step's observations and the server's answers


def play(
    client: Client, version: int, episodes: int, is_greedy: bool, watch: Watch | None = None
) -> list[float]:
    """The returns of whole episodes, which are not logged."""
    envs = [gymnasium.make(ENV) for _ in range(episodes)]
    seen = {at: env.reset(seed=JUDGING_SEED + at)[0] for at, env in enumerate(envs)}
    returns = [0.0] * episodes
    while seen:
        steps = [{"observation": observation, "deterministic": is_greedy} for observation in seen.values()]
        answers = client.act(f"{POLICY}@{version}", steps, capture=False).steps
        if watch:
            watch(np.stack(list(seen.values())), answers)
        for at, answer in zip(list(seen), answers, strict=True):
            seen[at], reward, terminated, truncated, _ = envs[at].step(np.asarray(answer.action))
            returns[at] += float(reward)
            if terminated or truncated:
                del seen[at]
    return returns


def gaps_from_home(client: Client, home: Path) -> dict[str, float]:
    """The largest, over whole episodes. A clipped action is not the sample that its probability is of."""
    model = PPO.load(home / "model.zip", device="cpu")
    statistics = pickle.loads((home / "statistics.pkl").read_bytes())
    action_gaps: list[float] = []
    logprob_gaps: list[float] = []

    def compare_actions(observations: np.ndarray, answers: list[Any]) -> None:
        expected, _ = model.predict(statistics.normalize_obs(observations), deterministic=True)
        action_gaps.extend(np.abs(expected - [answer.action for answer in answers]).max(1))

    @torch.no_grad()
    def compare_logprobs(observations: np.ndarray, answers: list[Any]) -> None:
        actions = torch.tensor(np.array([answer.action for answer in answers]))
        distribution = model.policy.get_distribution(torch.tensor(statistics.normalize_obs(observations)))
        gaps = distribution.log_prob(actions) - torch.tensor([answer.logprob for answer in answers])
        logprob_gaps.extend(gaps[(actions.abs() < 1).all(1)].abs().tolist())

    play(client, 0, COMPARED_EPISODES, True, compare_actions)
    play(client, 0, COMPARED_EPISODES, False, compare_logprobs)
    return {
        "action gap": float(max(action_gaps)),
        "actions compared": len(action_gaps),
        "logprob gap": max(logprob_gaps),
        "logprobs compared": len(logprob_gaps),
    }


def live_returns(client: Client, seed: int) -> list[float]:
    """In the order in which they began. Of those that began too late to be sure of ending, none counts."""
    clocks = [0] * ENVIRONMENTS
    begun = []
    envs = gymnasium.make_vec(ENV, ENVIRONMENTS, "sync")
    for episode in drive(client, POLICY, envs, steps=STEPS, seed=1000 * seed):
        begun.append((clocks[episode.env], episode.env, episode.total_reward))
        clocks[episode.env] += episode.length + 1
    return [total for clock, _, total in sorted(begun) if clock < STEPS // ENVIRONMENTS - LONGEST_EPISODE]


def half_trained(seed: int, folder: Path) -> Path:
    """The folder of the Zoo's policy after 150,000 of its million steps."""
    home = folder / f"zoo-{ENV}-{seed}"
    if not (home / "statistics.pkl").exists():
        home.mkdir(parents=True, exist_ok=True)
        ppo_sb3.train(ENV, seed, True, home)
    return home


def measure(seed: int, home: Path) -> dict[str, Any]:
    with temporary_folder() as folder:
        inputs = [str(home / "model.zip"), str(folder), f"--statistics={home / 'statistics.pkl'}"]
        runpy.run_path(str(CONVERT))["main"]([*inputs, f"--env={ENV}"])
        written = tomllib.loads((folder / "liveloop.toml").read_text(encoding="utf-8"))["policies"][
            "imported"
        ]
        table = {"kind": "control", "env": ENV, "train.seed": seed}
        table |= {"train.discount": written["train"]["discount"]}
        table |= {"network": f"{folder}/nets.py:Actor", "weights": f"{folder}/actor.safetensors"}
        port = reserved_port()
        with liveloop_up(as_toml(table), port), Client(f"grpc://127.0.0.1:{port}") as client:
            gaps = gaps_from_home(client, home)
            start = play(client, 0, JUDGED_EPISODES, False)
            live = live_returns(client, seed)
            status = client.status(POLICY)
            end = play(client, status["version"], JUDGED_EPISODES, False)
            reports = [own.get("report") or {} for own in client.versions(POLICY, limit=100)]
    windows = np.convolve(live, np.ones(WINDOW) / WINDOW, "valid")
    return gaps | {
        "start": fmean(start),
        "error of the start": stdev(start) / JUDGED_EPISODES**0.5,
        "lowest": windows.min(),
        "end": fmean(end),
        "error of the end": stdev(end) / JUDGED_EPISODES**0.5,
        "never fell": bool(windows.min() >= 0.9 * fmean(start)),
        "ended above": fmean(end) > fmean(start),
        "every tenth window": windows[::10].round().tolist(),
        "versions": status["version"],
        "stop reasons": Counter(report.get("stop_reason") or "none" for report in reports),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, help="keeps the half-trained policies from run to run")
    parser.add_argument("--home-seed", type=int, help="start every run from this seed's policy")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with temporary_folder() as scratch:
        for seed in arguments.seeds:
            home_seed = seed if arguments.home_seed is None else arguments.home_seed
            figures = measure(seed, half_trained(home_seed, arguments.folder or scratch))
            print(json.dumps({"seed": seed} | figures), flush=True)


if __name__ == "__main__":
    main()
