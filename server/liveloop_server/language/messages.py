"""The messages of a chat, as a request states them and as a chat template takes them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic_core import from_json

from liveloop_policies.language.chat.conversation import Json
from liveloop_policies.language.chat.parts import content_of
from liveloop_server.language.picture_urls import Detail, PictureUrl
from liveloop_server.validation import Tolerant

MAX_MESSAGES = 4096
MAX_CALLS = 1024  # in one message
INVALID_JSON = "invalid_json"  # the one argument that a template is shown of a call that is no object

_TEXT_PARTS = ("input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")


def text_or_parts(part: Any, type_name: str) -> BeforeValidator:
    def as_parts(content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be text or a list of parts")
        return [{"type": type_name, "text": content}] if isinstance(content, str) else content

    return BeforeValidator(as_parts, json_schema_input_type=str | list[part])


def _as_text(arguments: Any) -> Any:
    """Some clients send the arguments decoded."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


# A history holds whatever a model once wrote, so to refuse it would end that conversation for good.
CalledName = Annotated[str, Field(max_length=1024)]
CallId = Annotated[str, Field(max_length=16_384)]  # a proxy may keep a signature in it
Arguments = Annotated[str, BeforeValidator(_as_text)]


def decoded_arguments(arguments: str) -> Json | None:
    """None unless they are blank or an object, which may have been encoded twice."""
    value: Any = arguments
    try:
        for _ in range(2):
            value = from_json(value.strip() or "{}", allow_inf_nan=False) if isinstance(value, str) else value
    except (ValueError, TypeError):
        return None
    if value is None:
        return {}
    return value if isinstance(value, dict) else None


def whole_values(arguments: str) -> Json:
    """Of a call that was cut short, the values that are whole, as a client makes of the stream."""
    with suppress(ValueError):
        found = from_json(arguments, allow_partial=True)
        if isinstance(found, dict):
            return found
    return {}


def call_for_template(call_id: str, name: str, arguments: str) -> Json:
    """Templates take only an object, so any other text is shown as one argument."""
    decoded = decoded_arguments(arguments)
    function = {"name": name, "arguments": {INVALID_JSON: arguments} if decoded is None else decoded}
    return {"id": call_id, "type": "function", "function": function}


def reasoning_for_template(reasoning: str) -> Json:
    """Templates differ in which name they read."""
    return {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}


class ImageUrl(Tolerant):
    url: str
    detail: Detail = "auto"


class Part(Tolerant):
    """One class for both kinds, so that an error's path has no name of a kind in it."""

    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_by_any_name(cls, data: Any) -> Any:
        if isinstance(data, str):
            return {"type": "text", "text": data}
        if isinstance(data, dict) and data.get("type") in _TEXT_PARTS:
            return {"type": "text", "text": data.get("refusal" if data["type"] == "refusal" else "text")}
        return data

    @field_validator("image_url", mode="before", json_schema_input_type=str | ImageUrl)
    @classmethod
    def _bare_or_not(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _fit_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of the type {self.type} needs {self.type}, and nothing else")
        return self


def require_may_have_pictures(role: str) -> None:
    if role not in ("user", "tool"):
        raise ValueError("only a user's message or a tool's result may have pictures")


class CalledFunction(Tolerant):
    name: CalledName = ""
    arguments: Arguments = ""


class ToolCall(Tolerant):
    id: CallId = ""
    function: CalledFunction


class Message(Tolerant):
    HARMLESS: ClassVar = {"audio": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], text_or_parts(Part, "text")]
    name: str | None = None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = Field([], max_length=MAX_CALLS)
    tool_call_id: CallId = ""

    @model_validator(mode="before")
    @classmethod
    def _fit_role(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("role") == "assistant":
            return _as_answer(data)
        if data.get("tool_calls"):
            raise ValueError("only an assistant's message has tool_calls")
        data = data | {"reasoning": None, "reasoning_content": None}
        if data.get("role") not in ("tool", "function"):
            data |= {"tool_call_id": None}
        else:
            data |= {"role": "tool", "content": data.get("content") or ""}  # a tool may return nothing
        return data | {"content": ""} if data.get("content", "") is None else data

    @model_validator(mode="after")
    def _fit_pictures(self) -> Self:
        if any(part.image_url for part in self.content):
            require_may_have_pictures(self.role)
        return self

    def for_template(self) -> Json:
        calls = [call_for_template(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        # Some templates ask only whether a key is there.
        optional = {"name": self.name, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {
            "role": "system" if self.role == "developer" else self.role,
            **content_of([None if part.image_url else part.text for part in self.content]),
            **{key: value for key, value in optional.items() if value},
            **reasoning_for_template(self.reasoning or self.reasoning_content),
        }


def _as_answer(message: Json) -> Json:
    """An assistant's message, from the forms in which clients and proxies send one back."""
    content = message.get("content") or message.get("refusal") or ""
    thoughts = []
    if isinstance(content, list):
        is_thought = [isinstance(part, dict) and part.get("type") in _THINKING_PARTS for part in content]
        for part in compress(content, is_thought):
            texts = (part.get(key) for key in ("thinking", "reasoning", "text"))
            thoughts += [text for text in texts if isinstance(text, str)]
        content = [part for part, is_one in zip(content, is_thought, strict=True) if not is_one]
    given = [message.get("reasoning"), message.get("reasoning_content"), "\n".join(thoughts)]
    legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
    return message | {
        "content": content,
        "reasoning": next((text for text in given if text and isinstance(text, str)), ""),
        "reasoning_content": None,
        "tool_calls": message.get("tool_calls") or legacy,
        "tool_call_id": None,
    }


def picture_urls(messages: Sequence[Message]) -> list[PictureUrl]:
    return [
        PictureUrl(part.image_url.url, part.image_url.detail, f"messages.{at}.content.{place}.image_url")
        for at, message in enumerate(messages)
        for place, part in enumerate(message.content)
        if part.image_url
    ]
