"""/v1/responses through the `openai` client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.api.helpers import ARGUMENTS, CALL, TOOLS, WEATHER, Weather, chat, prompt_of, schema_format, script
from tests.serving import ENDLESS, HELLO, POLICY, ok, refusal

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ASKED = {"model": POLICY, "input": "hello world", "reasoning": {"effort": "none"}, "extra_body": {"seed": 1}}


def post(server, **fields):
    return server.http.post("/v1/responses", json={"model": POLICY, "input": "hello"} | fields)


def test_a_response_is_the_chat_answer_and_takes_a_reward(server):
    extras = {"seed": 1, "logit_bias": ENDLESS}
    asked = ASKED | {
        "instructions": "yes",
        "max_output_tokens": 12,
        "metadata": {"task": "t"},
        "extra_body": extras,
    }
    response = server.openai.responses.create(**asked)
    messages = [{"role": "system", "content": "yes"}, *HELLO]
    answer = chat(server, messages=messages, max_tokens=12, logit_bias=ENDLESS, reasoning_effort="none")
    assert response.output_text == answer.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.policy_version, response.usage.total_tokens) == (0, answer.usage.total_tokens)
    assert ok(server.reward(id=response.id, value=1))["status"] == "accepted"
    assert server.inference(response.id)["task"] == "t"
    with server.openai.responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert "".join(deltas) == streamed.output_text == response.output_text
    assert server.inference(streamed.id)["choices"][0]["delivered"] == 12


def test_a_format_and_a_named_tool_are_enforced(server):
    parsed = server.openai.responses.parse(**ASKED, text_format=Weather).output_parsed
    with server.openai.responses.stream(**ASKED, text_format=Weather) as stream:
        assert isinstance(parsed, Weather) and stream.get_final_response().output_parsed == parsed
    named = {"tool_choice": {"type": "function", "name": "Weather"}, "parallel_tool_calls": False}
    (call,) = server.openai.responses.parse(
        **ASKED, tools=[openai.pydantic_function_tool(Weather)], **named
    ).output
    assert isinstance(call.parsed_arguments, Weather)


def test_output_items_go_back_in_as_the_same_conversation(server):
    script(server, f"<think>Cold?</think>I will look.{CALL}{CALL}")
    with server.openai.responses.stream(model=POLICY, input="hello world", tools=FUNCTIONS) as stream:
        response = stream.get_final_response()
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Cold?", "I will look.")
    assert [(call.name, call.arguments) for call in calls] == [("weather", ARGUMENTS)] * 2
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    items = [{"type": "function_call_output", "call_id": call.call_id, "output": "sleet"} for call in calls]
    question = {"role": "user", "content": [{"type": "input_text", "text": "hello world"}]}
    second = server.openai.responses.create(
        model=POLICY, input=[question, *response.output, *items], tools=FUNCTIONS
    )
    message = chat(server, tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sleet"} for call in message.tool_calls]
    expected = chat(server, messages=[*HELLO, message, *results], tools=TOOLS)
    assert prompt_of(server, second.id) == prompt_of(server, expected.id)


@pytest.mark.parametrize("answer", ["", f"<think>a</think>b{CALL}c"], ids=["empty", "everything"])
def test_every_event_is_valid_by_the_clients_own_types(server, answer):
    script(server, answer)
    fields = {"tools": [{"type": "function", **WEATHER}], "text": {"format": {"type": "text"}}}
    frames = [frame.split("\n") for frame in post(server, stream=True, **fields).text.strip().split("\n\n")]
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_python(json.loads(data.removeprefix("data: "))) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    expected = ["reasoning", "message", "function_call", "message"] if answer else ["message"]
    assert [item.type for item in Response.model_validate(ok(post(server, **fields))).output] == expected


def test_a_failure_in_mid_stream_raises_in_the_client(server):
    server.policy.sampler._engine.submit = lambda jobs: jobs[0].emit(RuntimeError("out of memory"))
    with pytest.raises(openai.APIError, match="RuntimeError"):
        list(server.openai.responses.create(**ASKED, stream=True))


def test_state_and_built_in_tools_are_refused_by_name(server):
    bad_format = {"type": "json_schema"} | schema_format({"type": "text"})["json_schema"]
    for fields, param, cause in [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input.0", "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0", "input_image"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "x" * 5000}, "input", "context"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "max_output_tokens"),
        ({"text": {"format": bad_format}}, "text.format", "text.format cannot be enforced"),
    ]:
        error = refusal(post(server, **fields), 400)
        assert error["param"].startswith(param) and cause in error["message"], error
