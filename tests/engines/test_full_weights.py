import asyncio
from contextlib import nullcontext
from itertools import pairwise

import pytest

from liveloop_core.errors import BadVersion
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import ComponentWeights, Weights
from tests.engines.driving import files_of, generate, generate_one, start_sampler
from tests.policies.helpers import (
    NO_END,
    assert_match_reference,
    finish,
    logged,
    mean_gap,
    probes_of,
    prompt,
    rationed,
    request,
    start_scorer,
    tokens_of,
)
from tests.serving import nudged, plain_version
from tests.tiny_models import plain_model, reference_logprobs

FULL = {"lora_rank": 0}
ASKED = request(prompt(100))
PENALISED = {"frequency_penalty": 0.5, "repetition_penalty": 1.2, "top_k": 30}


class Rig:
    def __init__(self, folder, sampler):
        self.folder, self.sampler, self.scorer = folder, sampler, start_scorer(folder, train=FULL)
        self.cold, _ = generate_one(sampler, ASKED)
        self.base = sampler.base_tensors(COMPONENT, "float32")

    def weights(self, version):
        return Weights(version, {COMPONENT: ComponentWeights(nudged(self.base, version))})

    def swap(self, version):
        self.sampler.load(self.weights(version), probes_of(self.scorer, self.weights(version)))

    def model(self, version):
        return plain_version(self.folder, self.weights(version)) if version else plain_model(self.folder)

    def assert_serves(self, version):
        records = generate(self.sampler, [ASKED])
        assert [span.version for span in records[0].outputs[0].spans] == [version]
        assert_match_reference(records, self.model(version))


@pytest.fixture(scope="module", params=["llama", "qwen2"], ids=["own head", "tied head"])
def rig(request, engine, model_of):
    with start_sampler(model_of(request.param), engine, train=FULL) as sampler:
        yield Rig(model_of(request.param), sampler)


def test_a_swap_onto_a_warm_cache_equals_a_cold_start(rig):
    rig.swap(1)
    rig.assert_serves(1)
    other, cached = generate_one(rig.sampler, ASKED)
    assert cached >= 64 and mean_gap(logged([other]), logged([rig.cold])) > 0.01
    rig.sampler.load(rig.sampler.stage(Weights()), [])
    swapped, cached = generate_one(rig.sampler, ASKED)
    assert (cached, tokens_of([swapped])) == (0, tokens_of([rig.cold]))
    assert logged([swapped]) == pytest.approx(logged([rig.cold]), abs=1e-4)
    assert not files_of(rig.sampler)


def generate_across(rig, *changes):
    """Long answers, with each change made on another thread once they have got a little further."""

    # vLLM steps in another process, and slowly enough.
    is_local = hasattr(rig.sampler._engine, "_step")

    async def run():
        requests = [request(prompt(4 + 20 * at, at), max_tokens=200, **PENALISED) for at in range(3)]
        rollouts = [rig.sampler.begin(asked, 0) for asked in requests]
        ends = asyncio.gather(*map(finish, rollouts))
        with rationed(rig.sampler, 0) if is_local else nullcontext(lambda _: None) as allow:
            for change in changes:
                before = len(rollouts[0]._record.outputs[0].logprobs)
                allow(60)
                while len(rollouts[0]._record.outputs[0].logprobs) < before + 3:
                    assert not ends.done(), "the answers ended before the swap"
                    await asyncio.sleep(0.001)
                await asyncio.to_thread(change)
        return await ends

    return asyncio.run(run())


def assert_spans_score_under_their_versions(rig, records):
    for record in records:
        (output,) = record.outputs
        assert (len(output.logprobs), output.finish_reason) == (200, "length")
        bounds = pairwise([*(span.start for span in output.spans), 200])
        for span, (start, end) in zip(output.spans, bounds, strict=True):
            ids = record.language.prompt_token_ids, output.language.token_ids
            expected = reference_logprobs(rig.model(span.version), *ids, logit_bias=NO_END, **PENALISED)
            assert output.logprobs[start:end] == pytest.approx(expected[start:end], abs=1e-4)


def test_answers_go_on_across_swaps_and_each_span_has_its_version(rig):
    rig.swap(2)
    new = [(weights, probes_of(rig.scorer, weights)) for weights in map(rig.weights, (3, 4))]
    records = generate_across(rig, lambda: rig.sampler.load(*new[0]), lambda: rig.sampler.load(*new[1]))
    assert [span.version for span in records[0].outputs[0].spans] == [2, 3, 4]
    assert_spans_score_under_their_versions(rig, records)


def test_no_token_comes_from_weights_that_fail_their_probes(rig):
    rig.swap(5)
    weights, foreign = rig.weights(6), probes_of(rig.scorer, rig.weights(7))

    def refused():
        with pytest.raises(BadVersion, match="probes"):
            rig.sampler.load(weights, foreign)

    records = generate_across(rig, refused)
    assert {span.version for record in records for span in record.outputs[0].spans} == {5}
    assert_spans_score_under_their_versions(rig, records)


def test_weights_that_overflow_are_refused_even_without_probes(rig):
    rig.swap(8)
    huge = rig.base | {"model.norm.weight": rig.base["model.norm.weight"] * 3e38}
    with pytest.raises(BadVersion, match="non-finite"):
        rig.sampler.load(Weights(9, {COMPONENT: ComponentWeights(huge)}), [])
    rig.assert_serves(8)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.self_attn.k_proj.weight"])
def test_the_engine_notices_a_tensor_that_was_not_written(rig, name):
    rig.swap(10)
    tensors = nudged(rig.base, 11)
    del tensors[name]
    with pytest.raises(BadVersion, match=r"is missing|did not load"):
        rig.sampler.load(Weights(11, {COMPONENT: ComponentWeights(tensors)}), [])  # not staged first
    rig.assert_serves(10)
