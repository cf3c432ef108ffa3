"""From a conversation to one model's prompt, and to the grammar and layout of its answer."""

import secrets
from dataclasses import dataclass, replace
from itertools import takewhile

from liveloop_core.config import LanguageConfig
from liveloop_core.errors import InvalidRequest
from liveloop_policies.language.chat.answer_grammar import answer_grammar
from liveloop_policies.language.chat.call_formats import FORMATS, CallFormat
from liveloop_policies.language.chat.control_tokens import ControlTokens
from liveloop_policies.language.chat.conversation import Conversation, Json, Tool
from liveloop_policies.language.chat.parser import END_THINK, THINK, Layout, Thinking
from liveloop_policies.language.chat.parts import with_marks
from liveloop_policies.language.chat.recovery import Recovery
from liveloop_policies.language.chat.template import ToolTemplate
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.network import shared_length
from liveloop_policies.language.prompts import Prompts
from liveloop_policies.language.sight import Seen
from liveloop_policies.language.vision import Pictures

_TAIL_TOKENS = 16  # enough for a marker that is spelled byte by byte, and the white space after it
_USERS_TEXT = str(10**38 + secrets.randbits(120))  # digits, which a template leaves as they are


@dataclass(frozen=True)
class Framing:
    prompt: list[int]
    grammar: str
    layout: Layout
    shared: int = 0  # how many of the prompt's first tokens no user wrote
    note: bytes = b""  # what of the conversation its record has to carry
    pictures: Pictures | None = None


class Dialect:
    """Both methods block while a grammar compiles, and raise InvalidRequest."""

    def __init__(self, checkpoint: Checkpoint, prompts: Prompts, config: LanguageConfig) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._prompts = prompts
        self._grammars = checkpoint.grammars
        self._control_tokens = ControlTokens(self._tokenizer)
        self._template = ToolTemplate(prompts, config.tool_call_parser)
        self._recovery = Recovery(self._tokenizer, prompts)
        self._other_ends = checkpoint.end_token_ids() - {self._tokenizer.eos_token_id}
        mentioned = any(marker in str(self._tokenizer.chat_template) for marker in (THINK, END_THINK))
        self._reasons = mentioned if config.reasoning_parser == "auto" else config.reasoning_parser == "think"

    def chat(self, conversation: Conversation, seen: Seen | None = None) -> Framing:
        """`seen` are the pictures that its messages have."""
        if not seen and any("parts" in message for message in conversation.messages):
            message = "image_url is not supported here: pictures are learned only from requests"
            raise InvalidRequest(message, param="messages", code="unsupported_parameter")
        calls = self._call_format(conversation)
        # Before they are adapted, which writes markers of its own into them.
        escape = self._control_tokens.escape
        messages = [self._control_tokens.escape_message(with_marks(own)) for own in conversation.messages]
        tools = [
            replace(tool, description=escape(tool.description), parameters=escape(tool.parameters))
            for tool in conversation.tools
        ]
        variables = escape(conversation.variables)
        adapted, listed = self._template.adapt(messages, tools)
        prompt = self._prompts.chat(
            adapted,
            variables,
            seen,
            tools=listed,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
        )
        names = frozenset(tool.name for tool in conversation.callable_tools)
        layout = Layout(self._thinking(prompt, conversation), calls, names)
        framing = replace(self._frame(prompt, conversation, layout), note=self._recovery.note(conversation))
        if seen:  # such a prompt is not cached, as its tokens do not tell one picture from another
            return replace(framing, pictures=seen.within(prompt))
        opening = self._opening(_applications_own(messages, conversation.shared_messages), tools, variables)
        return replace(framing, shared=shared_length(opening, prompt))

    def completion(self, prompt: list[int], schema: Json | None) -> Framing:
        return self._frame(prompt, Conversation([], schema=schema), Layout())

    def _opening(self, messages: list[Json], tools: list[Tool], variables: Json) -> list[int]:
        """The tokens that the template writes before the text of a user who follows these messages."""
        adapted, listed = self._template.adapt([*messages, {"role": "user", "content": _USERS_TEXT}], tools)
        try:
            text = self._prompts.render(adapted, tools=listed, **variables)
            return self._prompts.rendered(text.partition(_USERS_TEXT)[0])
        except InvalidRequest:  # no user may speak there, so nothing is known to be shared
            return []

    def _frame(self, prompt: list[int], conversation: Conversation, layout: Layout) -> Framing:
        return Framing(prompt, answer_grammar(conversation, layout, self._grammars, self._other_ends), layout)

    def _thinking(self, prompt: list[int], conversation: Conversation) -> Thinking:
        if not self._reasons:
            return "no"
        if conversation.continue_final_message and (begun := conversation.messages[-1].get("content")):
            return "begun" if THINK in begun and END_THINK not in begun else "no"
        tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:], clean_up_tokenization_spaces=False).rstrip()
        return "begun" if tail.endswith(THINK) else "no" if tail.endswith(END_THINK) else "maybe"

    def _call_format(self, conversation: Conversation) -> CallFormat | None:
        if not conversation.callable_tools:
            if conversation.choice == "required":
                missing = f"the tool {conversation.named!r}" if conversation.named else "a tool"
                raise InvalidRequest(f"tool_choice needs {missing} in tools", param="tool_choice")
            return None
        if not (style := self._template.format):
            raise InvalidRequest(
                f"tools are not supported with this model, whose template writes calls in none of the "
                f"formats {', '.join(FORMATS)}; tool_call_parser in the config can name one",
                param="tools",
                code="unsupported_parameter",
            )
        if not style.opener and conversation.schema is not None and conversation.choice == "auto":
            raise InvalidRequest(
                "this model's tool calls are bare JSON, so response_format does not go with tool_choice auto",
                param="response_format",
                code="unsupported_parameter",
            )
        return style


def _applications_own(messages: list[Json], count: int | None) -> list[Json]:
    if count is not None:
        return messages[:count]
    return list(takewhile(lambda message: message["role"] == "system", messages))
