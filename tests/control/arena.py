"""A control sampler and its learner in one process, with environments between them. Runs repeat exactly."""

from collections import deque
from itertools import count
from statistics import fmean

import gymnasium
import numpy as np

from liveloop_core.config import parse_config
from liveloop_core.log.step_rows import segment_record
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_trainer.learner.update import Learner
from tests.samplers import make_sampler

BOX = {"type": "box", "shape": [3]}


def control_config(**settings):
    return parse_config({"policies": {"p": {"kind": "control"} | settings}}).policies["p"]


class Memory(gymnasium.Env):
    """A cue is shown at the first step alone, and is asked for four to six steps later."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (3,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), self.np_random.integers(4, 7)
        return np.float32([2 * self.cue - 1, 0, 1]), {}

    def step(self, action):
        self.left -= 1
        is_over = self.left < 0
        return np.float32([0, self.left == 0, 0]), float(is_over and action == self.cue), is_over, False, {}


class Steady(gymnasium.Env):
    """A reward of 1 for each of five steps, with nothing to tell the time by."""

    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (3,)), gymnasium.spaces.Discrete(2)

    def __init__(self, is_terminal=False):
        self.is_terminal = is_terminal

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.normal(size=3), {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == 5
        return (
            self.np_random.normal(size=3),
            1.0,
            is_over and self.is_terminal,
            is_over and not self.is_terminal,
            {},
        )


class Arena:
    def __init__(self, make_env, seed=0, envs=16, **settings):
        self.config = control_config(**settings | {"train": {"seed": seed} | settings.get("train", {})})
        self.sampler, self.learner = (
            make_sampler(self.config),
            Learner(make_scorer(self.config), self.config.train),
        )
        self.sampler.load(Weights(), [])
        self.sampler.noise.manual_seed(seed)
        self.steps, self.returns, self.reports = 0, deque(maxlen=20), []
        self._envs, self._names = [make_env() for _ in range(envs)], count()
        self._next = np.zeros(envs, self.sampler.row_type)
        self._states = np.zeros((envs, self.sampler.state_size), np.float32)
        self._open, self._totals, self._episodes = [[] for _ in range(envs)], [0.0] * envs, [""] * envs
        for at in range(envs):
            self._reset(at, seed=1000 * seed + at)

    def play(self):
        """A batch of segments under the newest version."""
        samples, gathered = [], 0
        while gathered < self.config.train.batch_size:
            rows = self._next.copy()
            acted = self.sampler.act(rows, self._states, self.learner.weights.version)
            self._states = acted.states.copy()
            for at in range(len(rows)):
                if record := self._advance(at, rows[at : at + 1], acted.actions[at]):
                    samples.append(Sample(Answer(record), fmean(record.outputs[0].rewards), len(samples)))
                    gathered += record.outputs[0].delivered
        return samples

    def learn(self, samples):
        update, before = self.learner.update(samples), self.learner.weights.version
        self.reports.append(update.report | {"outcome": update.outcome})
        if update.outcome == "published":
            self.learner.name_version(before + 1)
            self.sampler.load(self.learner.weights, update.probes)
            self.sampler.unload(before)
        return update

    def _advance(self, at, row, action):
        held, record = self._open[at], None
        held.append(row)
        is_over = row["terminated"][0] or row["truncated"][0]
        if is_over or len(held) > self.config.train.segment_length or row["version"] != held[0]["version"]:
            record = segment_record(np.frombuffer(b"".join(each.tobytes() for each in held), row.dtype))
            record.context.episode_id, self._open[at] = self._episodes[at], [row]
        if is_over:
            self.returns.append(self._totals[at])
            self._reset(at)
            return record
        coming = self._next[at]
        outcome = self._envs[at].step(int(action[0]) if self.sampler.spaces.choices else action)
        coming["observation"], coming["reward"], coming["terminated"], coming["truncated"], _ = outcome
        coming["step"] += 1
        self._totals[at] += outcome[1]
        self.steps += 1
        return record

    def _reset(self, at, seed=None):
        self._next[at], self._states[at] = np.zeros((), self._next.dtype), 0
        self._next["observation"][at], self._next["action_mask"][at] = (
            self._envs[at].reset(seed=seed)[0],
            True,
        )
        self._open[at], self._totals[at], self._episodes[at] = [], 0.0, str(next(self._names))
