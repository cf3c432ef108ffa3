"""Tools, schemas and reasoning. A grammar makes even a random model write them."""

import json

import pytest

from liveloop import LiveloopError
from tests.serving import HELLO, POLICY
from tests.tiny_models import build_tiny_model

# Sorted keys, or a float for the integer, would change what the model must write.
SCHEMA = {
    "type": "object",
    "properties": {"z": {"const": 7}, "a": {"type": "boolean"}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]


def assert_fits(text):
    assert [(name, type(value)) for name, value in json.loads(text).items()] == [("z", int), ("a", bool)]


def test_a_response_format_is_enforced(connect, server):
    client = connect(server.address)
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    assert_fits(client.chat(POLICY, HELLO, response_format=wanted).text)
    assert_fits(client.complete(POLICY, "hello", response_format=wanted, max_tokens=200).text)
    any_object = client.chat(POLICY, HELLO, response_format={"type": "json_object"}, max_tokens=8)
    assert any_object.text.lstrip().startswith("{")
    with pytest.raises(LiveloopError) as caught:
        client.chat(POLICY, HELLO, response_format={"type": "json_schema"})
    assert (caught.value.status, caught.value.param) == (400, "response_format")


def test_a_tool_is_called_and_answered(connect, start_server, tmp_path):
    server = start_server(model=build_tiny_model(tmp_path / "long", max_position_embeddings=1024))
    client, options = connect(server.address), {"tools": TOOLS, "parallel_tool_calls": False, "seed": 1}
    (choice,) = client.chat(POLICY, HELLO, tool_choice="required", **options).choices
    (call,) = choice.tool_calls
    assert (choice.finish_reason, call["type"], call["function"]["name"]) == ("tool_calls", "function", "f")
    assert call.keys() == {"id", "type", "function"}
    assert_fits(call["function"]["arguments"])
    named = {"type": "function", "function": {"name": "f"}}
    deltas = client.stream_chat(POLICY, HELLO, tool_choice=named, **options)
    parts = [part for delta in deltas for part in delta.tool_calls]
    assert (parts[0]["index"], parts[0]["function"]["name"]) == (0, "f")
    assert_fits("".join(part["function"]["arguments"] for part in parts))
    result = {"role": "tool", "tool_call_id": call["id"], "content": [{"type": "text", "text": "yes"}]}
    fields = {"messages": [*HELLO, choice.message, result], "tools": TOOLS, "max_tokens": 1}
    ids = client.chat(POLICY, **fields).id, server.chat(**fields)["id"]
    ours, over_rest = (server.inference(each)["prompt_token_ids"] for each in ids)
    assert ours == over_rest


def test_reasoning_is_kept_apart(connect, start_server):
    client = connect(start_server(reasoning_parser="think").address)
    begun = [*HELLO, {"role": "assistant", "content": "<think>"}]
    options = {"add_generation_prompt": False, "continue_final_message": True, "max_tokens": 8, "seed": 1}
    (choice,) = client.chat(POLICY, begun, **options).choices
    streamed = "".join(delta.reasoning for delta in client.stream_chat(POLICY, begun, **options))
    assert choice.text == "" != choice.reasoning == choice.message["reasoning"] == streamed
    assert client.chat(POLICY, [*HELLO, choice.message, *HELLO], max_tokens=1).completion_tokens == 1
