"""/v1/messages through the `anthropic` client."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent

from liveloop_policies.language.engine import Token
from liveloop_server.access import Access
from liveloop_server.language.anthropic.request import MessagesRequest
from liveloop_server.language.requests import ChatRequest
from liveloop_server.language.transcripts import describe_request
from tests.api.helpers import (
    ARGUMENTS,
    CALL,
    TOOLS,
    WEATHER,
    Weather,
    chat,
    logged_records,
    prompt_of,
    schema_format,
    script,
)
from tests.api.shared import CONTEXT, its_replica, site_of_one  # noqa: F401
from tests.pictures.models import about, build_seeing_model, data_url, plain, record_of
from tests.serving import ENDLESS, HELLO, POLICY, ok

KEY = "a-key-for-all"
OFFERED = [
    {"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]},
    {"name": "time", "input_schema": {"type": "object", "properties": {}}},
]
SAME_TOOLS = [TOOLS[0], {"function": {"name": "time", "parameters": OFFERED[1]["input_schema"]}}]
ASKED = {"model": POLICY, "messages": HELLO, "max_tokens": 400, "extra_body": {"seed": 1}}
PLAIN = ASKED | {"thinking": {"type": "disabled"}}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


@pytest.fixture(scope="module")
def client(site):
    with anthropic.Anthropic(base_url=site.replicas[0].url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def streamed(**fields):
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return client.messages.create if request.param == "whole" else streamed


def post(server, **fields):
    return server.http.post(
        "/v1/messages", json={"model": POLICY, "messages": HELLO, "max_tokens": 4} | fields
    )


def text(words, **more):
    return {"type": "text", "text": words, **more}


def record(site, message_id):
    (found,) = (own for own in logged_records(site.client) if own.id == message_id)
    return found


def test_a_message_is_the_chat_answer_and_takes_a_reward(site, server, client, ask):
    asked = PLAIN | {"system": "yes", "max_tokens": 12}
    extras = {"seed": 1, "logit_bias": ENDLESS}
    message = ask(**asked | {"extra_body": extras}, metadata={"user_id": "ada", "task": "t"})
    messages = [{"role": "system", "content": "yes"}, *HELLO]
    answer = chat(server, messages=messages, max_tokens=12, logit_bias=ENDLESS, reasoning_effort="none")
    assert [block.text for block in message.content] == [answer.choices[0].message.content]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 12)
    assert prompt_of(server, message.id) == prompt_of(server, answer.id)
    counted = client.messages.count_tokens(
        model=POLICY, messages=HELLO, system="yes", thinking=PLAIN["thinking"]
    )
    sent = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert counted.input_tokens == sent == answer.usage.prompt_tokens

    assert ok(server.reward(id=message.id, value=1))["status"] == "accepted"
    logged = record(site, message.id)
    assert (logged.context.user, logged.context.task, logged.outputs[0].delivered) == ("ada", "t", 12)


def test_a_tool_loop_is_the_same_conversation_as_in_chat(server, ask):
    script(server, f"<think>Cold?</think>I will look.{CALL}{CALL}")
    message = ask(**ASKED, tools=OFFERED, thinking={"type": "enabled", "budget_tokens": 1024})
    thinking, said, *calls = message.content
    assert (thinking.thinking, said.text, message.stop_reason) == ("Cold?", "I will look.", "tool_use")
    assert thinking.signature and message.usage.output_tokens_details.thinking_tokens > 0
    assert [(call.name, call.input) for call in calls] == [("weather", json.loads(ARGUMENTS))] * 2

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [text("sleet")], **CACHED},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "no sky", "is_error": True},
    ]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [*results, text("so?")]},
    ]
    second = ask(**ASKED | {"messages": HELLO + turns}, tools=OFFERED)
    answer = chat(server, tools=TOOLS).choices[0].message
    told = zip(answer.tool_calls, ["sleet", "Error:\nno sky"], strict=True)
    turns = [answer, *({"role": "tool", "tool_call_id": call.id, "content": own} for call, own in told)]
    expected = chat(server, messages=[*HELLO, *turns, {"role": "user", "content": "so?"}], tools=TOOLS)
    assert prompt_of(server, second.id) == prompt_of(server, expected.id)


def test_the_clients_own_tool_runner_finishes_and_one_header_makes_it_an_episode(site, server, client):
    @anthropic.beta_tool
    def weather(place: dict, metric: bool) -> str:
        """The weather."""
        script(server, "Take a coat.")
        return f"sleet in {place['city']}"

    script(server, CALL)
    headers = {"X-Liveloop-Episode": "run", "X-Liveloop-User": "ada"}
    messages = list(
        client.beta.messages.tool_runner(
            **ASKED, tools=[weather], extra_headers=headers, metadata={"user_id": "pc"}
        )
    )
    assert [message.stop_reason for message in messages] == ["tool_use", "end_turn"]
    assert "sleet in Łódź" in prompt_of(server, messages[1].id)
    contexts = [record(site, message.id).context for message in messages]
    assert [(own.episode_id, own.user, own.user_alias) for own in contexts] == [("run", "ada", "pc")] * 2


def test_what_a_coding_agent_sends_is_taken(server, client):
    script(server, "Done.")
    foreign = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "Hm.", "signature": "another's"},
        {
            "type": "tool_use",
            "id": "toolu_1",
            "name": "no such tool",
            "input": {},
            "caller": {"type": "direct"},
        },
    ]
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    paper = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Snow."}}
    message = client.beta.messages.create(
        model=POLICY,
        betas=["interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
        system=[
            text("x-anthropic-billing-header: cch=1f2e3;"),
            text("Be brief.", **CACHED),
            text("Be kind."),
        ],
        messages=[
            {"role": "user", "content": [text("One.", **CACHED)]},
            {"role": "user", "content": [paper]},
            {"role": "assistant", "content": foreign},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": found}],
            },
            {"role": "system", "content": "Hurry."},
        ],
        tools=[tool | CACHED | {"defer_loading": True} for tool in OFFERED],
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": json.dumps({"device_id": "d" * 64, "account_uuid": "", "session_id": "s" * 36})},
        max_tokens=16 * CONTEXT,
        timeout=60,
    )
    assert (message.content[0].text, message.stop_reason) == ("Done.", "end_turn")
    prompt = prompt_of(server, message.id)
    assert "system\nBe brief.\nBe kind." in prompt and "user\nOne.\nNotes\nSnow.<" in prompt
    assert all(part in prompt for part in ("Hm.", "no such tool", "<tool_response>\nweather\n", "Hurry."))
    assert "billing" not in prompt and "opaque" not in prompt


def test_an_answer_says_why_it_ended(server, ask):
    script(server, "one, two; three")
    message = ask(**PLAIN, stop_sequences=["three", ";"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "one, two",
        "stop_sequence",
        ";",
    )
    message = ask(**PLAIN, stop_sequences=["four"])
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)

    script(server, CALL[: CALL.index("true")])
    assert ask(**PLAIN, tools=OFFERED).stop_reason == "end_turn"  # so that nobody runs half a call


def test_max_tokens_is_a_ceiling_and_a_prompt_that_is_too_long_says_so(server, client):
    def write_to_the_limit(jobs):
        (job,) = jobs
        for ending in [None] * (job.settings.max_tokens - 1) + ["length"]:
            job.emit(Token(job.prompt[0], -1.0, None, None, ending))

    def of_length(tokens):
        counted = client.messages.count_tokens(model=POLICY, messages=[{"role": "user", "content": "~"}])
        return [{"role": "user", "content": "~" * (tokens - counted.input_tokens + 1)}]

    server.policy.sampler._engine.submit = write_to_the_limit
    message = ok(post(server, messages=of_length(CONTEXT - 2), max_tokens=100))
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("model_context_window_exceeded", 2)
    too_long = of_length(CONTEXT + 5)
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {CONTEXT + 5} tokens > "):
        client.messages.create(**ASKED | {"messages": too_long})
    assert client.messages.count_tokens(model=POLICY, messages=too_long).input_tokens == CONTEXT + 5


def test_a_last_message_of_the_assistants_is_continued(server, ask):
    script(server, " 42")
    message = ask(**ASKED | {"messages": [*HELLO, {"role": "assistant", "content": "The answer is"}]})
    assert message.content[0].text == " 42" and prompt_of(server, message.id).endswith("\nThe answer is")
    empty = ask(**ASKED | {"messages": [*HELLO, {"role": "assistant", "content": []}]})
    assert prompt_of(server, empty.id) == prompt_of(server, ask(**ASKED).id)


def test_a_tool_choice_and_a_format_are_enforced_as_in_chat(site, server, client):
    def grammar_of(answer):
        return record(site, answer.id).language.sampling.grammar

    script(server, CALL)
    named = {"type": "function", "function": {"name": "weather"}}
    given = {"type": "json_schema", "schema": WEATHER["parameters"]}
    formatted = {"response_format": schema_format(WEATHER["parameters"])}
    grammars = set()
    for own, same in [
        ({"tool_choice": {"type": "tool", "name": "weather"}}, {"tool_choice": named}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        ({"output_config": {"format": given}}, formatted),
        ({"extra_body": {"output_format": given}}, formatted),
    ]:
        grammar = grammar_of(client.messages.create(**ASKED | own, tools=OFFERED))
        assert grammar and grammar == grammar_of(chat(server, tools=SAME_TOOLS, **same))
        grammars.add(grammar)
    assert len(grammars) == 4
    message = client.messages.create(**PLAIN, tools=OFFERED, tool_choice={"type": "none"})
    assert [block.type for block in message.content] == ["text"]
    script(server, ARGUMENTS)
    assert client.messages.parse(**PLAIN, output_format=Weather).parsed_output.metric is True


@pytest.mark.parametrize("answer", ["", f"<think>a</think>b{CALL}c"], ids=["empty", "everything"])
def test_every_event_is_valid_by_the_clients_own_types(server, answer):
    script(server, answer)
    fields = {"tools": OFFERED, "max_tokens": 400}
    frames = [frame.split("\n") for frame in post(server, stream=True, **fields).text.strip().split("\n\n")]
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [adapter.validate_json(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event.type}" for event in events]
    expected = ["thinking", "text", "tool_use", "text"] if answer else ["text"]
    assert [block.type for block in Message.model_validate(ok(post(server, **fields))).content] == expected
    outline = [
        (event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"
    ]
    blocks = [(f"content_block_{end}", at) for at in range(len(expected)) for end in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_only_the_same_user_finds_a_prompt_in_the_cache(server, ask):
    def cached(user):
        messages = [{"role": "user", "content": f"a secret of {ask.__name__} " * 4}]
        usage = ask(**ASKED | {"messages": messages, "max_tokens": 1}, metadata={"user_id": user}).usage
        return usage.cache_read_input_tokens / (usage.cache_read_input_tokens + usage.input_tokens)

    cached("ada")
    assert cached("eve") < 0.3 < 0.7 < cached("ada")


def test_errors_are_in_anthropics_envelope_and_name_their_cause(server, client):
    def said(*blocks, role="user"):
        return {"messages": [{"role": role, "content": list(blocks)}]}

    call = {"type": "tool_use", "id": "1", "name": "time", "input": {}}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    schema = {"format": {"type": "json_schema", "schema": {"type": "text"}}}
    for fields, cause in [
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": OFFERED * 2}, "two tools"),
        ({"tools": OFFERED, "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"metadata": {"user_id": "x" * 300}}, "metadata.user_id"),
        ({"output_config": schema}, "output_config.format cannot be enforced"),
        ({"system": [{"type": "image"}]}, "system"),
        (said({"type": "container_upload", "file_id": "1"}), "container_upload"),
        (said({"type": ["text"]}), "is not supported here"),
        (said(pdf), "source.type"),
        (said(call), "cannot have a block of the type tool_use"),
        (said(call, role="assistant"), "needs its tool_result"),
        (said(role="assistant"), "no content"),
    ]:
        reply = post(server, **fields)
        error = ErrorResponse.model_validate(reply.json()).error
        assert (reply.status_code, error.type) == (400, "invalid_request_error") and cause in error.message, (
            error
        )
    for call in (
        lambda: client.messages.create(**ASKED | {"model": "other"}),
        lambda: client.models.retrieve("other"),
    ):
        with pytest.raises(anthropic.NotFoundError) as caught:
            call()
        assert ErrorResponse.model_validate(caught.value.body).error.type == "not_found_error"

    server.policy.sampler._engine.submit = lambda jobs: jobs[0].emit(RuntimeError("out of memory"))
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(client.messages.create(**ASKED, stream=True))


def test_a_grader_is_shown_the_request_as_it_is_shown_a_chat(server):
    metadata = {"expected": "4"}
    own = {"model": POLICY, "system": "yes", "messages": HELLO, "max_tokens": 1}
    message = MessagesRequest.check(own | {"metadata": metadata | {"user_id": "ada"}})
    same = {"model": POLICY, "messages": [{"role": "system", "content": "yes"}, *HELLO], "metadata": metadata}
    shown = describe_request(message, server.policy.sampler)
    assert shown == describe_request(ChatRequest.check(same), server.policy.sampler) and shown["prompt"]


def test_the_models_are_listed(server, client):
    (model,) = client.models.list()
    assert ModelInfo.model_validate(model.to_dict()) == client.models.retrieve(POLICY)
    assert (model.id, model.max_input_tokens) == (POLICY, CONTEXT)


def test_pictures_reach_the_model_and_the_key_may_come_either_way(start_server, tmp_path):
    server = start_server(model=build_seeing_model(tmp_path / "model"), access=Access(KEY, KEY))
    server.http.headers["authorization"] = f"Bearer {KEY}"
    colours = [plain("red"), plain("blue")]
    red, blue = (
        {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data_url(own).split(",")[1]},
        }
        for own in colours
    )
    # A result comes before the user's own words, wherever it stands, and so its picture has to as well.
    messages = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [blue, {"type": "tool_result", "tool_use_id": "1", "content": [red]}]},
    ]
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        message = client.messages.create(model=POLICY, messages=messages, max_tokens=1)
        assert (
            client.messages.count_tokens(model=POLICY, messages=messages).input_tokens
            == message.usage.input_tokens
        )
        assert ok(server.http.get("/v1/models", headers={"x-api-key": "another's"}))
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client.with_options(api_key="wrong").messages.create(**ASKED)
    same = server.chat(messages=about(*colours), max_tokens=1)["id"]
    assert (
        record_of(server, message.id).language.pixels_digest == record_of(server, same).language.pixels_digest
    )
