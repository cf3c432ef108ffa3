import asyncio
from dataclasses import replace

import pytest

from liveloop_core.errors import BadVersion
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import ComponentWeights, Weights
from tests.engines.driving import files_of, generate, generate_one, generate_together
from tests.policies.helpers import (
    answers_of,
    assert_match_reference,
    finish,
    logged,
    mean_gap,
    merged,
    probes_of,
    prompt,
    random_weights,
    request,
    start_scorer,
    tokens_of,
)
from tests.waiting import wait_for


def test_many_adapters_and_the_base_model_share_a_batch(sampler, scorer, model, base):
    models = {0: base}
    for version in range(1, 7):  # more than vLLM has slots for
        weights = random_weights(scorer, version)
        sampler.load(weights, probes_of(scorer, weights))
        models[version] = merged(model, weights)
    versions = [*models] * 2
    records = generate_together(sampler, [request(prompt(40), top_k=50)] * len(versions), versions)
    for version, record in zip(versions, records, strict=True):
        assert_match_reference([record], models[version])


def test_a_swap_onto_a_warm_cache_equals_a_cold_start(sampler, scorer, model):
    asked, new = request(prompt(100, seed=5)), random_weights(scorer, 2)
    sampler.load(new, [])
    cold, cached = generate_one(sampler, asked, 2)
    assert cached == 0
    sampler.unload(2)
    sampler.load(random_weights(scorer, 1), [])
    generate_one(sampler, asked, 1)
    old, cached = generate_one(sampler, asked, 1)
    assert cached >= 64
    sampler.unload(1)
    sampler.load(replace(new, version=1), [])  # even under the same number
    swapped, _ = generate_one(sampler, asked, 1)
    assert tokens_of([swapped]) == tokens_of([cold])
    assert logged([swapped]) == pytest.approx(logged([cold]), abs=1e-4)
    assert mean_gap(logged([old]), logged([cold])) > 0.01
    assert_match_reference([swapped], merged(model, new))


def test_a_huge_version_number_and_another_rank_are_served(sampler, model):
    scorer = start_scorer(model, train={"lora_rank": 11})
    weights = random_weights(scorer, 2**38 + 1)
    sampler.load(weights, probes := probes_of(scorer, weights))
    found = sampler._engine.logprobs(answers_of(probes), weights.version)
    sampler.unload(weights.version)
    assert found == pytest.approx(logged(probes), abs=1e-4)


def test_a_request_outlives_the_unloading_of_its_adapter(sampler, scorer, model):
    before = files_of(sampler)
    sampler.load(weights := random_weights(scorer, 1), [])

    async def run():
        with sampler._engine.paused():
            kept, dropped = (sampler.begin(request(prompt(5), max_tokens=30), 1) for _ in range(2))
            dropped.close()
            sampler.unload(1)
            sampler.load(random_weights(scorer, 2), [])
        return await finish(kept)

    assert_match_reference([asyncio.run(run())], merged(model, weights))
    sampler.unload(2)
    wait_for(lambda: files_of(sampler) <= before, "the adapters' files to go")


SPOILERS = {
    "non-finite": lambda name, tensor: (name, tensor / 0),
    "shape": lambda name, tensor: (name, tensor[1:]),
    "binds to no layer": lambda name, tensor: (name.replace("layers", "blocks"), tensor),
    "probes": lambda name, tensor: (name, tensor * 1.5),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_a_bad_adapter_is_refused_and_the_old_one_serves_on(sampler, scorer, model, reason):
    old, new = (random_weights(scorer, version) for version in (1, 2))
    sampler.load(old, [])
    before = files_of(sampler)
    sound = new.components[COMPONENT]
    spoilt = ComponentWeights(dict(SPOILERS[reason](*item) for item in sound.tensors.items()), sound.lora)
    with pytest.raises(BadVersion, match=reason):
        sampler.load(Weights(2, {COMPONENT: spoilt}), probes_of(scorer, new))
    assert_match_reference(generate(sampler, [request(prompt(9))], [1]), merged(model, old))
    wait_for(lambda: files_of(sampler) <= before, "its files to go")
    sampler.load(new, probes_of(scorer, new))


def test_non_finite_logits_fail_the_request_and_not_the_engine(sampler, scorer, base):
    sampler._engine.load(random_weights(scorer, 1, size=1e25))  # past the probe that would refuse it
    with pytest.raises(FloatingPointError):
        generate(sampler, [request(prompt(5))], [1])
    assert_match_reference(generate(sampler, [request(prompt(7))]), base)
