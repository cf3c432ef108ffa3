"""Sharing, eviction, preemption and cancellation change how much is computed, and never a result."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch

from liveloop_core.errors import ConfigError, Overloaded, Unavailable
from liveloop_policies.language.cache_scope import scope_of
from liveloop_policies.language.prefix_cache import PrefixCache
from tests.policies.helpers import (
    assert_match_reference,
    finish,
    generate,
    paused,
    prompt,
    rationed,
    request,
    tokens_of,
    watch_passes,
)


def free_slots(sampler):
    engine = sampler._engine
    return engine._call(lambda: engine._runner._prefixes.available)


def test_a_warm_prefix_is_not_computed_again(sampler, reference):
    passes = watch_passes(sampler._engine._network)

    async def run(tokens):
        passes.clear()
        rollout = sampler.begin(request(tokens, max_tokens=3), 0)
        record = await finish(rollout)
        assert_match_reference([record], reference)
        return passes[0], rollout.cached_tokens

    assert asyncio.run(run([*prompt(50), 1, 2])) == (52, 0)
    assert asyncio.run(run([*prompt(50), 3, 4, 5])) == (3, 50)
    assert asyncio.run(run([*prompt(50), 1, 2]))[0] == 1
    assert asyncio.run(run(prompt(20)))[0] == 1


def test_settings_that_overflow_leave_the_cache_warm(sampler):
    with pytest.raises(FloatingPointError):
        generate(sampler, [request(prompt(40), repetition_penalty=1e-44)])
    passes = watch_passes(sampler._engine._network)
    generate(sampler, [request(prompt(40))])
    assert passes[0] == 1


def test_a_later_turn_reuses_the_answer_before_it(sampler, reference):
    (answer,) = tokens_of(generate(sampler, [request(prompt(10))]))
    passes = watch_passes(sampler._engine._network)
    assert_match_reference(generate(sampler, [request([*prompt(10), *answer, 1, 2])]), reference)
    assert passes[0] == 3  # the answer's last token was never fed


def test_two_users_in_one_pass_share_only_the_applications_part(sampler, reference):
    passes = watch_passes(sampler._engine._network)
    requests = [
        replace(request(prompt(30), n=2), scope=scope_of(10, "", {user}, None)) for user in ("ann", "bob")
    ]
    assert_match_reference(generate(sampler, requests), reference)
    assert passes[0] == 10 + 20 + 20


def test_requests_that_arrive_together_share_their_prefix(sampler, reference):
    passes = watch_passes(sampler._engine._network)
    requests = [request([*prompt(40), at], n=2, max_tokens=3) for at in range(4)] + [request(prompt(30))]
    assert_match_reference(generate(sampler, requests), reference)
    assert passes[0] == 44


def test_long_prompts_are_fed_in_parts_beside_a_running_stream(sampler, reference):
    sampler._engine._runner._step_tokens = 32
    passes = watch_passes(sampler._engine._network)
    requests = [request(prompt(3), max_tokens=20), request(prompt(200, 1), n=2), request(prompt(150, 2))]
    assert_match_reference(generate(sampler, requests), reference)
    assert max(passes) <= 32 + 3
    assert sum(passes) <= 353 + 19 + 3 * 7


def test_a_pass_may_end_with_no_sequence_ready(sampler, reference):
    sampler._engine._runner._step_tokens = 16
    assert_match_reference(generate(sampler, [request(prompt(70))]), reference)


def test_preemption_changes_no_answer(start_sampler, reference):
    requests = [request(prompt(10, seed), max_tokens=25) for seed in range(5)]
    small = start_sampler(cache_tokens=48)
    passes = watch_passes(small._engine._network)
    records = generate(small, requests)
    assert sum(passes) > 5 * 34  # so some were computed twice
    assert tokens_of(records) == tokens_of(generate(start_sampler(), requests))
    assert_match_reference(records, reference)
    assert free_slots(small) == 48


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_through_a_small_cache(start_sampler, reference, seed):
    chance = random.Random(seed)
    sampler = start_sampler(cache_tokens=40, max_running=5)
    sampler._engine._runner._step_tokens = 7

    def draw():
        tokens = prompt(chance.randint(1, 20), chance.randrange(3)) + prompt(chance.randrange(4), 9)
        # With two tokens to choose from, answers often run into each other's cached paths.
        settings = {"logit_bias": {1: 30, 2: 30}, "seed": chance.randrange(3)}
        return request(tokens, n=chance.randint(1, 3), max_tokens=chance.randint(1, 17), **settings)

    for _ in range(2):
        assert_match_reference(generate(sampler, [draw() for _ in range(8)]), reference)
    assert free_slots(sampler) == 40


def test_the_longest_idle_leaf_is_evicted_first():
    cache = PrefixCache(4)
    root = cache.root(0)
    for first in (1, 2):
        cache.release(cache.add(cache.add(root, first), 9))
    cache.add(root, 3)
    assert {token: list(node.children) for token, node in root.children.items()} == {1: [], 2: [9], 3: []}
    assert cache.available == 3


def test_no_more_than_max_running_share_a_pass(start_sampler):
    sampler = start_sampler(max_running=2)
    passes = watch_passes(sampler._engine._network)
    assert all(
        len(tokens) == 8 for tokens in tokens_of(generate(sampler, [request([at]) for at in range(5)]))
    )
    assert max(passes) == 2


def test_cancelling_frees_the_queue_and_the_cache(start_sampler):
    sampler = start_sampler(max_running=1, max_queue=1, cache_tokens=256)

    async def run():
        running, waiting = (sampler.begin(request(prompt(5, seed), max_tokens=250), 0) for seed in (0, 1))
        await anext(running.events())
        with paused(sampler):
            records = [waiting.close(), running.close()]
        assert free_slots(sampler) == 256
        return [*records, await finish(sampler.begin(request(prompt(5), n=2), 0))]

    outputs = [output for record in asyncio.run(run()) for output in record.outputs]
    assert [output.finish_reason for output in outputs] == ["cancelled", "cancelled", "length", "length"]


def test_a_full_queue_takes_all_of_a_request_or_none(start_sampler):
    sampler = start_sampler(max_running=1, max_queue=2)

    async def run():
        first = sampler.begin(request([1], n=2), 0)
        with pytest.raises(Overloaded):
            sampler.begin(request([1], n=2), 0)
        return await asyncio.gather(finish(first), finish(sampler.begin(request([1]), 0)))

    assert len(tokens_of(asyncio.run(run()))) == 3
    assert len(tokens_of(generate(sampler, [request([1], n=3)]))) == 3


def test_a_request_for_a_version_not_held_takes_no_place(start_sampler):
    sampler = start_sampler(max_running=1, max_queue=0)
    with pytest.raises(KeyError):
        generate(sampler, [request([1])], [7])
    assert len(tokens_of(generate(sampler, [request([1])]))) == 1


def test_the_context_is_no_longer_than_the_cache(start_sampler, reference):
    sampler = start_sampler(cache_tokens=16)
    records = generate(sampler, [request(prompt(6), n=2, max_tokens=0)])
    assert list(map(len, tokens_of(records))) == [10, 10]
    assert_match_reference(records, reference)
    with pytest.raises(ConfigError, match="allow 16"):
        start_sampler(cache_tokens=16, max_context=17)


def test_a_failed_pass_leaves_no_half_written_cache(sampler, reference):
    def fail(*_):
        raise MemoryError

    hook = sampler._engine._network.model.model.layers[1].register_forward_pre_hook(fail)
    with pytest.raises(MemoryError):
        generate(sampler, [request(prompt(20))])
    hook.remove()
    assert_match_reference(generate(sampler, [request(prompt(20))]), reference)


def test_a_non_finite_pass_leaves_nothing_in_the_cache(sampler, reference):
    layer = sampler._engine._network.model.model.layers[0]
    hook = layer.register_forward_hook(lambda _, __, output: output * torch.nan)
    with pytest.raises(FloatingPointError):
        generate(sampler, [request(prompt(20))])
    hook.remove()
    assert_match_reference(generate(sampler, [request(prompt(20))]), reference)


def test_a_non_finite_pass_spares_the_sequences_that_it_did_not_reach(start_sampler, reference):
    sampler = start_sampler(max_running=2)

    def spoil_once(_, __, logits):
        hook.remove()
        logits[0, 0] = torch.nan

    hook = sampler._engine._network.model.lm_head.register_forward_hook(spoil_once)

    async def run():
        with paused(sampler):
            rollouts = [sampler.begin(request(prompt(10, seed)), 0) for seed in range(3)]
        return await asyncio.gather(*map(finish, rollouts), return_exceptions=True)

    spoiled, running, queued = asyncio.run(run())
    assert isinstance(spoiled, FloatingPointError)
    assert_match_reference([running, queued], reference)
    assert free_slots(sampler) == sampler._engine._runner.capacity


def test_closing_fails_what_is_under_way_and_what_comes_later(sampler):
    async def run():
        with rationed(sampler, 100):
            rollout = sampler.begin(request([1], n=64, max_tokens=250), 0)
            sampler.close()
        with pytest.raises(Unavailable):
            await asyncio.wait_for(finish(rollout), 20)
        with pytest.raises(Unavailable):
            sampler.begin(request([1]), 0)

    asyncio.run(run())
    with pytest.raises(Unavailable):
        sampler.unload(0)
