"""The messages of a chat, as a request states them and as a chat template takes them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from liveloop_policies.language.chat.conversation import Json
from liveloop_server.language.tools import MAX_TOOLS, ToolName
from liveloop_server.validation import Checked, Label

MAX_MESSAGES = 4096


def text_or_parts(part: type[Checked], type_name: str) -> BeforeValidator:
    def as_parts(content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be text or a list of parts")
        return [{"type": type_name, "text": content}] if isinstance(content, str) else content

    return BeforeValidator(as_parts, json_schema_input_type=str | list[part])  # type: ignore[valid-type]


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


class TextPart(Checked):
    HARMLESS: ClassVar = {"cache_control": None}

    type: Literal["text"]
    text: str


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
    content: Annotated[list[TextPart], text_or_parts(TextPart, "text")]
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

    def for_template(self) -> Json:
        calls = [call_for_template(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        # Some templates ask only whether a key is there.
        optional = {"name": self.name, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
            **{key: value for key, value in optional.items() if value},
            **reasoning_for_template(self.reasoning or self.reasoning_content),
        }
