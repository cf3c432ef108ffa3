"""Episodes of arbitrary observations and rewards in any spaces, and an update on them."""

import numpy as np
import torch

from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_trainer.learner.update import Learner

QUICK = {"batch_size": 30, "passes": 1, "minibatches": 2, "critic_epochs": 2}


def random_rows(sampler, *shape):
    rows = np.zeros(shape, sampler.row_type)
    noise = np.random.default_rng(1)
    pictures = rows["pictures"] if "pictures" in rows.dtype.names else None
    sampler.spaces.observation.fill_randomly(rows["observation"], pictures, noise)
    sampler.spaces.candidate.fill_randomly(rows["candidates"], None, noise)
    rows["reward"] = noise.normal(size=shape)
    rows["action_mask"] = True
    return rows


def episodes(sampler, version, count=10):
    """Of two to four actions."""
    rows = random_rows(sampler, 5, count)
    rows["step"] = np.arange(5)[:, None]
    states = np.zeros((count, sampler.state_size), np.float32)
    for step in rows:
        states = sampler.act(step, states, version).states
    samples = []
    for at in range(count):
        own = rows[: 3 + at % 3, at].copy()
        own["terminated"][-1] = True
        record = sampler.segment_record(own)
        record.context.episode_id = f"{version}-{at}"
        record.id = f"{version}-{at}/0/{0:016x}"
        samples.append(Sample(Answer(record), np.mean(record.outputs[0].rewards), at))
    return samples


def train(config, updates=2):
    """The sampler, the learner and the last report. Each version has passed its probes."""
    sampler = ControlSampler(config)
    sampler.noise.manual_seed(0)
    sampler.load(Weights(), [])
    learner = Learner(make_scorer(config), config.train)
    count = 40 if config.train.algorithm == "sac" else 10  # it waits for 100 steps
    for version in range(updates):
        update = learner.update(episodes(sampler, version, count))
        assert update.outcome == "published", update.report
        learner.name_version(version + 1)
        sampler.load(learner.weights, update.probes)
    return sampler, learner, update


def shaken(sampler):
    """Version 1, with no tensor as it started: the statistics too."""
    noise = torch.Generator().manual_seed(0)
    tensors = {
        name: tensor + 0.2 * torch.rand(tensor.shape, generator=noise) - 0.1
        if tensor.is_floating_point()
        else tensor
        for name, tensor in sampler.base_tensors("actor").items()
    }
    return Weights(1, {"actor": ComponentWeights(tensors)})
