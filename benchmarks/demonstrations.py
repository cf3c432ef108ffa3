"""What demonstrations and overrides teach, against controls, through `liveloop up`.

Returns are of sampled actions, as they are served, over 20 episodes whose starts no demonstration had.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from benchmarks.peers.sac_liveloop import controller
from benchmarks.peers.servers import POLICY, as_toml, liveloop_up, temporary_folder
from liveloop import Client, Step
from liveloop.gym import drive
from tests.ports import reserved_port

Controller = Callable[[Any], Any]

POLE = "CartPole-v1"
PENDULUM = "Pendulum-v1"
DEMONSTRATIONS = 10
EPISODE_STEPS = 200
JUDGED = 20
JUDGING_SEED = 10**6
OVERRIDDEN_STEPS = 20_000
IMPROVING_STEPS = 20_000
JUDGED_EVERY = 5000
_ENVS = 32


def balance(observation: Any) -> int:
    return int(observation @ [0.05, 0.1, 1, 0.5] > 0)


def balance_badly(observation: Any) -> int:
    """It hardly heeds how fast the pole turns, and never where the cart is."""
    return int(observation @ [0, 0, 1, 0.01] > 0)


def clone(client: Client, policy: str, env: str, seed: int) -> str:
    """From ten episodes. In the control, each episode's actions are shuffled."""
    teacher = balance if env == POLE else controller
    with temporary_folder() as folder:
        dataset = _record(folder / "data", env, teacher, seed, is_shuffled="shuffled" in policy)
        note = client.learn(policy, dataset)["notes"][-1]
    return f"{_mean_return(client, policy, env):.0f}, its teacher {_own_return(env, teacher):.0f}; {note}"


def override(client: Client, policy: str, env: str, seed: int) -> str:
    """An operator steers throughout, and every reward is 0. In the control, each override is a fallback."""
    _steer(client, policy, seed, is_fallback="fallback" in policy)
    return f"{_mean_return(client, policy, env):.0f}, as version {client.status(policy)['version']}"


def improve(client: Client, policy: str, env: str, seed: int) -> str:
    """PPO goes on from the clone of a poor controller."""
    with temporary_folder() as folder:
        client.learn(policy, _record(folder / "data", env, balance_badly, seed))
    curve = [round(_mean_return(client, policy, env))]
    for start in range(0, IMPROVING_STEPS, JUDGED_EVERY):
        list(
            drive(client, policy, gymnasium.make_vec(env, 16), steps=JUDGED_EVERY, seed=10**5 * seed + start)
        )
        curve.append(round(_mean_return(client, policy, env)))
    return f"{curve}, every {JUDGED_EVERY} steps; its teacher {_own_return(env, balance_badly):.0f}"


CASES: dict[str, tuple[Callable[[Client, str, str, int], str], dict[str, str]]] = {
    "mlp": (clone, {"env": POLE}),
    "shuffled": (clone, {"env": POLE}),
    "lstm": (clone, {"env": POLE, "network": "lstm"}),
    "transformer": (clone, {"env": POLE, "network": "decision_transformer"}),
    "swing": (clone, {"env": PENDULUM}),
    "swing-shuffled": (clone, {"env": PENDULUM}),
    "operator": (override, {"env": POLE}),
    "fallback": (override, {"env": POLE}),
    "improving": (improve, {"env": POLE}),
}


def _make(name: str) -> gymnasium.Env[Any, Any]:
    return gymnasium.make(name, max_episode_steps=EPISODE_STEPS)


def _play(env: gymnasium.Env[Any, Any], teacher: Controller, seed: int) -> EpisodeBuffer:
    observations = [env.reset(seed=seed)[0]]
    steps: list[Any] = []
    while not steps or not any(steps[-1][2:]):
        action = teacher(observations[-1])
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        steps.append((action, reward, terminated, truncated))
    actions, rewards, terminations, truncations = map(list, zip(*steps, strict=True))
    return EpisodeBuffer(
        observations=np.array(observations),
        actions=np.array(actions),
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


def _record(folder: Path, name: str, teacher: Controller, seed: int, is_shuffled: bool = False) -> Path:
    env = _make(name)
    episodes = [_play(env, teacher, 1000 * seed + 500 + number) for number in range(DEMONSTRATIONS)]
    for episode in episodes if is_shuffled else ():
        np.random.default_rng(seed).shuffle(episode.actions)
    with warnings.catch_warnings(action="ignore"):
        MinariStorage.new(folder, env.observation_space, env.action_space).update_episodes(episodes)
    return folder


def _own_return(name: str, teacher: Controller) -> float:
    env = _make(name)
    return float(np.mean([sum(_play(env, teacher, JUDGING_SEED + at).rewards) for at in range(JUDGED)]))


def _mean_return(client: Client, policy: str, name: str) -> float:
    """Of the version that is served now."""
    served = f"{policy}@{client.status(policy)['version']}"
    target = {"target_return": EPISODE_STEPS} if policy.startswith("transformer") else {}
    envs = [_make(name) for _ in range(JUDGED)]
    steps: dict[int, Any] = {
        at: {"observation": env.reset(seed=JUDGING_SEED + at)[0], "step": 0, "state": None} | target
        for at, env in enumerate(envs)
    }
    total = 0.0
    while steps:
        asked = [step | {"episode_id": f"judged-{at}"} for at, step in steps.items()]
        for at, reply in zip(list(steps), client.act(served, asked, capture=False).steps, strict=True):
            observation, reward, terminated, truncated, _ = envs[at].step(reply.action)
            total += float(reward)
            number = steps.pop(at)["step"] + 1
            if not (terminated or truncated):
                steps[at] = {
                    "observation": observation,
                    "reward": reward,
                    "step": number,
                    "state": reply.state,
                }
    return total / JUDGED


def _steer(client: Client, policy: str, seed: int, is_fallback: bool) -> None:
    envs = [_make(POLE) for _ in range(_ENVS)]

    def begin(at: int, tick: int) -> Step:
        observation, _ = envs[at].reset(seed=10**5 * seed + _ENVS * tick + at)
        return {"episode_id": f"{at}-{tick}", "step": 0, "observation": observation}

    steps = [begin(at, 0) for at in range(_ENVS)]
    for tick in range(1, OVERRIDDEN_STEPS // _ENVS):
        backlog = client.act(policy, steps).backlog
        while backlog and backlog >= 1:  # a simulator waits for the trainer
            time.sleep(0.05)
            backlog = client.act(policy, []).backlog
        for at, step in enumerate(steps):
            if step.get("terminated") or step.get("truncated"):
                steps[at] = begin(at, tick)
                continue
            action = balance(step["observation"])
            observation, _, terminated, truncated, _ = envs[at].step(action)
            steps[at] = {
                "episode_id": step["episode_id"],
                "step": step["step"] + 1,
                "observation": observation,
                "executed_action": action,
                "fallback": is_fallback,
                "terminated": terminated,
                "truncated": truncated,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    runs = {f"{name}-{seed}": (*CASES[name], seed) for name in arguments.cases for seed in arguments.seeds}
    config = "\n".join(
        as_toml({"kind": "control", "train.seed": seed} | table).replace(POLICY, policy, 1)
        for policy, (_, table, seed) in runs.items()
    )
    port = reserved_port()
    with liveloop_up(config, port), Client(f"grpc://127.0.0.1:{port}") as client:
        for policy, (run, table, seed) in runs.items():
            print(f"{policy}: {run(client, policy, table['env'], seed)}", flush=True)


if __name__ == "__main__":
    main()
