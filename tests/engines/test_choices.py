import asyncio
import math
from collections import Counter

import pytest

from liveloop_core.errors import InvalidRequest, Overloaded
from liveloop_policies.language import runners
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.language.vllm import jobs
from liveloop_policies.weights import ComponentWeights, Weights
from tests.engines.driving import SIZES, generate, generate_one, generate_together, start_sampler
from tests.policies.choosing import OPTIONS, assert_choices_match, choice, reference_value, with_critic
from tests.policies.helpers import (
    assert_match_reference,
    finish,
    logged,
    merged,
    probes_of,
    prompt,
    random_weights,
    request,
    scored,
)
from tests.serving import nudged, plain_version
from tests.tiny_models import CONTEXT
from tests.waiting import wait_for

SETTINGS = [
    {},
    {"temperature": 0, "top_k": 2},
    {"temperature": 0.5},
    {"temperature": 5, "top_k": 3},
    {"temperature": 8, "top_p": 0.7},
    {"top_k": 1},
]
MANY = [[*prompt(1 + at % 9, at), at] for at in range(128)]  # more than either engine scores at once


def test_choices_and_free_text_share_batches_under_two_versions(sampler, scorer, model, base, engine):
    weights = with_critic(random_weights(scorer, 1), SIZES["hidden_size"])
    sampler.load(sampler.stage(weights), probes_of(scorer, weights))
    requests = [choice(prompt(1 + 9 * at), n=2, **settings) for at, settings in enumerate(SETTINGS)]
    requests.append(request(prompt(20), n=2, top_k=5))
    records = generate_together(sampler, requests * 2, [0] * 7 + [1] * 7)
    adapted = merged(model, weights)
    for (*choices, text), plain in ((records[:7], base), (records[7:], adapted)):
        assert_choices_match(choices, plain)
        assert_match_reference([text], plain)
        assert {len(support.ids) for support in text.outputs[0].language.supports} == {5}
    assert scored(scorer, records[7:]) == pytest.approx(logged(records[7:]), abs=3e-4)
    assert not any(output.values for record in records[:7] for output in record.outputs)
    for record in records[7:]:
        value = reference_value(adapted, weights, record.language.prompt_token_ids)
        for output in record.outputs:
            assert output.values == pytest.approx([] if engine == "vllm" else [value], abs=1e-3)


@pytest.mark.parametrize("length", [63, 64, 65])
def test_options_are_scored_again_on_a_warm_cache(sampler, base, length):
    """They reach into the next of vLLM's blocks, which it would take from its cache unscored."""
    asked = choice(prompt(length, length), [prompt(40), [*prompt(40), 3], [4]], temperature=20)
    (cold, none), (warm, cached) = generate_one(sampler, asked), generate_one(sampler, asked)
    assert none == 0 and 32 <= cached <= length
    assert_choices_match([cold, warm], base)


def test_many_options_take_one_place_in_the_queue(sampler, base):
    assert_choices_match(generate(sampler, [choice(prompt(9), MANY, temperature=10)]), base)


def test_draws_follow_the_logged_distribution_and_a_seed_repeats_them(sampler):
    requests = [choice(prompt(5), n=128, temperature=8, top_k=4, seed=seed) for seed in (*range(16), 0)]
    *records, again = generate(sampler, requests)
    draws = [[output.language.option for output in record.outputs] for record in (*records, again)]
    assert draws[0] == draws[-1] != draws[1]
    counts, whole = Counter(at for each in draws[:-1] for at in each), records[0].outputs[0].alternatives[0]
    assert counts.keys() == set(whole.ids)
    for at, logprob in zip(whole.ids, whole.logprobs, strict=True):
        assert counts[at] / 2048 == pytest.approx(math.exp(logprob), abs=0.035)


def test_the_longest_option_that_fits_is_scored(sampler, base):
    length = CONTEXT - max(map(len, OPTIONS)) - 2
    assert_choices_match(generate(sampler, [choice(prompt(length))]), base)
    with pytest.raises(InvalidRequest, match=r"choice\.3 needs 5 more"):
        generate(sampler, [choice(prompt(length + 1))])


def test_a_full_queue_refuses_and_leaving_frees_it(sampler, base, engine):
    async def run():
        with sampler._engine.paused():
            rollouts = [sampler.begin(choice(prompt(4, seed), MANY), 0) for seed in range(64)]
            with pytest.raises(Overloaded):
                sampler.begin(choice([1]), 0)
            left = [rollout.close() for rollout in rollouts[2:]]
        await finish(sampler.begin(choice([1]), 0))
        return left + [rollout.close() for rollout in rollouts[:2]]  # these two are half scored

    outputs = [output for record in asyncio.run(run()) for output in record.outputs]
    assert {(output.delivered, output.finish_reason) for output in outputs} == {(0, "cancelled")}
    inner = sampler._engine
    wait_for(lambda: not (inner._jobs._runs if engine == "vllm" else inner._sequences), "the work to stop")
    assert engine != "vllm" or not inner._process.llm.get_num_unfinished_requests()
    assert_choices_match(generate(sampler, [choice(prompt(4))]), base)


def test_a_swap_in_flight_leaves_all_options_under_one_version(engine, model, base, monkeypatch):
    monkeypatch.setattr(runners, "_OPTION_TOKENS", 12)
    monkeypatch.setattr(jobs, "_OPTIONS_AT_ONCE", 2)
    with start_sampler(model, engine, train={"lora_rank": 0}) as sampler:
        tensors = nudged(sampler.base_tensors(COMPONENT, "float32"), 1)
        weights = with_critic(Weights(1, {COMPONENT: ComponentWeights(tensors)}), SIZES["hidden_size"])
        staged = sampler.stage(weights)

        async def run():
            rollout = sampler.begin(choice(prompt(9), MANY, temperature=2), 0)
            await finish(sampler.begin(request([1], max_tokens=4), 0))  # by when some options are scored
            sampler.load(staged, [])
            return await finish(rollout)

        record = asyncio.run(run())
    (output,) = record.outputs
    (span,) = output.spans  # version 0 only where a busy machine held the swap up
    plain = plain_version(model, weights) if span.version else base
    assert_choices_match([record], plain)
    expected = [reference_value(plain, weights, prompt(9))] if span.version and engine != "vllm" else []
    assert output.values == pytest.approx(expected, abs=1e-3)
