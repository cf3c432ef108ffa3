import asyncio
import json
from collections import Counter
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from liveloop_core.errors import Overloaded
from liveloop_policies.language.cache_scope import scope_of
from liveloop_policies.language.option_encoder import Option
from liveloop_policies.weights import Weights
from tests.engines.driving import generate, generate_one, generate_together
from tests.policies.helpers import (
    END_OF_TEXT_ID,
    END_OF_TURN_ID,
    MIXED_SETTINGS,
    NO_END,
    answers_of,
    assert_match_reference,
    finish,
    logged,
    mixed_requests,
    prompt,
    request,
    scored,
    tokens_of,
)
from tests.tiny_models import CONTEXT, reference_distributions


def assert_scored_alike(scorer, records):
    scorer.load(Weights())
    assert logged(records) == pytest.approx(scored(scorer, records), abs=1e-4)


def test_mixed_settings_in_one_batch_match_the_reference_and_the_scorer(sampler, base, scorer):
    records = generate_together(sampler, mixed_requests())
    assert_match_reference(records, base)
    assert_scored_alike(scorer, records)
    gap = max(abs(a - b) for a, b in zip(logged(records), scored(scorer, records), strict=True))
    print(f"largest gap from the scorer {gap:.2g}")


def test_greedy_answers_are_logged_with_their_bias_and_penalties(sampler, base, scorer):
    requests = [request(prompt(5), **settings | {"temperature": 0}) for settings in MIXED_SETTINGS]
    records = generate_together(sampler, requests)
    assert_match_reference(records, base)
    assert_scored_alike(scorer, records)
    assert all(record.outputs[0].deterministic for record in records)


@pytest.mark.parametrize("temperature", [1e-6, 1e-3, 0.01, 2])
def test_the_record_has_the_temperature_that_was_used(sampler, scorer, base, temperature):
    # The bias brings two tokens so close that even the lowest temperature matters.
    row = reference_distributions(base, prompt(4), [0])[0]
    bias = {7: 20.0, 8: 20.0 + (row[7] - row[8]).item() - 0.004}
    records = generate(sampler, [request(prompt(4), temperature=temperature, max_tokens=1, logit_bias=bias)])
    scorer.load(Weights())
    assert logged(records) == pytest.approx(scored(scorer, records), abs=0.01)


def test_tokens_are_drawn_as_often_as_their_logged_probability_says(sampler, base):
    settings = {"temperature": 0.7, "top_k": 4}
    asked = request(prompt(3), n=60, max_tokens=1, **settings)
    asked.settings.ClearField("seed")
    drawn = Counter(t for _ in range(10) for (t,) in tokens_of(generate(sampler, [asked])))
    chances = reference_distributions(base, prompt(3), [0], logit_bias=NO_END, **settings)[0].exp()
    assert set(drawn) == set(chances.nonzero()[:, 0].tolist())
    chi_squared = sum((count - 600 * chances[t]) ** 2 / (600 * chances[t]) for t, count in drawn.items())
    assert chi_squared < 31  # by chance, once in a million


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-6}])
def test_a_forced_choice_is_marked_so(sampler, settings):
    (output,) = generate(sampler, [request(prompt(4), **settings)])[0].outputs
    assert [support.size for support in output.language.supports] == [1] * 8
    assert output.deterministic and list(output.logprobs) == [0] * 8


def test_a_small_kept_set_is_logged_and_none_where_nothing_is_cut(sampler, base):
    cut, whole = generate(sampler, [request(prompt(4), top_k=20), request(prompt(4))])
    output = cut.outputs[0].language
    rows = reference_distributions(base, prompt(4), output.token_ids, top_k=20, logit_bias=NO_END)
    assert [set(s.ids) for s in output.supports] == [set(row.topk(20).indices.tolist()) for row in rows]
    assert not whole.outputs[0].language.supports


@pytest.mark.parametrize(("settings", "count"), [({}, 5), ({"top_k": 3}, 3), ({"top_p": 0.99}, 5)])
def test_alternatives_are_the_likeliest_possible_tokens(sampler, base, settings, count):
    (output,) = generate(sampler, [request(prompt(4), top_logprobs=5, **settings)])[0].outputs
    rows = reference_distributions(base, prompt(4), output.language.token_ids, logit_bias=NO_END, **settings)
    for row, alternatives in zip(rows, output.alternatives, strict=True):
        assert list(alternatives.ids) == row.topk(count).indices.tolist()
        assert list(alternatives.logprobs) == pytest.approx(row.topk(count).values.tolist(), abs=1e-4)


def test_a_seed_gives_the_same_choices_in_any_batch_and_they_differ(sampler):
    asked = request(prompt(6), n=3, seed=-1)
    alone = tokens_of(generate(sampler, [asked]))
    assert tokens_of(generate_together(sampler, [*mixed_requests()[:5], asked]))[-3:] == alone
    assert len(set(map(tuple, alone))) == 3


@pytest.mark.parametrize("token", [END_OF_TEXT_ID, END_OF_TURN_ID])
def test_every_end_token_ends_an_answer_and_is_logged(sampler, token):
    requests = [
        request(prompt(4), logit_bias={token: 100}, max_tokens=limit, ignore_eos=ignored)
        for limit, ignored in [(8, False), (1, False), (3, True)]
    ]
    records = generate(sampler, requests)
    assert tokens_of(records) == [[token], [token], [token] * 3]
    assert [record.outputs[0].finish_reason for record in records] == ["stop", "stop", "length"]


def test_an_answer_may_fill_the_context(sampler, base):
    records = generate(sampler, [request(prompt(CONTEXT - left), max_tokens=0) for left in (1, 5)])
    assert list(map(len, tokens_of(records))) == [1, 5]
    assert {record.outputs[0].finish_reason for record in records} == {"length"}
    assert_match_reference(records, base)


def test_a_repeated_prompt_comes_from_the_cache(sampler, base):
    (_, cold), (record, warm) = (generate_one(sampler, request(prompt(100, seed=71))) for _ in range(2))
    assert cold < 5 and 64 <= warm <= 100
    assert_match_reference([record], base)


@pytest.mark.parametrize(
    "options", [(), (Option("a", [5, END_OF_TURN_ID]), Option("b", [6, END_OF_TURN_ID]))]
)
def test_only_the_applications_part_of_a_prompt_is_a_hit_for_another_user(sampler, base, options):
    asked = replace(request(prompt(140, seed=72 + len(options))), options=options)

    def hits(user, salt=""):
        record, cached = generate_one(sampler, replace(asked, scope=scope_of(70, salt, {user} - {""}, None)))
        if not options:
            assert_match_reference([record], base)
        return cached

    assert hits("ann") < 5
    assert hits("ann") >= 128
    assert 64 <= hits("bob") <= 70  # vLLM holds blocks of 32
    assert 64 <= hits("") <= 70
    assert 64 <= hits("") <= 70
    assert hits("ann", "salt") == 0
    assert 64 <= hits("bob", "salt") <= 70


SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
GRAMMARS = [
    LLMatcher.grammar_from_json_schema(
        SCHEMA | {"additionalProperties": False}, defaults={"whitespace_flexible": False}
    ),
    LLMatcher.grammar_from_lark('start: "yes" | "no" | "hello world" | /[0-9]{3}/'),
]


def test_constrained_tokens_are_logged_as_the_scorer_scores_them(sampler, scorer):
    requests = [
        request(prompt(4, at), grammar=GRAMMARS[at % 2], max_tokens=30, **{"logit_bias": None} | settings)
        for at, settings in enumerate(MIXED_SETTINGS)
    ]
    records = generate_together(sampler, [*requests, request(prompt(3))])
    assert_scored_alike(scorer, records)
    for at, answer in enumerate(answers_of(records[:-1])):
        *tokens, last = answer.output.language.token_ids
        text = sampler.tokenizer.decode(tokens)
        assert (last, answer.output.finish_reason) == (END_OF_TEXT_ID, "stop")
        if at % 2:
            assert text in ("yes", "no", "hello world") or text.isdigit()
        else:
            assert json.loads(text) in ({"a": True}, {"a": False})


def test_a_full_queue_takes_nothing_and_cancelling_makes_room(sampler, base):
    long = request(prompt(3), n=63, max_tokens=200)

    async def run():
        with sampler._engine.paused():
            crowd = sampler.begin(long, 0)
            with pytest.raises(Overloaded):
                sampler.begin(replace(long, n=2), 0)
            last = sampler.begin(request(prompt(5)), 0)
            cancelled = crowd.close()
            after = sampler.begin(request(prompt(6), n=63, max_tokens=1), 0)
        return cancelled, await finish(last), await finish(after)

    cancelled, *records = asyncio.run(run())
    assert {(output.finish_reason, len(output.logprobs)) for output in cancelled.outputs} == {
        ("cancelled", 0)
    }
    assert_match_reference(records, base)


def test_cancelling_midway_leaves_the_others_alone(sampler, base):
    async def run():
        rollouts = [sampler.begin(request(prompt(5, at), max_tokens=60), 0) for at in range(2)]
        await anext(rollouts[0].events())
        return rollouts[0].close(), await finish(rollouts[1])

    cancelled, whole = asyncio.run(run())
    assert cancelled.outputs[0].finish_reason == "cancelled"
    assert 0 < len(cancelled.outputs[0].logprobs) < len(whole.outputs[0].logprobs) == 60
    assert_match_reference([cancelled, whole], base)
