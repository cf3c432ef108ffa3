"""Requests for one of a set of options, critics, and references for both that share no code with liveloop."""

from dataclasses import replace

import pytest
import torch
import transformers

from liveloop_policies.critic import CRITIC, new_critic
from liveloop_policies.language.option_encoder import Option
from liveloop_policies.weights import ComponentWeights
from tests.policies.helpers import END_OF_TURN_ID, request
from tests.tiny_models import reference_logprobs

# One is a prefix of the next, and two begin alike.
OPTIONS = [[5], [5, 6], [7], [5, 9, 11], [40]]


def choice(tokens, options=OPTIONS, **settings):
    asked = request(tokens, logit_bias=None, **{"max_tokens": 0} | settings)
    return replace(asked, options=[Option(str(ids), [*ids, END_OF_TURN_ID]) for ids in options])


def reference_distribution(model, prompt_ids, options, temperature=1.0, top_k=0, top_p=0.0):
    """By position, for the options that can be drawn."""
    scores = torch.tensor([[sum(reference_logprobs(model, prompt_ids, ids)) for ids in options]])
    if temperature:
        scores = scores / temperature
        scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
        scores = transformers.TopPLogitsWarper(top_p)(None, scores) if 0 < top_p < 1 else scores
    return {at: p for at, p in enumerate(scores[0].log_softmax(-1).tolist()) if p > -torch.inf}


def assert_choices_match(records, model):
    for record in records:
        asked, settings = record.language, record.language.sampling
        options = [list(option.token_ids) for option in asked.options]
        expected = reference_distribution(
            model, asked.prompt_token_ids, options, settings.temperature, settings.top_k, settings.top_p
        )
        for output in record.outputs:
            (whole,) = output.alternatives
            found = dict(zip(whole.ids, whole.logprobs, strict=True))
            assert whole.complete and found == pytest.approx(expected, abs=3e-4)
            assert (output.logprobs, output.delivered) == ([found[output.language.option]], 1)
            assert output.language.token_ids == options[output.language.option]
            assert not output.language.supports
            assert output.deterministic == (not settings.temperature or len(expected) == 1)


def with_critic(weights, width):
    critic = new_critic(width, weights.version)
    critic["output.weight"].normal_(generator=torch.Generator().manual_seed(weights.version))
    critic["shift"] += weights.version
    return replace(weights, components=weights.components | {CRITIC: ComponentWeights(critic)})


@torch.no_grad()
def reference_value(model, weights, prompt_ids):
    critic = weights.components[CRITIC].tensors
    last = model.base_model(torch.tensor([list(prompt_ids)])).last_hidden_state[0, -1]
    normal = (last - last.mean()) / (last.var(correction=0) + 1e-5).sqrt()
    hidden = torch.tanh(critic["hidden.weight"] @ normal + critic["hidden.bias"])
    return (
        (critic["output.weight"] @ hidden + critic["output.bias"]) * critic["scale"] + critic["shift"]
    ).item()
