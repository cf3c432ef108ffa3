"""A request to /v1/responses, read as a conversation."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from liveloop_core.errors import InvalidRequest
from liveloop_policies.language.chat.conversation import Conversation, Json
from liveloop_policies.language.chat.parts import content_of
from liveloop_policies.language.rollout import LanguageRequest
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_policies.language.sight import Seen
from liveloop_server.language.messages import (
    MAX_MESSAGES,
    Arguments,
    call_for_template,
    reasoning_for_template,
    require_may_have_pictures,
    text_or_parts,
)
from liveloop_server.language.picture_urls import Detail, PictureUrl
from liveloop_server.language.requests import (
    Effort,
    SamplingRequest,
    TemplateVariables,
    TokenCount,
    template_variables,
)
from liveloop_server.language.tools import (
    MAX_TOOLS,
    Choice,
    Format,
    Function,
    JsonSchema,
    ToolName,
    require_distinct,
    word_or,
)
from liveloop_server.validation import Checked, Label

# Errors from further down are in the words of a chat request.
_PARAMS = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}


class ContentPart(Checked):
    HARMLESS: ClassVar = {"annotations": None, "logprobs": None, "parsed": None}

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "input_image"]
    text: str = ""
    image_url: str | None = None
    detail: Detail = "auto"

    @model_validator(mode="after")
    def _fit_type(self) -> Self:
        needed, *optional = ("image_url", "detail") if self.type == "input_image" else ("text",)
        if self.model_fields_set - {"type", *optional} != {needed}:
            raise ValueError(f"a part of the type {self.type} needs {needed}, and nothing else")
        return self


Content = Annotated[list[ContentPart], text_or_parts(ContentPart, "input_text")]


class Item(Checked):
    # What a client sends back when it repeats an output as it received it.
    HARMLESS: ClassVar = {"id": None, "status": None, "phase": None, "parsed_arguments": None}


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    @model_validator(mode="after")
    def _fit_pictures(self) -> Self:
        if any(part.image_url is not None for part in self.content):
            require_may_have_pictures(self.role)
        return self


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Content = Field([])
    summary: Content = Field([])

    @model_validator(mode="after")
    def _fit_pictures(self) -> Self:
        if any(part.image_url is not None for part in (*self.content, *self.summary)):
            require_may_have_pictures("assistant")
        return self


class CallItem(Item):
    type: Literal["function_call"]
    call_id: Label
    name: ToolName
    arguments: Arguments


class CallOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: Label
    output: Content


AnyItem = MessageItem | ReasoningItem | CallItem | CallOutputItem


def _typed(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or "message"
    if kind not in ("message", "reasoning", "function_call", "function_call_output"):
        raise ValueError(f"an item of the type {kind!r:.80} is not supported")
    return item | {"type": kind}


class FunctionTool(Function):
    type: Literal["function"]


def _no_built_in(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
        raise ValueError(f"a tool of the type {kind!r:.80} is not supported, only functions are")
    return tool


class ResponsesToolChoice(Choice):
    name: ToolName | None = None

    @property
    def named(self) -> str | None:
        return self.name


class TextFormat(Format, JsonSchema):
    @property
    def given_schema(self) -> Json | None:
        return self.schema_


class TextOptions(Checked):
    HARMLESS: ClassVar = {"verbosity": ["medium"]}

    format: TextFormat = TextFormat()


class ReasoningOptions(Checked):
    HARMLESS: ClassVar = {"summary": ["auto"]}

    effort: Effort | None = None


class ResponsesRequest(SamplingRequest):
    HARMLESS: ClassVar = SamplingRequest.HARMLESS | {
        "background": [False],
        "include": [[], ["reasoning.encrypted_content"]],  # reasoning is returned in the clear
        "stream_options": None,
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    input: list[Annotated[AnyItem, Field(discriminator="type"), BeforeValidator(_typed)]] = Field(
        min_length=1, max_length=MAX_MESSAGES
    )
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: list[Annotated[FunctionTool, BeforeValidator(_no_built_in)]] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ResponsesToolChoice, word_or(ResponsesToolChoice)] = ResponsesToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateVariables = Field({})

    @field_validator("input", mode="before", json_schema_input_type=str | list[AnyItem])
    @classmethod
    def _text_or_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tools")
    @classmethod
    def _distinct(cls, tools: list[FunctionTool]) -> list[FunctionTool]:
        require_distinct([tool.name for tool in tools])
        return tools

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens

    @property
    def characters(self) -> int:
        return len(self.instructions or "") + sum(
            len(_text(item.content)) for item in self.input if isinstance(item, MessageItem)
        )

    @property
    def is_plain(self) -> bool:
        has_calls = not all(isinstance(item, MessageItem) for item in self.input)
        is_constrained = self.structured_outputs or self.text.format.type != "text"
        return not (has_calls or self.tools or self.chat_template_kwargs or is_constrained)

    @property
    def pictures(self) -> list[PictureUrl]:
        return [
            PictureUrl(part.image_url, part.detail, f"input.{at}.{name}.{place}.image_url")
            for at, item in enumerate(self.input)
            for name in ("content", "output")
            for place, part in enumerate(getattr(item, name, ()))
            if part.image_url is not None
        ]

    def work(self, sampler: LanguageSampler, seen: Seen | None = None) -> LanguageRequest:
        conversation = Conversation(
            self.messages(),
            [tool.tool() for tool in self.tools],
            self.tool_choice.mode,
            self.tool_choice.named,
            self.parallel_tool_calls,
            self.text.format.enforced_schema,
            template_variables(self.chat_template_kwargs, self.reasoning.effort),
        )
        return self._work(sampler, sampler.dialect.chat(conversation, seen))

    def reword(self, error: InvalidRequest) -> InvalidRequest:
        if error.param not in _PARAMS:
            return error
        param = _PARAMS[error.param]
        message = str(error).replace(error.param, param) if "_" in error.param else str(error)
        return InvalidRequest(message, param=param, code=error.code)

    def _free_text_features(self) -> dict[str, object]:
        return super()._free_text_features() | {
            "tools": self.tools and self.tool_choice.mode != "none",
            "text.format": self.text.format.type != "text",
        }

    def messages(self) -> list[Json]:
        """The items of one answer, which are reasoning, text and calls in that order, make one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        previous: AnyItem | None = None
        for item in self.input:
            if isinstance(item, CallOutputItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id} | _content(item.output))
            elif isinstance(item, MessageItem) and item.role != "assistant":
                role = "system" if item.role == "developer" else item.role
                messages.append({"role": role} | _content(item.content))
            else:
                if not (messages and messages[-1]["role"] == "assistant" and _continues(previous, item)):
                    messages.append({"role": "assistant", "content": ""})
                _add(item, messages[-1])
            previous = item
        return messages


def _continues(previous: AnyItem | None, item: AnyItem) -> bool:
    is_text = isinstance(item, MessageItem)
    return isinstance(item, CallItem) or (is_text and not isinstance(previous, MessageItem))


def _add(item: MessageItem | ReasoningItem | CallItem, message: Json) -> None:
    if isinstance(item, CallItem):
        message.setdefault("tool_calls", []).append(
            call_for_template(item.call_id, item.name, item.arguments)
        )
    elif isinstance(item, ReasoningItem):
        message |= reasoning_for_template(_text(item.content or item.summary))
    else:
        message["content"] += _text(item.content)


def _content(parts: list[ContentPart]) -> Json:
    return content_of([part.text if part.image_url is None else None for part in parts])


def _text(parts: list[ContentPart]) -> str:
    return "\n".join(part.text for part in parts)
