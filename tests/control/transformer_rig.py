"""Tiny Decision Transformers, and episodes that they serve."""

import numpy as np
import torch

from liveloop_core.log.step_rows import segment_record
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_trainer.learner.update import Learner
from tests.control.arena import BOX, control_config

DISCRETE, TIGHT = {"type": "discrete", "n": 3}, {"type": "box", "shape": [2], "low": -0.1, "high": 0.1}
CONTEXT = 3


def tiny(action=DISCRETE, observation=BOX, train=None, **table):
    return control_config(
        network="decision_transformer",
        observation_space=observation,
        action_space=action,
        hidden_size=16,
        transformer={"context": CONTEXT, "max_episode_length": 8} | table,
        train={"batch_size": 8, "minibatches": 2, "windows": 16} | (train or {}),
    )


class Rig:
    def __init__(self, config):
        self.sampler, self.learner = ControlSampler(config), Learner(make_scorer(config), config.train)
        self.scorer, self.noise = self.learner.scorer, np.random.default_rng(0)
        self.sampler.noise.manual_seed(0)
        self.sampler.load(Weights(), [])

    def sharpen(self):
        """A new network is nearly uniform whatever it reads, which would hide any mistake."""
        with torch.no_grad():
            self.scorer.actor.output.weight *= 30
            self.scorer.actor.timesteps.weight *= 30
        self.sampler.load(Weights(0, self.scorer.weights()), [])
        return self

    def blank(self, episodes, length, target=2.0):
        """Rows with random observations and rewards."""
        rows = np.zeros((episodes, length + 1), self.sampler.row_type)
        rows["step"], rows["action_mask"], rows["terminated"][:, -1] = range(length + 1), True, True
        for leaf in self.sampler.spaces.observation.leaves:
            held = rows["observation"][..., leaf.columns]
            held[:] = (
                self.noise.integers(leaf.sizes, size=held.shape)
                if leaf.sizes
                else self.noise.normal(size=held.shape)
            )
        rows["reward"][:, 1:], rows["target_return"][:, 0] = (
            self.noise.normal(size=(episodes, length)),
            target,
        )
        return rows

    def serve(self, rows, reward=None):
        """Fills in the rows, and returns what each step gave. `reward` reads the rows acted on."""
        results, states = [], np.zeros((len(rows), self.sampler.state_size), np.float32)
        for step in range(rows.shape[1] - 1):
            acted = rows[:, step].copy()
            results.append(self.sampler.act(acted, states, self.learner.weights.version, with_attention=True))
            rows[:, step], states = acted, results[-1].states
            if reward:
                rows["reward"][:, step + 1] = reward(acted)
        return results

    def samples(self, episodes=4, length=5, reward=None, target=2.0):
        self.serve(rows := self.blank(episodes, length, target), reward)
        return [Sample(answer, 0.0) for answer in answers(rows)]

    def publish(self, update):
        assert update.outcome == "published", update.report
        self.learner.name_version(self.learner.weights.version + 1)
        self.sampler.load(self.learner.weights, update.probes)
        return update


def answers(episodes):
    return [Answer(segment_record(rows)) for rows in episodes]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
