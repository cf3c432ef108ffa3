"""The same updates by a sharded learner and by one in a single process."""

import torch

from liveloop_policies.weights import Weights
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.learner.checkpoint import ONE_PROCESS
from tests.policies.helpers import generate, mixed_requests, prompt, request
from tests.trainer.serving import Serving
from tests.trainer.test_learner import rewarded

LIMIT = 1e-5


def uneven_samples(folder, **options):
    """Prompts of 1 to 70 tokens, some of them shared, and answers of 2 to 12 under all kinds of settings."""
    requests = [*mixed_requests(), request(prompt(70), n=3, max_tokens=2)]
    with Serving(folder, **options) as serving:
        return rewarded(generate(serving.sampler, requests))


def afresh(learner, **train):
    """From version 0, with these settings in place of any that an earlier test gave."""
    learner.first_config = getattr(learner, "first_config", learner.config)
    learner.config = learner.first_config.model_copy(update=train)
    learner.restore(Weights(), {})
    learner.feedback = FeedbackHistory()
    return learner


def weights_of(learner):
    parts = learner.scorer.weights()
    return {f"{part}/{name}": tensor for part in parts for name, tensor in parts[part].tensors.items()}


def stored_state(learner, store):
    """The optimiser's, as one process reads it."""
    return ONE_PROCESS.read(store, *learner.checkpointer.write(store, "states", learner.optimizer_state()))


def largest_gap(first, second):
    assert first and first.keys() == second.keys()
    return max((first[name].float() - second[name].float()).abs().max().item() for name in first)


def _comparable(name, tensor):
    if name == "anchors/outline":  # ids and their chances by turns, in an order that rounding decides
        return tensor[:, 1::2].sort().values
    return tensor.sqrt() if name.endswith(("_sq", "row_means", "column_sums")) else tensor


def assert_alike(learner, twin, store, label=""):
    """Adam's step says little of a gradient's size, so its second moments are compared as well."""
    states = [stored_state(each, store) for each in (learner, twin)]
    sizes = [
        {name: _comparable(name, tensor) for name, tensor in state.items() if "critic" not in name}
        for state in states
    ]
    gap = largest_gap(weights_of(learner), weights_of(twin))
    print(f"\n{label}: weights differ by {gap:.1e}, gradients by {largest_gap(*sizes):.1e}")
    assert gap < LIMIT and states[0].keys() == states[1].keys()
    torch.testing.assert_close(*sizes, atol=1e-7, rtol=1e-3)
