"""Each kind of attention, and the models that have none to pack, against plain transformers."""

import pytest
import torch

from liveloop_policies.language.network import Network
from liveloop_policies.language.prepacking import prepack
from liveloop_policies.precision import agreement_limit
from tests.policies.helpers import (
    answers_of,
    assert_match_reference,
    generate,
    limit_logits,
    logged,
    mean_gap,
    merged,
    mixed_requests,
    probes_of,
    prompt,
    random_weights,
    request,
    scored,
    start_scorer,
)
from tests.tiny_models import ARCHITECTURES, WINDOW, plain_model

UNPACKED = {"bloom", "mamba", "qwen3_5", "lfm2", "nemotron_h"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampler_and_scorer_match_plain_transformers(start_sampler, folder_of, architecture):
    folder = folder_of(architecture)
    sampler, scorer = start_sampler(folder), start_scorer(folder)
    assert sampler._engine._network.packed == scorer._network.packed == (architecture not in UNPACKED)
    assert architecture not in UNPACKED or sampler._engine._runner.is_batched
    assert scorer._network.head.is_separable
    limit_logits(scorer, 7)
    weights = random_weights(scorer, 1)
    sampler.load(weights, probes_of(scorer, weights))
    requests = [
        request(prompt(2), max_tokens=WINDOW + 3),
        request(prompt(3 * WINDOW), n=2, max_tokens=4),
        request([*prompt(2 * WINDOW), 1, 2], top_p=0.8, max_tokens=4),
    ]
    records = generate(sampler, requests * 2, [0, 0, 0, 1, 1, 1])
    base, adapted = records[:3], records[3:]
    # Alone, a sequence within the window is attended to without a mask.
    for length in (WINDOW, WINDOW + 1):
        base += generate(sampler, [request(prompt(length, length), max_tokens=2)])

    assert_match_reference(base, plain_model(folder))
    assert_match_reference(adapted, merged(folder, weights))
    assert scored(scorer, base, base=True) == pytest.approx(logged(base), abs=1e-4)
    scores = scorer.score(answers_of(adapted))
    assert scores.logprobs.tolist() == pytest.approx(logged(adapted), abs=1e-4)
    scores.logprobs.sum().backward()
    for name, parameter in scorer.parameters().items():
        assert 0 < parameter.grad.norm() < torch.inf, name


def test_a_head_that_does_something_unknown_is_left_in_its_model(folder):
    model, tokens = plain_model(folder), prompt(9)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.sin())
    expected = model(torch.tensor([tokens])).logits[0, -5:]
    network = Network(model)
    network.logits_at_once = 1
    ((found,),), _ = network.read_last([tokens], [5], lambda _, __, logits: logits)
    assert not network.head.is_separable
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("reads_a_weight", [False, True])
def test_weights_are_prepacked_unless_the_model_reads_them_itself(folder, reads_a_weight):
    model, tokens = plain_model(folder).requires_grad_(False), torch.tensor([prompt(9)])
    if reads_a_weight:
        model.lm_head.register_forward_hook(lambda head, _, logits: logits + head.weight[0, 0])
    expected = model(tokens).logits
    assert prepack(model, lambda: model(tokens[:, :3]).logits) != reads_a_weight
    assert model.lm_head.weight.is_mkldnn != reads_a_weight
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)


def half_precision_gaps(start_sampler, folder, device):
    """From the sampler's log-probabilities to the scorer's, in bfloat16 and in float32."""
    options = {"dtype": "bfloat16", "device": device, "cache_tokens": 4096}
    sampler, scorer = start_sampler(folder, **options), start_scorer(folder, **options)
    exact = start_scorer(folder)
    assert sampler._engine._network.packed
    assert {parameter.dtype for parameter in scorer.parameters().values()} == {torch.float32}
    weights = random_weights(scorer, 1)
    sampler.load(weights, probes_of(scorer, weights))
    exact.load(weights)
    requests = mixed_requests()
    records = generate(sampler, requests, [1] * len(requests))
    assert {record.dtype for record in records} == {"bfloat16"}
    scorer.score(answers_of(records)).logprobs.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in scorer.parameters().values())
    return [mean_gap(logged(records), scored(each, records)) for each in (scorer, exact)]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_bfloat16_agrees_within_the_limit(start_sampler, folder_of, architecture):
    gaps = half_precision_gaps(start_sampler, folder_of(architecture), "cpu")
    assert max(gaps) < agreement_limit("bfloat16")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_bfloat16_agrees_within_the_limit_on_cuda(start_sampler, folder):
    assert max(half_precision_gaps(start_sampler, folder, "cuda")) < agreement_limit("bfloat16")
