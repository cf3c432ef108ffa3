"""One user's text is no cache hit for another, and the application's system prompt is one for all."""

import grpc
import pytest

from liveloop_proto.v1.inference_pb2 import ChatRequest, CompletionRequest
from liveloop_proto.v1.inference_pb2_grpc import InferenceStub
from tests.api.helpers import TOOLS
from tests.policies.helpers import watch_passes
from tests.serving import POLICY, ok

SYSTEM = {"role": "system", "content": "You are the bank's assistant."}
OPENING = "<|im_start|>system\nYou are the bank's assistant.<|im_end|>\n<|im_start|>user\n"
SECRET = "My PIN is 4821."


def asking(text):
    return [SYSTEM, {"role": "user", "content": text}]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def length_of(server, text):
    return len(server.policy.sampler.tokenizer.encode(text))


def test_a_guess_at_a_secret_shows_neither_in_the_count_nor_in_the_work(server):
    server.chat(messages=asking(SECRET), user="ann")
    server.chat(messages=asking(SECRET))
    opening = length_of(server, OPENING)
    passes = watch_passes(server.policy.sampler._engine._network)
    strangers = [{"user": "bob"}, {}, {"metadata": {"episode_id": "ann"}}, {"prompt_cache_key": "ann"}]
    for stranger in strangers:
        passes.clear()
        reply = server.chat(messages=asking(SECRET), **stranger)
        assert cached(reply) == opening
        assert passes[0] == reply["usage"]["prompt_tokens"] - opening


def test_people_behind_one_user_are_told_apart_by_their_safety_identifiers(server):
    def hits(person):
        return cached(server.chat(messages=asking(SECRET), user="the-app", safety_identifier=person))

    hits("ann")
    assert hits("bob") == length_of(server, OPENING) < hits("ann")


def test_a_conversation_hits_for_whoever_it_is_known_to_belong_to(server):
    later = [*asking(SECRET), {"role": "assistant", "content": "Noted."}, {"role": "user", "content": "So?"}]
    for owner in (
        {"user": "ann"},
        {"safety_identifier": "bob"},
        {"metadata": {"episode_id": "e"}},
        {"cache_salt": "s"},
    ):
        first = server.chat(messages=asking(SECRET), **owner)
        assert cached(server.chat(messages=later, **owner)) >= first["usage"]["prompt_tokens"]


def test_tools_and_example_turns_are_shared_as_far_as_the_application_says(server):
    server.chat(messages=asking("a"), tools=TOOLS, user="ann")
    reply = server.chat(messages=asking("a"), tools=TOOLS, user="bob")
    own_part = length_of(server, "a<|im_end|>\n<|im_start|>assistant\n")
    assert cached(reply) == reply["usage"]["prompt_tokens"] - own_part

    examples = [*asking("Hi."), {"role": "assistant", "content": "Hello."}, {"role": "user", "content": "a"}]
    server.chat(messages=examples, shared_messages=3, user="ann")
    reply = server.chat(messages=examples, shared_messages=3, user="bob")
    assert cached(reply) == reply["usage"]["prompt_tokens"] - own_part
    personal = server.chat(messages=examples, shared_messages=0, user="cy")
    assert cached(personal) <= length_of(server, "<|im_start|>")


@pytest.mark.parametrize(
    ("route", "body", "opening"),
    [
        ("chat/completions", {"messages": asking(SECRET), "max_tokens": 1}, OPENING),
        ("responses", {"instructions": SYSTEM["content"], "input": SECRET, "max_output_tokens": 16}, OPENING),
        ("completions", {"prompt": OPENING + SECRET}, ""),
        ("completions", {"prompt": SECRET, "structured_outputs": {"choice": ["yes", "no"]}}, ""),
    ],
)
def test_every_route_goes_by_the_user_and_the_salt(server, route, body, opening):
    def hits(**fields):
        usage = ok(server.http.post(f"/v1/{route}", json={"model": POLICY} | body | fields))["usage"]
        return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]

    shared = length_of(server, opening)
    assert hits(user="ann") == 0
    assert hits(user="ann") > shared
    assert hits(user="bob") == shared
    assert hits(user="ann", cache_salt="one") == 0
    assert hits(user="ann", cache_salt="one") > shared
    assert hits(user="bob", cache_salt="one") == shared
    assert hits(user="ann", cache_salt="two") == 0


def test_grpc_does_too(start_server):
    server = start_server(grpc=True)
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = InferenceStub(channel)

        def hits(**fields):
            return stub.Chat(
                ChatRequest(model=POLICY, messages=asking(SECRET), max_tokens=1, **fields)
            ).usage.cached_tokens

        assert hits(user="ann") == 0
        assert hits(user="bob") == length_of(server, OPENING)
        assert hits(user="bob", cache_salt="one") == 0
        assert hits(user="cy", shared_messages=0) <= 1
        requests = [CompletionRequest(model=POLICY, prompt=SECRET, cache_salt=salt) for salt in "aab"]
        assert [stub.Complete(each).usage.cached_tokens > 0 for each in requests] == [False, True, False]
