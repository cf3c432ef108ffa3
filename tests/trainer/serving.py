"""Real records from a tiny model, under whichever weights a test names."""

from itertools import count

import torch

from liveloop_core.log.ids import InferenceId
from liveloop_core.units import now_ms
from liveloop_policies.weights import Weights
from tests.core.helpers import POLICY
from tests.policies.helpers import generate, language_config, prompt, request
from tests.samplers import make_sampler

GOOD, BAD = 40, 41
TWO_WAY = {GOOD: 20.0, BAD: 20.0}  # a bias that leaves a choice of two tokens, so that learning is quick


class Serving:
    def __init__(self, folder, **options):
        self.sampler = make_sampler(language_config(folder, **options))
        self.sampler.load(Weights(), [])
        self._seeds = count()

    def records(self, how_many, version=0, **settings):
        """Each from a prompt never seen before."""
        seeds = [next(self._seeds) for _ in range(how_many)]
        settings = {"max_tokens": 3} | settings
        requests = [request([*prompt(3, seed), 7], seed=seed, **settings) for seed in seeds]
        records = generate(self.sampler, requests, [version] * how_many)
        for record in records:
            record.id, record.created_ms = str(InferenceId(POLICY, len(record.outputs))), now_ms()
            record.version = version
        return records

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sampler.close()


def state_of(learner):
    """A copy of the weights in the model, and of the optimiser's state."""
    parameters = learner.scorer.parameters()
    weights = {name: weight.detach().clone() for name, weight in parameters.items()}
    critic = {f"critic.{name}": tensor for name, tensor in learner._critic.tensors.items()}
    return weights | critic | learner.optimizer_state()


def assert_identical(first, second):
    assert first and first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
