"""Between REST's JSON and gRPC's messages. This refuses only what no message can hold."""

import base64
import json
from typing import Any

from google.protobuf.message import Message

from liveloop._steps import read_actions, write_steps
from liveloop._transport import Call, encode
from liveloop._types import Json, LiveloopError
from liveloop_proto.rest_json import JSON_SUFFIX, Reader, is_map
from liveloop_proto.v1.inference_pb2 import ActResponse, MediaRequest, RequestMetadata

_ENDINGS = {"false": None, "true": "terminated"}
_SWITCHES = {"false": False, "true": True}
_OF_ANSWERS = ("annotations", "refusal", "parsed")  # which come back with a repeated answer, and mean nothing
# One message holds a logged inference of any family. REST shows only that family's fields.
_OF_TEXT = {"prompt_token_ids", "options", "prompt_text", "messages", "tools", "pictures"}
_OF_TEXT_CHOICES = {"token_ids", "versions", "value", "option", "distribution"}
_OF_PICTURES = {"prompt", "stages"}
_OF_PICTURE_CHOICES = {"steps", "noise_levels"}
_OF_BOTH = {"group_id", "request_id", "choices", "sampling"}
_OF_STEPS = {
    *("step", "observation", "critic_observation", "candidates", "action_mask", "state"),
    *("action", "sampled_action", "logprob", "value", "steps", "review"),
}
_READER = Reader(
    parse_json=lambda text, _: json.loads(text or "null"),
    unknown_enum=lambda number, _: number,  # from a newer server
    with_unset=True,
)


def write_request(call: Call, kind: type[Message]) -> Message:
    if call.method == "Act":
        return write_steps(call.fields)
    fields = json.loads(encode(call.fields))  # a copy, of plain values only
    message = kind()
    if call.method in ("Chat", "Complete"):
        try:
            _reshape(call.method, fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise _invalid(f"the request is not in OpenAI's shape: {error!r}", None) from None
    elif isinstance(message, MediaRequest):
        _reshape_media(fields)
    for at, item in enumerate(fields["rewards"] if call.method == "SendRewards" else []):
        if isinstance(item, dict) and item.get("shown") == []:  # which a message would take for all of them
            raise _invalid(f"[{at}]: shown must include chosen", f"[{at}]")
    _fill(message, fields, "")
    return message


def _reshape(method: str, fields: Json) -> None:
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if fields.get("logit_bias"):
        fields["logit_bias"] = {int(token): value for token, value in fields["logit_bias"].items()}
    if fields.get("metadata"):
        fields["metadata"] = _metadata(fields["metadata"])
    wanted = fields.get("response_format")
    if wanted:
        kind = wanted.pop("type", "text")
        if (kind == "json_schema") != bool(wanted.get("json_schema")):
            raise _invalid('the type "json_schema" needs a schema, and no other takes one', "response_format")
        if kind not in ("text", "json_schema"):
            wanted[kind] = True
    if method == "Chat":
        _reshape_chat(fields)
        return
    if not isinstance(fields["prompt"], str):
        fields["prompt_tokens"] = {"ids": fields.pop("prompt")}
    alternatives = fields.pop("logprobs")
    if alternatives is not None:
        fields.update(logprobs=True, top_logprobs=alternatives)


def _reshape_media(fields: Json) -> None:
    if isinstance(fields.get("metadata"), dict):
        fields["metadata"] = _metadata(fields["metadata"])
    if fields.get("input_reference") is not None:
        fields["input_reference"] = base64.b64decode(fields["input_reference"])
    if fields.get("mask") is not None:
        fields["mask"] = base64.b64decode(fields["mask"])
    if fields.get("images") is not None:
        fields["images"] = list(map(base64.b64decode, fields["images"]))


def _reshape_chat(fields: Json) -> None:
    for message in fields["messages"]:
        if isinstance(message.get("content"), list):
            message["content_parts"] = message.pop("content")
        _drop_type(message.get("content_parts"), "text")
        _drop_type(message.get("content_parts"), "image_url")
        for part in message.get("content_parts") or []:
            if isinstance(part.get("image_url"), str):
                part["image_url"] = {"url": part["image_url"]}
        _drop_type(message.get("tool_calls"), "function")
        reasoning = message.pop("reasoning_content", None)
        if reasoning:
            message["reasoning"] = message.get("reasoning") or reasoning
        for call in message.get("tool_calls") or []:
            call.pop("index", None)
        for name in _OF_ANSWERS:
            message.pop(name, None)
    _drop_type(fields.get("tools"), "function")
    choice = fields.get("tool_choice")
    if choice:
        is_mode = isinstance(choice, str)
        fields["tool_choice"] = {"mode": choice} if is_mode else {"function": choice["function"]["name"]}


def _drop_type(items: list[Json] | None, implied: str) -> None:
    for item in items or []:
        if item.get("type") == implied:
            del item["type"]


def _metadata(given: Json) -> Json:
    """Any value may come as text, and other keys are the caller's own."""
    known = set(RequestMetadata.DESCRIPTOR.fields_by_name) - {"extra_json"}
    fields: Json = {name: str(value) for name, value in given.items() if name in known and value is not None}
    for name, meanings in (("episode_end", _ENDINGS), ("capture", _SWITCHES)):
        if name in fields:
            fields[name] = meanings.get(fields[name].lower(), fields[name])
    if fields.get("group_size", "").isdecimal():
        fields["group_size"] = int(fields["group_size"])
    return fields | {"extra": {name: value for name, value in given.items() if name not in known} or None}


def _fill(message: Message, fields: Json, place: str) -> None:
    """Field by field, so that a refusal has REST's `param`.

    `ParseDict` would give no path, and it takes what REST refuses, such as "0.5" for a number.
    """
    message.SetInParent()
    known = message.DESCRIPTOR.fields_by_name
    for name, value in fields.items():
        if value is None:
            continue
        if name + JSON_SUFFIX in known:
            setattr(message, name + JSON_SUFFIX, json.dumps(value))
        elif name not in known:
            raise _invalid(f"{place}{name} is not supported", place + name, "unsupported_parameter")
        else:
            try:
                _set(message, known[name], value, place + name)
            except (AttributeError, TypeError, ValueError, OverflowError):
                raise _invalid(f"{place}{name} cannot be {value!r:.200}", place + name) from None


def _set(message: Message, field: Any, value: Any, param: str) -> None:
    held = getattr(message, field.name)
    if field.enum_type:
        setattr(message, field.name, field.enum_type.values_by_name.get(value.upper()).number)
    elif isinstance(held, str | bytes | int | float):
        value = float(value) if isinstance(held, float) and isinstance(value, bool) else value
        setattr(message, field.name, value)
    elif isinstance(held, Message):
        _fill(held, value, f"{param}.")
    elif is_map(field):
        held.update(value)
    elif field.message_type:
        for at, item in enumerate(value):
            # REST's body is the list of rewards itself, and its errors name them so.
            _fill(held.add(), item, f"[{at}]." if param == "rewards" else f"{param}.{at}.")
    else:
        held.extend(value)


def _invalid(message: str, param: str | None, code: str = "invalid_request") -> LiveloopError:
    return LiveloopError(message, status=400, code=code, param=param)


def read_reply(call: Call, message: Message) -> Any:
    if isinstance(message, ActResponse):
        return read_actions(message)
    reply = _READER.read(message)
    if call.method in ("GetInference", "ReviewInference"):
        return _of_its_family(reply)
    if call.method in ("Chat", "Complete"):
        for choice in reply["choices"]:
            choice["logprobs"] = {"content": choice["logprobs"]}
            said = choice.get("message") or choice.get("delta")
            if said:
                said["tool_calls"] = list(map(_tool_call, said["tool_calls"]))
    return reply["receipts"] if call.method == "SendRewards" else reply


def _of_its_family(logged: Json) -> Json:
    if logged["step"] is not None:
        return _without(logged, _OF_TEXT | _OF_PICTURES | _OF_BOTH)
    is_text = logged["prompt"] is None
    foreign = _OF_PICTURES if is_text else _OF_TEXT
    foreign_to_choices = _OF_PICTURE_CHOICES if is_text else _OF_TEXT_CHOICES
    choices = [_without(choice, foreign_to_choices) for choice in logged["choices"]]
    return _without(logged, foreign | _OF_STEPS) | {"choices": choices}


def _without(fields: Json, names: set[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def _tool_call(call: Json) -> Json:
    """Only the first fragment of a streamed call has its id, type and name."""
    if call["id"]:
        return call | {"type": "function"}
    return {"index": call["index"], "function": {"arguments": call["function"]["arguments"]}}
