"""/v1/responses through the `openai` client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.api.helpers import ARGUMENTS, CALL, TOOLS, WEATHER, Weather, chat, prompt_of, schema_format, script
from tests.api.shared import CONTEXT, its_replica, site_of_one  # noqa: F401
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


def test_a_calls_arguments_come_as_they_are_written_and_half_a_call_is_incomplete(server):
    script(server, CALL + CALL[: CALL.index("true")])
    events = list(server.openai.responses.create(**ASKED, tools=FUNCTIONS, stream=True))
    whole, half = events[-1].response.output
    deltas = [
        e.delta
        for e in events
        if e.type == "response.function_call_arguments.delta" and e.item_id == whole.id
    ]
    assert len(deltas) > 1 and "".join(deltas) == whole.arguments == ARGUMENTS
    assert (whole.status, half.status) == ("completed", "incomplete")
    assert server.openai.responses.create(**ASKED, previous_response_id=events[-1].response.id).output


def test_what_agents_send_is_taken(server):
    script(server, "Done.")
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        *HELLO,
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"role": "assistant", "id": "__fake_id__", "content": [{"type": "refusal", "refusal": "Never."}]},
        {
            "type": "function_call",
            "id": "fc_1",
            "call_id": "1",
            "name": "time",
            "arguments": " ",
            "status": None,
        },
        {"type": "function_call", "call_id": "2", "name": "no such tool", "arguments": '{"zone": '},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "noon"}]},
        {"type": "function_call_output", "call_id": "2", "output": "", "provider_data": {"model": "other"}},
    ]
    response = server.openai.responses.create(
        model=POLICY,
        input=history,
        tools=[tool | {"strict": None, "defer_loading": False} for tool in FUNCTIONS],
        include=["reasoning.encrypted_content", "web_search_call.action.sources"],
        reasoning={"effort": "medium", "summary": "detailed"},
        text={"verbosity": "low"},
        truncation="auto",
        store=False,
        max_tool_calls=3,
        prompt_cache_key="session",
        extra_body={"client_metadata": {"window": "1"}},
    )
    prompt = prompt_of(server, response.id)
    assert response.output_text == "Done." and prompt.count("<|im_start|>assistant") == 2
    assert (
        all(part in prompt for part in ("Be brief.", "Never.", "no such tool", "noon"))
        and "opaque" not in prompt
    )


@pytest.mark.parametrize("stream", [False, True])
def test_custom_tools_and_namespaces_are_functions_to_the_model(server, stream):
    patch = '*** Begin "Patch"\n'
    calls = [{"name": "apply_patch", "arguments": {"input": patch}}, {"name": "clock__time", "arguments": {}}]
    written = "".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    script(server, written)
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "clock", "description": "Clocks.", "tools": FUNCTIONS[1:]},
    ]
    reply = post(server, tools=tools, stream=stream)
    if stream:
        lines = [line.removeprefix("data: ") for line in reply.text.split("\n") if line.startswith("data: ")]
        response = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, lines))[-1].response
    else:
        response = Response.model_validate(ok(reply))
    custom, function = response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (function.type, function.namespace, function.name) == ("function_call", "clock", "time")

    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Applied."}
    second = ok(post(server, tools=tools, previous_response_id=response.id, input=[result]))
    prompt = prompt_of(server, second["id"])
    assert all(part in prompt for part in ("start: hunk+", *map(json.dumps, calls), "Applied."))
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "apply_patch"}]}
    third = ok(post(server, tools=tools, tool_choice=allowed))
    assert third["tool_choice"] == allowed and "clock" not in prompt_of(server, third["id"])


def test_truncation_leaves_out_the_oldest_turns_but_not_the_task(server):
    script(server, "Done.")
    items = [{"role": "user", "content": "Old."}, {"role": "assistant", "content": "Aged."}]
    items.append({"role": "user", "content": "The task."})
    for step in range(12):
        items.append({"type": "function_call", "call_id": f"{step}", "name": "time", "arguments": "{}"})
        items.append(
            {"type": "function_call_output", "call_id": f"{step}", "output": f"[{step}]" + "~" * 500}
        )
    fields = {"instructions": "The rules.", "max_output_tokens": 1000}
    assert refusal(post(server, input=items, **fields), 400)["code"] == "context_length_exceeded"
    response = ok(post(server, input=items, truncation="auto", **fields))
    kept = prompt_of(server, response["id"]).count("~" * 500)
    shorter = ok(post(server, input=[items[2], *items[-2 * kept :]], **fields))
    assert prompt_of(server, response["id"]) == prompt_of(server, shorter["id"])
    longer = ok(post(server, input=[items[2], *items[-2 * kept - 2 :]], **fields))
    assert response["usage"]["input_tokens"] <= CONTEXT - 1000 < longer["usage"]["input_tokens"]
    unlimited = ok(post(server, input=items, truncation="auto", max_output_tokens=32_000))
    assert CONTEXT // 4 < unlimited["usage"]["input_tokens"] <= CONTEXT // 2

    fitting = [ok(post(server, input=items[:5], truncation=own))["id"] for own in ("auto", "disabled")]
    assert prompt_of(server, fitting[0]) == prompt_of(server, fitting[1])
    assert (
        refusal(post(server, input="~" * CONTEXT, truncation="auto"), 400)["code"]
        == "context_length_exceeded"
    )


def test_what_cannot_be_done_is_refused_by_name(server):
    bad_format = {"type": "json_schema"} | schema_format({"type": "text"})["json_schema"]
    for fields, param, cause in [
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"input": [{"type": "web_search_call", "id": "1"}]}, "input.0", "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0", "input_image"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "x" * 5000}, "input", "context"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens"),
        ({"text": {"format": bad_format}}, "text.format", "text.format cannot be enforced"),
    ]:
        error = refusal(post(server, **fields), 400)
        assert error["param"].startswith(param) and cause in error["message"], error
