"""Which earlier answer a request is taken to continue, through real replicas and clients."""

import json
from contextlib import closing
from itertools import count

import anthropic
import pytest

from liveloop import Client
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.links import AMBIGUOUS, Exchange, Link, exchange_of, link_of
from liveloop_core.redis.connection import connect
from liveloop_core.redis.keys import Keys
from liveloop_core.versions.store import Store
from tests.api.helpers import CALL, TOOLS, logged_records, script
from tests.api.models import build_chat_model
from tests.redis_server import RedisServer
from tests.serving import POLICY, Server, ok
from tests.waiting import wait_for

KEYS = Keys(POLICY)
THOUGHT = "<think>\nhmm\n</think>\n\n"
_numbers = count()


class Site:
    """Two replicas on a Redis of their own."""

    def __init__(self, redis, client, one, other):
        self.redis, self.client, self.one, self.other = redis, client, one, other

    def say(self, text):
        for server in (self.one, self.other):
            script(server, text)

    def record(self, inference_id):
        return self.one.policy.ledger.look_up(inference_id, self.one.policy.config.rewards)[0]

    def link(self, inference_id):
        return link_of(self.client, KEYS, self.record(inference_id))

    def reply(self, messages, **fields):
        """The link of a request to the other replica."""
        return self.link(self.other.chat(messages=messages, **fields)["id"])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    root = tmp_path_factory.mktemp("linking")
    model = build_chat_model(root / "model", "thinking", special=True)
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis, connect(redis.url) as client:
        common = (model, redis.url, Store(str(root / "store")))
        settings = {"rewards": {"next_message": True}, "grpc": True}
        with (
            closing(Server(*common, root / "one.sqlite", **settings)) as one,
            closing(Server(*common, root / "other.sqlite", **settings)) as other,
        ):
            yield Site(redis, client, one, other)


@pytest.fixture
def site(running):
    running.say(f"{THOUGHT}It is  late.\n")
    return running


def user(text):
    return {"role": "user", "content": text}


def said(text="It is  late.\n"):
    return {"role": "assistant", "content": text}


def question():
    return user(f"question {next(_numbers)}")


@pytest.mark.parametrize("stream", [False, True])
def test_a_plain_openai_loop_links_each_turn_to_the_last_across_replicas(site, stream):
    messages = [{"role": "system", "content": "Be kind."}, question()]
    ids = []
    for turn, server in enumerate((site.one, site.other, site.one)):
        reply = server.openai.chat.completions.create(model=POLICY, messages=messages, stream=stream)
        chunks = list(reply) if stream else [reply]
        ids.append(chunks[0].id)
        parts = [chunk.choices[0].delta if stream else chunk.choices[0].message for chunk in chunks]
        messages += [said("".join(part.content or "" for part in parts)), user(f"reply {turn}")]
    assert list(map(site.link, ids)) == [None, Link(ids[0], 0, 0), Link(ids[1], 0, 0)]
    exchange = exchange_of(site.record(ids[2]))
    assert exchange == Exchange([user("reply 0")], said("It is  late."), [user("reply 1")])
    for own in ids:
        (choice,) = site.one.inference(own)["choices"]
        assert (choice["rewards"], choice["fate"]) == ({}, "waiting")


@pytest.mark.parametrize(
    ("answer", "is_linked"),
    [
        (said("It is late."), True),
        (said() | {"reasoning_content": "hmm"}, True),
        (said(f"{THOUGHT}It is  late."), True),
        (said([{"type": "text", "text": "It is"}, {"type": "text", "text": "late."}]), True),
        (said("It is early."), False),
    ],
)
def test_reasoning_and_white_space_may_differ_but_not_the_words(site, answer, is_linked):
    asked = question()
    first = site.one.chat(messages=[asked])["id"]
    assert site.reply([asked, answer, user("no")]) == (Link(first, 0, 0) if is_linked else None)


def test_edits_and_regenerations_are_branches(site):
    asked = question()
    first = site.one.chat(messages=[asked], user="ada")["id"]
    site.say("Noon.")
    again = site.one.chat(messages=[asked], user="ada")["id"]
    assert site.reply([asked, said("Noon."), user("no")], user="ada") == Link(again, 0, 0)
    assert site.reply([asked, said(), user("no")], user="ada") == Link(first, 0, 0)
    assert site.reply([asked, said(), user("yes")], user="ada") == Link(first, 0, 1)
    assert site.reply([question(), said(), user("no")], user="ada") is None
    assert site.reply([asked, said()], user="ada") is None


@pytest.mark.parametrize(
    "other",
    [
        {"user": "bob"},
        {"user": ""},
        {"safety_identifier": "x"},
        {"cache_salt": "x"},
        {"metadata": {"episode_id": "x"}},
    ],
)
def test_nobody_continues_anothers_answer(site, other):
    asked = question()
    first = site.one.chat(messages=[asked], user="ada")["id"]
    assert site.reply([asked, said(), user("no")], **{"user": "ada"} | other) is None
    assert site.reply([asked, said(), user("no")], user="ada") == Link(first, 0, 0)


def test_equal_answers_go_to_their_named_users_and_to_no_anonymous_one(site):
    asked = question()
    ids = {name: site.one.chat(messages=[asked], user=name)["id"] for name in ("ada", "bob", "", "ada", "")}
    before = Ledger(site.client, POLICY).books().counts[AMBIGUOUS]
    links = {name: site.reply([asked, said(), user("no")], user=name) for name in ids}
    assert links == {"ada": Link(ids["ada"], 0, 0), "bob": Link(ids["bob"], 0, 0), "": None}
    assert Ledger(site.client, POLICY).books().counts[AMBIGUOUS] == before + 1


def test_the_choice_that_is_sent_back_is_the_one_that_is_linked(site):
    del site.one.policy.sampler._engine.submit  # so that the model itself answers
    asked = question()
    first = site.one.chat(
        messages=[asked], n=8, structured_outputs={"choice": ["yes", "no!"]}, temperature=50
    )
    texts = [choice["message"]["content"] for choice in first["choices"]]
    for text in ("yes", "no!"):
        assert site.reply([asked, said(text), user("why")]) == Link(first["id"], texts.index(text), 0)


def test_a_tools_result_replies_to_the_call_however_its_arguments_are_spelled(site):
    site.say(CALL)
    asked = question()
    first = site.one.chat(messages=[asked], tools=TOOLS, max_tokens=400)
    answer = first["choices"][0]["message"]
    (call,) = answer["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    call["function"]["arguments"] = json.dumps(arguments, sort_keys=True, indent=1)
    result = {"role": "tool", "tool_call_id": call["id"], "content": "rain"}
    second = site.other.chat(messages=[asked, answer, result], tools=TOOLS)["id"]
    assert site.link(second) == Link(first["id"], 0, 0)
    assert exchange_of(site.record(second)).reply == [{"role": "tool", "content": "rain"}]


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_tools_result_replies_to_a_call_that_was_cut_short(site, api):
    site.say('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days')
    asked = question()
    if api == "chat":
        stream = site.one.openai.chat.completions.create(
            model=POLICY, messages=[asked], tools=TOOLS, max_tokens=400, stream=True
        )
        chunks = list(stream)
        deltas = [chunk.choices[0].delta for chunk in chunks]
        arguments = "".join(call.function.arguments or "" for own in deltas for call in own.tool_calls or ())
        assert arguments.startswith('{"city"') and not arguments.endswith("}")
        call = {"id": "1", "function": {"name": "weather", "arguments": arguments}}
        answer = said("".join(own.content or "" for own in deltas)) | {"tool_calls": [call]}
        first = chunks[0].id
        link = site.reply([asked, answer, {"role": "tool", "tool_call_id": "1", "content": "bad"}])
    else:
        tools = [{"name": "weather", "input_schema": TOOLS[0]["function"]["parameters"]}]
        fields = {"model": POLICY, "tools": tools, "max_tokens": 400}
        with anthropic.Anthropic(base_url=site.one.url, api_key="unused", max_retries=0) as claude:
            with claude.messages.stream(messages=[asked], **fields) as stream:
                message = stream.get_final_message()
            (call,) = (block for block in message.content if block.type == "tool_use")
            assert call.input == {"city": "Oslo"}
            result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "bad"}])
            second = claude.messages.create(messages=[asked, said(message.content), result], **fields)
        first = message.id
        link = site.link(second.id)
    assert link == Link(first, 0, 0)


def test_an_answer_that_was_begun_by_the_client_is_linked_as_a_whole(site):
    site.say(" late.")
    asked = question()
    begun = {"continue_final_message": True, "add_generation_prompt": False}
    first = site.one.chat(messages=[asked, said("It is")], **begun)["id"]
    assert site.reply([asked, said(), user("no")]) == Link(first, 0, 0)


def test_one_conversation_may_pass_through_every_api(site):
    messages = [question()]
    claude = anthropic.Anthropic(base_url=site.one.url, api_key="unused", max_retries=0)
    with claude, Client(f"grpc://{site.other.grpc_address}") as client:
        calls = [
            lambda: site.other.openai.responses.create(model=POLICY, input=messages),
            lambda: claude.messages.create(model=POLICY, messages=messages, max_tokens=100),
            lambda: client.chat(POLICY, messages),
            lambda: site.one.openai.responses.create(model=POLICY, input=messages),
        ]
        ids = []
        for call in calls:
            ids.append(call().id)
            messages += [said(), user("go on")]
    ids.append(site.other.openai.responses.create(model=POLICY, previous_response_id=ids[-1], input="so").id)
    assert [site.link(own) for own in ids[1:]] == [Link(own, 0, 0) for own in ids[:-1]]


def test_the_export_has_whole_prompts_links_and_written_feedback(site):
    messages = [user("long " * 400)]
    first = site.one.chat(messages=messages, user="eve")
    second = site.other.chat(messages=[*messages, said(), user("no")], user="eve")
    ok(site.one.reward(id=second["id"], feedback="Too late."))
    lines = site.one.http.get(f"/admin/policies/{POLICY}/log", params={"format": "jsonl"}).text.splitlines()
    row = json.loads(lines[-1])
    assert (row["follows"], row["follows_index"], row["feedback"]) == (first["id"], 0, "Too late.")
    assert len(row["prompt_token_ids"]) == second["usage"]["prompt_tokens"] and "long " * 399 in row["prompt"]


def test_turns_that_were_served_while_redis_was_down_are_linked_and_whole_afterwards(site):
    messages = [user("spooled " * 300)]
    site.redis.kill()
    replies = []
    for _ in range(3):
        replies.append(site.one.chat(messages=messages))
        messages += [said(), user("no")]
    site.redis.start()
    ids = [reply["id"] for reply in replies]
    wait_for(lambda: site.client.exists(KEYS.inference(ids[-1])), "the spool")
    records = logged_records(site.client)[-3:]
    assert [link_of(site.client, KEYS, own) for own in records] == [
        None,
        *(Link(own, 0, 0) for own in ids[:2]),
    ]
    lengths = [len(own.language.prompt_token_ids) for own in records]
    assert lengths == [reply["usage"]["prompt_tokens"] for reply in replies]
