"""SAC in one process."""

import gymnasium
import numpy as np

from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from tests.control.arena import BOX, Arena

SPACES = {
    "observation_space": BOX,
    "action_space": {"type": "box", "shape": [2], "low": 1, "high": 5},
    "hidden_size": 16,
}


class SacArena(Arena):
    def __init__(self, make_env, seed=0, envs=1, **settings):
        train = {"algorithm": "sac"} | settings.get("train", {})
        super().__init__(make_env, seed, envs, **settings | {"train": train})

    def play(self):
        """The buffers know a segment by its id."""
        samples = super().play()
        for sample in samples:
            record = sample.answer.record
            record.id = f"{record.context.episode_id}/{record.context.step}/{0:016x}"
        return samples


class Reach(gymnasium.Env):
    """Each step pays for an action near what the observation shows. `pay` changes the reward."""

    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Box(1, 5, (2,))

    def __init__(self, pay=lambda reward: reward):
        self.pay = pay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._look(), {}

    def step(self, action):
        self.steps += 1
        reward = -float(np.abs(action - best_action(self.seen)).mean())
        return self._look(), self.pay(reward), False, self.steps == 20, {}

    def _look(self):
        self.seen = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.seen


def best_action(observations):
    return 3 + 1.5 * observations[..., :2]


def reach_arena(pay=lambda reward: reward, seed=0, train=None, **settings):
    train = {"batch_size": 100, "replay_ratio": 0.04} | (train or {})
    return SacArena(lambda: Reach(pay), seed, 5, **SPACES | settings, train=train)


def greedy(arena, observations):
    rows = np.zeros(len(observations), arena.sampler.row_type)
    rows["observation"] = observations
    rows["deterministic"] = True
    states = np.zeros((len(rows), 0), np.float32)
    return arena.sampler.act(rows, states, arena.learner.weights.version).actions


def reach_error(arena):
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 3))
    return float(np.abs(greedy(arena, observations) - best_action(observations)).mean())


def sample_of(scorer, rows, name="episode", user="", was_sampled=True):
    record = scorer.segment_record(rows)
    record.id = f"{name}/0/{0:016x}"
    record.context.episode_id = name
    record.context.user = user
    return Sample(Answer(record, was_sampled=was_sampled), float(rows["reward"][1:].mean()))
