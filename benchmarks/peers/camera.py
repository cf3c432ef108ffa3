"""Is a task learned from 64x64 pictures alone? The control sees pictures of other positions.

Each run is a `liveloop up` with no setting but the spaces and the seed.
"""

import argparse
import json
from functools import partial
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
from gymnasium.vector import SyncVectorEnv

from benchmarks.peers.every_space import newest_version
from benchmarks.peers.servers import POLICY, as_toml, liveloop_up
from liveloop import Client
from liveloop.gym import drive
from tests.ports import reserved_port

STEPS = 20_000
ENVIRONMENTS = 32
LENGTH = 8  # steps of an episode
JUDGED_EPISODES = 256
JUDGING_SEED = 10**6
_SIDE = 64
_SQUARE = 8  # pixels a side
_MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]]) * _SQUARE
_COLOURS = ((0, 0, 255), (255, 0, 0), (0, 255, 0))  # of the decoy, the target and the chaser

Picture = npt.NDArray[np.uint8]


class Chase(gymnasium.Env[Picture, np.int64]):
    """A green square moves up, down, left or right, and earns 1 if that brings it nearer to a red one.

    A blue square is a decoy, and the background is another grey in each frame. A caught target moves away.
    """

    observation_space = gymnasium.spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(len(_MOVES))

    def __init__(self, is_shuffled: bool = False) -> None:
        self._is_shuffled = is_shuffled

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Picture, dict[str, Any]]:
        super().reset(seed=seed)
        self._decoy, self._target, self._chaser = self._places(3)
        self._steps = 0
        return self._picture(), {}

    def step(self, action: np.int64) -> tuple[Picture, float, bool, bool, dict[str, Any]]:
        before = np.abs(self._target - self._chaser).sum()
        self._chaser = (self._chaser + _MOVES[action]).clip(0, _SIDE - _SQUARE)
        gap = np.abs(self._target - self._chaser)
        if gap.max() < _SQUARE:
            self._target = self._places(1)[0]
        self._steps += 1
        return self._picture(), float(gap.sum() < before), False, self._steps == LENGTH, {}

    def _places(self, count: int) -> npt.NDArray[np.int64]:
        return self.np_random.integers(_SIDE - _SQUARE + 1, size=(count, 2))

    def _picture(self) -> Picture:
        picture = np.full((_SIDE, _SIDE, 3), self.np_random.integers(32, 96), np.uint8)
        places = self._places(3) if self._is_shuffled else (self._decoy, self._target, self._chaser)
        for (row, column), colour in zip(places, _COLOURS, strict=True):
            picture[row : row + _SQUARE, column : column + _SQUARE] = colour
        return picture


def run(seed: int, is_shuffled: bool) -> dict[str, Any]:
    settings = {"kind": "control", "train.seed": seed}
    settings |= {"observation_space.type": "picture", "observation_space.shape": [_SIDE, _SIDE, 3]}
    settings |= {"action_space.type": "discrete", "action_space.n": len(_MOVES)}
    make = partial(Chase, is_shuffled)
    port = reserved_port()
    with liveloop_up(as_toml(settings), port), Client(f"grpc://127.0.0.1:{port}") as client:
        for _ in drive(client, POLICY, SyncVectorEnv([make] * ENVIRONMENTS), steps=STEPS, seed=1000 * seed):
            pass
        version = newest_version(client, POLICY)
        episodes = drive(
            client,
            f"{POLICY}@{version}",
            SyncVectorEnv([make] * JUDGED_EPISODES),
            steps=JUDGED_EPISODES * LENGTH,
            seed=JUDGING_SEED,
            deterministic=True,
            capture=False,
        )
        nearer = fmean(episode.total_reward for episode in episodes) / LENGTH
        seconds = fmean(own["report"]["seconds"] for own in client.versions(POLICY) if own["version"])
    figures = {"versions": version, "share of moves nearer": nearer, "seconds an update": seconds}
    return {"seed": seed, "shuffled": is_shuffled} | figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", choices=["true", "shuffled"])
    arguments = parser.parse_args()
    for each in arguments.seeds:
        for pictures in [arguments.only] if arguments.only else ["true", "shuffled"]:
            print(json.dumps(run(each, pictures == "shuffled")), flush=True)
