"""The servers' part: transcripts, and extra samples."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from liveloop_core.formats import decode
from liveloop_core.log import extras
from liveloop_core.log.ids import InferenceId
from liveloop_core.redis.connection import server_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change, apply
from liveloop_policies.language.chat.call_formats import CallFormat
from liveloop_policies.language.chat.parser import Layout
from liveloop_policies.language.rollout import LanguageRequest, Reading
from liveloop_proto.v1.ledger_pb2 import ReadyGroup
from liveloop_proto.v1.record_pb2 import Context, Record, RecordBatch, TokenSampling
from liveloop_server.language.generation import generate
from liveloop_server.language.policy import Order
from liveloop_server.language.requests import ChatRequest
from liveloop_server.language.transcripts import for_graders, order_extras
from liveloop_trainer.graders.consumer import EXTRAS_MS, grading
from liveloop_trainer.join.joiner import Joiner
from tests.graders.helpers import function
from tests.serving import ENDLESS, HELLO, POLICY, largest_gap, ok
from tests.trainer.joining import clock_ahead
from tests.waiting import wait_for

KEYS = Keys(POLICY)
IN_FOURS = {"functions": {"f": function()}, "group_size": 4}


def logged(server, redis):
    server.books()  # which waits for the outbox
    return [decode(RecordBatch, fields[b"batch"]).records[0] for _, fields in redis.xrange(KEYS.records)]


@contextmanager
def trainer(server, redis):
    """Yields a function that waits for this many ready groups."""
    lease, config = Lease(redis, POLICY), server.policy.config
    redis.set(KEYS.lease, lease.token)
    joiner = Joiner(lease, config, lambda _: None)

    def groups(count):
        wait_for(lambda: [joiner.step()] and redis.xlen(KEYS.ready) >= count, "the groups")
        return [decode(ReadyGroup, fields[b"group"]) for _, fields in redis.xrange(KEYS.ready)]

    with grading(lease, POLICY, config.rewards):
        yield groups


def test_a_function_gets_what_the_client_sent_and_saw(start_server, redis, tmp_path):
    server = start_server(rewards={"functions": {"f": function("keep")}})
    own = {"file": str(tmp_path / "seen"), "truth": [1, {"é": "\u2028"}]}
    common = {"model": POLICY, "metadata": own | {"task": "t"}, "seed": 0}
    chat = server.chat(n=2, **common)
    completion = ok(server.http.post("/v1/completions", json=common | {"prompt": "hello"}))
    response = ok(server.http.post("/v1/responses", json=common | {"input": "yes", "max_output_tokens": 2}))
    with trainer(server, redis) as groups:
        groups(3)
    seen = {(one["id"], one["index"]): one for one in map(json.loads, (tmp_path / "seen").open())}
    assert seen[chat["id"], 1] == {
        "id": chat["id"],
        "index": 1,
        "messages": HELLO,
        "prompt": "hello world",
        "metadata": own,
        "task": "t",
        "episode_id": None,
        "episode_end": False,
        "text": chat["choices"][1]["message"]["content"],
        "reasoning": "",
        "tool_calls": [],
        "finish_reason": chat["choices"][1]["finish_reason"],
    }
    completed = seen[completion["id"], 0]
    assert (completed["prompt"], completed["text"]) == ("hello", completion["choices"][0]["text"])
    assert seen[response["id"], 0]["messages"] == [{"role": "user", "content": "yes"}]
    assert [choice["reward"] for choice in server.inference(chat["id"])["choices"]] == [0, 1]


def test_without_graders_the_metadata_is_logged_and_no_transcript(server, redis):
    server.chat(messages=[{"role": "user", "content": "private"}], metadata={"prompt": "second draft"})
    stored = logged(server, redis)[0].SerializeToString()
    assert b"second draft" in stored and b"private" not in stored


def test_extra_samples_fill_the_group_with_fresh_noise(start_server, redis, reference):
    server = start_server(rewards=IN_FOURS)
    settings = {"seed": 1, "temperature": 1.5, "max_tokens": 16, "logit_bias": ENDLESS}
    server.chat(metadata={"task": "t", "do": "3"}, **settings)
    server.chat(n=2, max_tokens=8, structured_outputs={"choice": ["yes", "no", "hello"]})
    with trainer(server, redis) as groups:
        assert sorted([c.reward for c in group.choices] for group in groups(2)) == [[1] * 4, [3] * 4]
    text, choice, *more = logged(server, redis)
    for first in (text, choice):
        (extra,) = (record for record in more if record.context.group_id == first.id)
        first.language.sampling.ClearField("seed")
        assert (extra.language, extra.context.task) == (first.language, first.context.task)
        assert (extra.assignment.arm, extra.recipe, extra.noise_id) == ("extra", "", 0)
        if first is text:
            assert len({tuple(out.language.token_ids) for out in (*first.outputs, *extra.outputs)}) == 4
            assert largest_gap(server.inference(extra.id), reference) < 1e-4
        else:
            assert {one["text"] for one in json.loads(extra.transcript)["answers"]} <= {"yes", "no", "hello"}
    assert server.books() == {"logged": 8, "waiting": 8, "trained": 0, "dropped": {}}


def test_extras_that_made_way_start_again(start_server, redis):
    server = start_server(rewards=IN_FOURS, device="cpu")
    server.chat(max_tokens=100, logit_bias=ENDLESS)
    with trainer(server, redis) as groups:
        with server.policy.sampler._engine.paused():
            wait_for(lambda: server.policy.capacity._lent, "the extras to start")
            with server.openai.chat.completions.create(
                model=POLICY, messages=HELLO, stream=True, metadata={"capture": "false"}
            ):
                assert not server.policy.capacity._lent
        assert [len(group.choices) for group in groups(1)] == [4]
    assert server.books()["logged"] == 4


def test_extras_are_read_as_their_original_was(start_server):
    layout = Layout("begun", CallFormat("<call>", "</call>"), frozenset(["look_up"]))
    reading = Reading(layout, frozenset([1]), frozenset([2]), keeps_stop=True)
    work = LanguageRequest([5], TokenSampling(temperature=1), continues_prompt=True, reading=reading)
    request, policy = (
        ChatRequest.check({"model": POLICY, "messages": HELLO}),
        start_server(rewards=IN_FOURS).policy,
    )
    order = for_graders(Order(work, InferenceId(POLICY), Context()), request, policy)
    record = Record(context=order.context, outputs=[{}], language={"prompt_token_ids": [5]})
    again = order_extras(order.watch(SimpleNamespace(close=lambda: record)).close()).work
    assert (again.reading, again.continues_prompt, again.n) == (reading, True, 3)


def test_who_gets_no_extras(start_server, redis):
    server = start_server(rewards=IN_FOURS)
    labels = [{"episode_id": "e"}, {"group_id": "g"}, {"capture": "false"}]
    for fields in [
        {"n": 4},
        {"temperature": 0},
        {"model": f"{POLICY}@0"},
        *({"metadata": m} for m in labels),
    ]:
        server.chat(**fields)
    assert [record.recipe for record in logged(server, redis)] == [""] * 5


def test_a_group_whose_extras_never_come_closes_long_before_its_window(start_server, redis):
    server = start_server(rewards=IN_FOURS)
    server.chat()
    server.chat(metadata={"do": "1 / 0"})
    server.close()
    with trainer(server, redis) as groups:
        wait_for(lambda: redis.zcard(KEYS.unfilled) == 2, "the graders")
        assert redis.llen(KEYS.extras) == 1  # none for the answer that could not be graded
        with clock_ahead(EXTRAS_MS / 1000 + 1):
            assert [len(group.choices) for group in groups(1)] == [1]
    assert not redis.exists(KEYS.unfilled, KEYS.due)


def test_the_queue_is_bounded_and_its_jobs_expire(server, redis):
    server.chat()
    (record,), ((entry, _),) = logged(server, redis), redis.xrange(KEYS.records)
    change, now = Change(), server_time_ms(redis)
    for asked_ms in [now] * extras.MAX_JOBS + [now - extras.JOB_MS] * 3:
        extras.ask_for_extras(change, KEYS, entry.decode(), record, asked_ms)
    apply(redis, KEYS, [change])
    assert redis.llen(KEYS.extras) == extras.MAX_JOBS and redis.ttl(KEYS.extras) > 0
    assert extras.take_job(redis, POLICY) == record
    assert redis.llen(KEYS.extras) == extras.MAX_JOBS - 4


@pytest.mark.parametrize(("on_gpu", "n", "is_evicted"), [(True, 1, False), (True, 2, True), (False, 1, True)])
def test_a_request_takes_the_room_that_it_needs_from_extras(start_server, redis, on_gpu, n, is_evicted):
    server = start_server(rewards=IN_FOURS, max_running=4, max_queue=0)
    server.policy.capacity.is_shared = on_gpu
    server.chat(max_tokens=20, logit_bias=ENDLESS)
    order = order_extras(logged(server, redis)[0])
    server.stop.set()  # the engine answers to one event loop at a time
    request = ChatRequest.check({"model": POLICY, "messages": HELLO, "n": n, "max_tokens": 2})

    async def crowd():
        extra = asyncio.create_task(server.policy.sample_extras(order))
        await asyncio.sleep(0)
        async with generate(server.service, request) as generation:
            assert not server.policy.capacity.has_spare(3)
            assert [piece async for piece in generation.rollout.events()]
        await asyncio.wait([extra])
        return extra.cancelled()

    assert asyncio.run(crowd()) == is_evicted
    server.service.outbox.send([]).result()
    assert server.policy.ledger.books().counts["logged"] == 1 + n + (0 if is_evicted else 3)


def test_a_request_does_not_wait_for_a_swap_that_waits_for_extras(start_server, redis):
    server = start_server(rewards=IN_FOURS, train={"lora_rank": 0})
    server.policy.capacity.is_shared = True
    server.chat(max_tokens=200, logit_bias=ENDLESS)
    order, versions = order_extras(logged(server, redis)[0]), server.policy.versions
    server.stop.set()
    request = ChatRequest.check({"model": POLICY, "messages": HELLO, "max_tokens": 1})

    def drain():
        with versions._making_way():
            pass

    async def crowd(pool):
        extra = asyncio.create_task(server.policy.sample_extras(order))
        await asyncio.sleep(0)
        pool.submit(drain)
        wait_for(lambda: versions._arrivals is not None, "the drain")  # with the loop blocked
        async with generate(server.service, request):
            return extra.cancelled()

    with ThreadPoolExecutor(1) as pool:
        assert asyncio.run(crowd(pool))
