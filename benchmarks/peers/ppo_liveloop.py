"""liveloop's side of the PPO benchmark: `liveloop up` with no setting but `env`, driven over gRPC."""

import time

import gymnasium
import numpy as np

from benchmarks.peers import ppo_task as task
from benchmarks.peers.pairs import Figures
from benchmarks.peers.servers import POLICY, as_toml, liveloop_up
from liveloop import Client
from liveloop.gym import drive
from tests.ports import reserved_port

ENVIRONMENTS = 16


def train(env: str, seed: int) -> Figures:
    port = reserved_port()
    config = as_toml({"kind": "control", "env": env, "train.seed": seed})
    with liveloop_up(config, port), Client(f"grpc://127.0.0.1:{port}") as client:
        started = time.monotonic()
        envs = gymnasium.make_vec(env, ENVIRONMENTS, "sync")
        episodes = list(drive(client, POLICY, envs, steps=task.STEPS[env], seed=1000 * seed))
        while (client.act(POLICY, []).backlog or 0) >= 1:
            time.sleep(0.1)
        seconds = time.monotonic() - started
        version = client.status(POLICY)["version"]

        def judge(deterministic: bool) -> float:
            def act(observations: np.ndarray) -> np.ndarray:
                steps = [{"observation": seen, "deterministic": deterministic} for seen in observations]
                reply = client.act(f"{POLICY}@{version}", steps, capture=False)
                return np.array([step.action for step in reply.steps])

            return task.mean_return(env, act)

        figures = {"greedy": judge(True), "sampled": judge(False), "steps": task.STEPS[env]}
        return figures | {"seconds": seconds, "version": version, "episodes": len(episodes)}
