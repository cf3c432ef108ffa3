"""A frozen base in host memory. The traces show that it keeps off the card."""

import pytest
import torch

from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.memory.offloading import Offloaded
from liveloop_policies.placement import WHOLE, blocks_of
from liveloop_proto.v1.record_pb2 import LanguageInput, LanguageOutput, Output, Record, TokenSampling
from tests.policies.helpers import language_config, prompt, random_weights
from tests.tiny_models import TODAYS
from tests.trainer.test_learner import NEEDS_CUDA


def answer(seed):
    request = LanguageInput(
        prompt_token_ids=prompt(6) + prompt(3, seed), sampling=TokenSampling(temperature=1)
    )
    output = Output(delivered=5, logprobs=[0] * 5, language=LanguageOutput(token_ids=prompt(5, seed)))
    return Answer(Record(language=request, outputs=[output]), 0)


def scores_and_gradients(config, placement):
    scorer = make_scorer(config, None, placement)
    scorer.load(random_weights(scorer, 1))
    logprobs = scorer.score([answer(1), answer(2)]).logprobs
    logprobs.sum().backward()
    return {"logprobs": logprobs} | {name: each.grad for name, each in scorer.parameters().items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
@pytest.mark.parametrize("architecture", TODAYS)
def test_the_scores_and_the_gradients_are_the_same(folder_of, architecture, device):
    config = language_config(folder_of(architecture), dtype="bfloat16", device=device)
    whole, offloaded = (scores_and_gradients(config, placement) for placement in (WHOLE, Offloaded()))
    assert all(tensor.abs().sum() > 0 for name, tensor in whole.items() if ".0." in name)
    # A card adds up some gradients in no fixed order.
    exactly = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 0.05, "atol": 0.01}
    torch.testing.assert_close(offloaded, whole, **exactly)


def test_a_pass_that_fails_leaves_no_block_on_the_card(folder):
    scorer = make_scorer(language_config(folder), None, Offloaded())
    block = blocks_of(scorer._network.model)[1]
    on_host = list(block.parameters())
    seen = []

    def fail(*_):
        seen.extend(block.parameters())
        raise torch.OutOfMemoryError

    block.mlp.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        scorer.score([answer(1)])
    assert seen and not set(seen) & set(on_host)
    assert set(block.parameters()) == set(on_host)
