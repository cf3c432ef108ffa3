"""Whether onnxruntime gives the server's actions, for MLP, LSTM and picture policies that `up` has trained.

Each is trained on Pendulum for a few versions, and exported. Then the server plays whole episodes greedily,
while the model is shown the same observations and carries a state of its own.
"""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation

from benchmarks.peers.servers import liveloop_up, temporary_folder
from liveloop import Client
from liveloop.gym import drive
from tests.ports import reserved_port

ENV = "Pendulum-v1"
SIDE = 64
VERSIONS = 3
EPISODES = 3
JUDGING_SEED = 10**6
SETTINGS = {
    "mlp": "",
    "lstm": 'network = "lstm"',
    "pictures": f'observation_space = {{ type = "picture", shape = [{SIDE}, {SIDE}, 3] }}',
}


def as_picture(observation: np.ndarray) -> np.ndarray:
    """The pendulum's tip is a square, whose colour is its speed."""
    picture = np.zeros((SIDE, SIDE, 3), np.uint8)
    row, column = (SIDE / 2 - 4 + (SIDE / 2 - 4) * observation[:2]).astype(int)
    picture[row : row + 8, column : column + 8] = 255, 128 + 15 * observation[2], 128 - 15 * observation[2]
    return picture


def maker_of(kind: str) -> Callable[[], gymnasium.Env[Any, Any]]:
    if kind != "pictures":
        return lambda: gymnasium.make(ENV)
    space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    return lambda: TransformObservation(gymnasium.make(ENV), as_picture, space)


def measure(client: Client, kind: str, seed: int, environments: int) -> dict[str, Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # which it reads as it is imported
    import onnxruntime

    policy = f"{kind}-{seed}"
    envs = gymnasium.vector.SyncVectorEnv([maker_of(kind)] * environments)
    with closing(drive(client, policy, envs, seed=1000 * seed)) as episodes:
        version = next(own.policy_version for own in episodes if own.policy_version >= VERSIONS)
    with temporary_folder() as folder:
        (file,) = client.export_version(policy, version, folder, onnx=True)
        session = onnxruntime.InferenceSession(file)

    envs = gymnasium.vector.SyncVectorEnv([maker_of(kind)] * EPISODES)
    seen, _ = envs.reset(seed=JUDGING_SEED)
    state = {own.name: np.zeros((EPISODES, own.shape[1]), np.float32) for own in session.get_inputs()[1:]}
    served = []
    exported = []
    is_over = False
    while not is_over:
        step = {"step": len(served), "deterministic": True}
        steps = [step | {"episode_id": f"judged-{at}", "observation": own} for at, own in enumerate(seen)]
        answers = client.act(f"{policy}@{version}", steps, capture=False).steps
        served.append([answer.action for answer in answers])
        outputs = session.run(None, {"observation": seen} | state)
        exported.append(outputs[0])
        state = dict.fromkeys(state, outputs[-1])
        seen, _, _, truncated, _ = envs.step(np.array(served[-1]))
        is_over = truncated.all()
    return {
        "version": version,
        "actions": EPISODES * len(served),
        "their deviation": float(np.std(served)),
        "largest gap": float(np.abs(np.subtract(served, exported)).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--quick", action="store_true", help="small updates, which take far less time")
    arguments = parser.parse_args()
    runs = [(kind, seed) for seed in arguments.seeds for kind in SETTINGS]
    common = f'kind = "control"\nenv = "{ENV}"'
    if arguments.quick:
        common += "\ntrain.batch_size = 128\ntrain.passes = 1\ntrain.critic_epochs = 1"
    tables = (
        f"[policies.{kind}-{seed}]\n{common}\ntrain.seed = {seed}\n{SETTINGS[kind]}" for kind, seed in runs
    )
    port = reserved_port()
    with liveloop_up("\n".join(tables), port), Client(f"grpc://127.0.0.1:{port}") as client:
        for kind, seed in runs:
            figures = measure(client, kind, seed, environments=3 if arguments.quick else 16)
            print(json.dumps({"network": kind, "seed": seed} | figures), flush=True)


if __name__ == "__main__":
    main()
