"""What control policies learn through the real server, gRPC and Redis.

    python -m benchmarks.control_learning

Each run takes a fixed number of steps. Then its last version is judged on new episodes, with capture off.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import SyncVectorEnv

from liveloop import Client
from liveloop.gym import drive
from tests.control.arena import BOX, Memory, Steady
from tests.processes import Up
from tests.serving import POLICY, ok
from tests.waiting import wait_for

SIMULATORS, EPISODES = 16, 100
SPACES = {"observation_space": BOX, "action_space": {"type": "discrete", "n": 2}}


class Task(NamedTuple):
    make_env: Callable[[], gymnasium.Env[Any, Any]]
    steps: int
    settings: dict[str, Any]


TASKS = {
    "memory-lstm": Task(Memory, 20_000, SPACES | {"network": "lstm"}),
    "memory-mlp": Task(Memory, 20_000, SPACES),
    "time-out": Task(Steady, 12_000, SPACES | {"train": {"discount": 0.9, "batch_size": 256}}),
}


def mean_return(client: Client, task: Task, seed: int) -> float:
    """Of each environment's first episode, or short ones would be counted more often."""
    returns: dict[int, float] = {}
    envs = SyncVectorEnv([task.make_env] * EPISODES)
    with closing(drive(client, POLICY, envs, seed=seed, deterministic=True, capture=False)) as episodes:
        while len(returns) < EPISODES:
            episode = next(episodes)
            returns.setdefault(episode.env, episode.total_reward)
    return fmean(returns.values())


def served_value(up: Up) -> float:
    reply = ok(up.http.post(f"/v1/policies/{POLICY}/act", json={"steps": [{"observation": [0, 0, 0]}]}))
    return float(up.inference(reply["steps"][0]["id"])["value"])


def run(name: str, seed: int) -> None:
    task = TASKS[name]
    settings = task.settings | {"kind": "control", "train": task.settings.get("train", {}) | {"seed": seed}}
    with (
        tempfile.TemporaryDirectory() as folder,
        Up(Path(folder), None, **settings) as up,
        Client(f"grpc://127.0.0.1:{up.grpc_port}") as client,
    ):
        judge = (
            partial(served_value, up)
            if name == "time-out"
            else partial(mean_return, client, task, 10**6 + seed)
        )
        before, started = judge(), time.monotonic()
        envs = SyncVectorEnv([task.make_env] * SIMULATORS)
        episodes = sum(1 for _ in drive(client, POLICY, envs, steps=task.steps, seed=1000 * seed))
        wait_for(lambda: (backlog := up.status()["backlog"])["ready"] < backlog["batch_size"], "the trainer")
        seconds, status = time.monotonic() - started, up.status()
        figures = f"{before:8.2f} {judge():8.2f} {episodes:8} {status['version']:8} {seconds:7.0f}"
        print(f"{name:12} {seed:4} {figures}  {status['inferences']['dropped']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    print("task         seed   before    after episodes versions seconds  dropped")
    for name in arguments.tasks:
        for seed in arguments.seeds:
            run(name, seed)


if __name__ == "__main__":
    main()
