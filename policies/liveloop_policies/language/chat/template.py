"""What a chat template does with tools, found by trying it, and making up for what it leaves out."""

import hashlib
import json
import re
from collections.abc import Sequence

from liveloop_core.errors import InvalidRequest
from liveloop_policies.language.chat.call_formats import FORMATS, CallFormat
from liveloop_policies.language.chat.conversation import Call, Json, Tool
from liveloop_policies.language.prompts import Prompts

_QUESTION = {"role": "user", "content": "?"}
_PROBE_TOOL = Tool(
    "probe_tool", "?", {"type": "object", "properties": {"a": {"type": "string", "description": "?"}}}
)
_PROBE_CALL = {"name": "probe_tool", "arguments": {"a": "probe_argument"}}
_PROBE_TURNS: list[Json] = [
    _QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "123456789", "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "tool_call_id": "123456789", "content": "probe_result"},
]


class ToolTemplate:
    def __init__(self, prompts: Prompts, format_name: str) -> None:
        def render(messages: list[Json], tools: list[Json] | None = None) -> str:
            try:
                return prompts.render(messages, tools=tools)
            except InvalidRequest:
                return ""

        tools = [_PROBE_TOOL.for_template()]
        listing, turns = render([_QUESTION], tools), render(_PROBE_TURNS, tools)
        self._lists_tools = "probe_tool" in listing
        self._shows_turns = "probe_argument" in turns and "probe_result" in turns
        self._has_system = "probe_rule" in render([{"role": "system", "content": "probe_rule"}, _QUESTION])
        # None: the model has a format of its own, which cannot be read.
        self.format = FORMATS.get(format_name) or self._detect(listing, turns)

    def adapt(self, messages: list[Json], tools: Sequence[Tool]) -> tuple[list[Json], list[Json] | None]:
        """The messages and the tools to render, such that the template drops nothing of either."""
        style, listed = self.format or FORMATS["hermes"], [tool.for_template() for tool in tools]
        if not self._shows_turns:
            messages = _turns_as_text(messages, style)
        elif style is FORMATS["mistral"]:
            messages = list(map(_with_short_ids, messages))
        if listed and not self._lists_tools:
            return self._with_instructions(messages, _describe(listed, style)), None
        return messages, listed or None

    def _detect(self, listing: str, turns: str) -> CallFormat | None:
        if not self._shows_turns:
            hermes = FORMATS["hermes"]
            return hermes if not self._lists_tools or hermes.opener in listing else None
        for style in FORMATS.values():
            head = r"\s*".join(map(re.escape, style.head("probe_tool").split()))
            before = rf"{re.escape(style.opener)}\s*" + (r"\[\s*" if style.is_list else "")
            if re.search(before + head + r"\s*\{[^{}]*probe_argument", turns):
                return style
        return None

    def _with_instructions(self, messages: list[Json], text: str) -> list[Json]:
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self._has_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _describe(tools: list[Json], style: CallFormat) -> str:
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = style.write([Call("NAME", '{"ARGUMENT": VALUE}')])
    return f"You can call these functions:\n{functions}\n\nTo call one, write:\n{example}"


def _turns_as_text(messages: list[Json], style: CallFormat) -> list[Json]:
    written: list[Json] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif functions := [call["function"] for call in message.get("tool_calls", ())]:
            calls = [Call(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = f"{message['content']}\n{style.write(calls)}".lstrip()
        if follows_result and message["role"] == "user":  # many templates demand that roles alternate
            message = message | {"content": f"{written.pop()['content']}\n{message['content']}"}
        written.append(message)
        follows_result = is_result
    return written


def _with_short_ids(message: Json) -> Json:
    """Mistral's templates refuse an id that is not nine letters or digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message
