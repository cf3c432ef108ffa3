"""Both engines on a GPU, in bfloat16: vLLM's LoRA kernels take nothing wider."""

import pytest
import torch

from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.precision import agreement_limit
from liveloop_policies.weights import ComponentWeights, Weights
from tests.engines.driving import generate_one, generate_together, start_sampler
from tests.policies.helpers import (
    logged,
    mean_gap,
    mixed_requests,
    probes_of,
    prompt,
    random_weights,
    request,
    scored,
    start_scorer,
)
from tests.serving import nudged

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize(("architecture", "rank"), [("llama", 8), ("llama", 0), ("qwen2", 0)])
def test_swaps_onto_a_warm_cache_agree_with_the_scorer(engine, model_of, architecture, rank):
    model, limit = model_of(architecture), agreement_limit("bfloat16")
    options = {"device": "cuda", "dtype": "bfloat16", "train": {"lora_rank": rank}}
    scorer = start_scorer(model, **options)
    with start_sampler(model, engine, vllm={"gpu_memory_utilization": 0.2}, **options) as sampler:
        tensors = sampler.base_tensors(COMPONENT, "bfloat16")
        old, _ = generate_one(sampler, request(prompt(100)))
        for version in (1, 2):
            for step in range(30):  # far enough for bfloat16 to tell the versions apart
                tensors = nudged(tensors, 30 * version + step)
            full = Weights(version, {COMPONENT: ComponentWeights(tensors)})
            weights = random_weights(scorer, version, size=0.1) if rank else full
            sampler.load(weights, probes_of(scorer, weights))
            new, cached = generate_one(sampler, request(prompt(100)), version)
            assert cached == 0
            assert mean_gap(logged([new]), scored(scorer, [new])) < limit
            assert mean_gap(logged([old]), scored(scorer, [old])) > limit
            requests = mixed_requests()
            records = generate_together(sampler, requests, [version] * len(requests))
            assert mean_gap(logged(records), scored(scorer, records)) < limit
