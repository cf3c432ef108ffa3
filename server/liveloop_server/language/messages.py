"""The messages of a chat, as a request states them and as a chat template takes them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator
from pydantic_core import from_json

from liveloop_policies.language.chat.conversation import Json
from liveloop_policies.language.chat.parts import content_of
from liveloop_server.language.picture_urls import Detail, PictureUrl
from liveloop_server.language.tools import MAX_TOOLS, ToolName
from liveloop_server.validation import Checked, Label

MAX_MESSAGES = 4096


def text_or_parts(part: Any, type_name: str) -> BeforeValidator:
    def as_parts(content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be text or a list of parts")
        return [{"type": type_name, "text": content}] if isinstance(content, str) else content

    return BeforeValidator(as_parts, json_schema_input_type=str | list[part])


def _holds_object(arguments: str) -> str:
    if not isinstance(from_json(arguments or "{}"), dict):
        raise ValueError("must hold a JSON object")
    return arguments


Arguments = Annotated[str, AfterValidator(_holds_object)]


def call_for_template(call_id: str, name: str, arguments: str) -> Json:
    """Templates encode the arguments themselves."""
    function = {"name": name, "arguments": from_json(arguments or "{}")}
    return {"id": call_id, "type": "function", "function": function}


def reasoning_for_template(reasoning: str) -> Json:
    """Templates differ in which name they read."""
    return {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}


class ImageUrl(Checked):
    url: str
    detail: Detail = "auto"


class Part(Checked):
    """One class for both kinds, so that an error's path has no name of a kind in it."""

    HARMLESS: ClassVar = {"cache_control": None, "uuid": None}

    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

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


class CalledFunction(Checked):
    HARMLESS: ClassVar = {"parsed_arguments": None}

    name: ToolName
    arguments: Arguments


class ToolCall(Checked):
    HARMLESS: ClassVar = {"index": None}

    type: Literal["function"] = "function"
    id: Label
    function: CalledFunction


class Message(Checked):
    # What a client sends back when it repeats an answer as it received it.
    HARMLESS: ClassVar = {"annotations": None, "refusal": None, "parsed": None}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], text_or_parts(Part, "text")]
    name: str | None = None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS)
    tool_call_id: Label | None = None

    @model_validator(mode="before")
    @classmethod
    def _fit_role(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        role = data.get("role")
        if role == "assistant" and data.get("content") is None:
            data = data | {"content": ""}
        for name in ("tool_calls", "reasoning", "reasoning_content"):
            if data.get(name) and role != "assistant":
                raise ValueError(f"only an assistant's message has {name}")
        if (role == "tool") != bool(data.get("tool_call_id")):
            raise ValueError("a tool's message needs a tool_call_id, and no other has one")
        return data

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


def picture_urls(messages: Sequence[Message]) -> list[PictureUrl]:
    return [
        PictureUrl(part.image_url.url, part.image_url.detail, f"messages.{at}.content.{place}.image_url")
        for at, message in enumerate(messages)
        for place, part in enumerate(message.content)
        if part.image_url
    ]
