"""liveloop's side of the SAC benchmark: `liveloop up`, driven over gRPC."""

import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

from benchmarks.peers import sac_task as task
from benchmarks.peers.servers import POLICY, as_toml, liveloop_up, temporary_folder
from liveloop import Client, Step
from liveloop.gym import drive
from tests.ports import reserved_port

DEMONSTRATIONS = 10
ROBOT_STEPS = 4000
_TICK_SECONDS = 0.02
_FEWEST_STEPS = 1500  # so that the output shows whether a policy that starts well stays so


def steps_to_goal(seed: int, dataset: Path | None = None) -> float:
    with _up(seed) as client:
        if dataset:
            client.learn(POLICY, dataset)
        judged = _Judged(gymnasium.make(task.ENV), client, f"liveloop, seed {seed}")
        judged.judge()
        envs = gymnasium.vector.SyncVectorEnv([lambda: judged])
        with closing(drive(client, POLICY, envs, steps=task.MAX_STEPS, seed=1000 * seed)) as episodes:
            for _ in episodes:
                if max(judged.reached, _FEWEST_STEPS) <= judged.steps:
                    break
        print(f"  liveloop, seed {seed}: {client.status(POLICY)['inferences']}", flush=True)
        return judged.reached


def steps_to_goal_after_demonstrations(seed: int) -> float:
    print(f"  the controller: {task.mean_return(controller):.0f}", flush=True)
    with temporary_folder() as folder:
        return steps_to_goal(seed, _record_controller(folder, seed))


def return_in_real_time(seed: int) -> float:
    """Of a robot that never waits for the trainer, and is judged only at the end."""
    with _up(seed) as client:
        envs = gymnasium.vector.SyncVectorEnv([lambda: _Ticking(gymnasium.make(task.ENV))])
        started = time.monotonic()
        episodes = list(drive(client, POLICY, envs, steps=ROBOT_STEPS, seed=1000 * seed, pace=False))
        rate = ROBOT_STEPS / (time.monotonic() - started)
        print(f"  at {rate:.0f} Hz: {[round(own.total_reward) for own in episodes]}", flush=True)
        print(f"  {client.status(POLICY)['inferences']}", flush=True)
        print(f"  {client.versions(POLICY, limit=1)[0]['report']}", flush=True)
        return _Judged(gymnasium.make(task.ENV), client, f"in real time, seed {seed}").judge()


@contextmanager
def _up(seed: int) -> Iterator[Client]:
    config = as_toml({"kind": "control", "env": task.ENV, "train.algorithm": "sac", "train.seed": seed})
    port = reserved_port()
    with liveloop_up(config, port), Client(f"grpc://127.0.0.1:{port}") as client:
        yield client


def controller(observations: Any) -> Any:
    """Pumps energy in until the pendulum would just reach the top, and there holds it with a PD law."""
    cosine, sine, speed = np.moveaxis(observations, -1, 0)
    lacking_energy = 15 * (1 - cosine) - speed**2 / 2
    torque = np.where(cosine > 0.9, -10 * np.arctan2(sine, cosine) - 2 * speed, lacking_energy * speed / 2)
    return torque.clip(-2, 2)[..., None].astype(np.float32)


def _record_controller(folder: Path, seed: int) -> Path:
    """As a Minari dataset."""
    env = gymnasium.make(task.ENV)
    episodes = []
    for number in range(DEMONSTRATIONS):
        observations = [env.reset(seed=1000 * seed + 500 + number)[0]]
        steps: list[Any] = []
        while not steps or not steps[-1][-1]:
            action = controller(observations[-1])
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            steps.append((action, reward, terminated, truncated))
        actions, rewards, terminations, truncations = map(list, zip(*steps, strict=True))
        episodes.append(
            EpisodeBuffer(
                observations=np.array(observations),
                actions=np.array(actions),
                rewards=rewards,
                terminations=terminations,
                truncations=truncations,
            )
        )
    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    with warnings.catch_warnings(action="ignore"):  # it asks for an author and a description
        minari.create_dataset_from_buffers("controller-v0", episodes, env)
    return folder / "controller-v0"


class _Ticking(gymnasium.Wrapper[Any, Any, Any, Any]):
    _due = 0.0

    def step(self, action: Any) -> Any:
        time.sleep(max(0.0, self._due - time.monotonic()))
        self._due = time.monotonic() + _TICK_SECONDS
        return super().step(action)


class _Judged(gymnasium.Wrapper[Any, Any, Any, Any]):
    """It stops every so many steps, to judge the version that is then served."""

    def __init__(self, env: gymnasium.Env[Any, Any], client: Client, label: str) -> None:
        super().__init__(env)
        self.steps = 0
        self.reached = math.inf
        self._client = client
        self._label = label

    def step(self, action: Any) -> Any:
        self.steps += 1
        if self.steps % task.JUDGED_EVERY == 0:
            self.judge()
        return super().step(action)

    def judge(self) -> float:
        name = POLICY

        def act(observations: Any) -> Any:
            nonlocal name
            steps: list[Step] = [{"observation": own, "deterministic": True} for own in observations]
            actions = self._client.act(name, steps, capture=False).steps
            name = f"{POLICY}@{actions[0].policy_version}"  # the trainer goes on meanwhile
            return np.array([own.action for own in actions], np.float32)

        mean = task.mean_return(act)
        print(f"  {self._label}: {mean:.0f} after {self.steps} steps, as {name}", flush=True)
        if mean >= task.GOAL:
            self.reached = min(self.reached, self.steps)
        return mean
