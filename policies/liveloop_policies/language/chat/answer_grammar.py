"""The grammar of a whole answer: reasoning, then tool calls or JSON. In Lark, as llguidance reads it."""

import json
import re
from collections.abc import Collection

from liveloop_policies.language.chat.call_formats import CallFormat
from liveloop_policies.language.chat.conversation import Conversation, Json, Tool
from liveloop_policies.language.chat.parser import END_THINK, THINK, Layout
from liveloop_policies.language.grammar import BadGrammar, Grammars, require_small

MAX_SCHEMA_BYTES = 64 << 10

_SPACE = r"[ \t\r\n]{1,64}"  # bounded, or a small model may write nothing else
_ANY = "/(?s:.*)/"
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def answer_grammar(
    conversation: Conversation, layout: Layout, grammars: Grammars, other_ends: Collection[int]
) -> str:
    """Empty where nothing needs enforcing. Blocks while it compiles, and raises BadGrammar."""
    tools = conversation.callable_tools
    binds_calls = (
        conversation.choice == "required" or not conversation.parallel or any(t.strict for t in tools)
    )
    if conversation.schema is None and not (tools and binds_calls):
        return ""
    return _Writer(conversation, layout, grammars).write(other_ends)


class _Writer:
    def __init__(self, conversation: Conversation, layout: Layout, grammars: Grammars) -> None:
        self._conversation, self._layout, self._grammars = conversation, layout, grammars
        self._allows_several = conversation.parallel and not conversation.named
        self._rules = {"SPACE": f"/{_SPACE}/"}
        self._schemas: dict[str, str] = {}  # by the parameter that each came from

    def write(self, other_ends: Collection[int]) -> str:
        # llguidance ends on the tokenizer's end token, but a model may end its turn with another.
        ends = " | ".join(f"<[{token}]>" for token in sorted(other_ends))
        start = f"{self._reasoning()} ({self._answer()}) {f'({ends})?' if ends else ''}"
        grammar = "\n".join(f"{name}: {rule}" for name, rule in ({"start": start} | self._rules).items())
        try:
            require_small(grammar)
            for source, schema in self._schemas.items():  # each alone first, so that the error names it
                self._check(source, schema)
            self._grammars.start(grammar)
        except BadGrammar as error:
            param = error.param or ("tools" if self._layout.calls else "response_format")
            raise BadGrammar(f"{param} cannot be enforced: {error}", param=param) from None
        return grammar

    def _check(self, param: str, schema: str) -> None:
        try:
            self._grammars.check(f"start: {schema}")
        except BadGrammar as error:
            raise BadGrammar(str(error), param=param) from None

    def _reasoning(self) -> str:
        if self._layout.thinking == "no":
            return ""
        rest = f"{self._text_through('thought', END_THINK)} SPACE?"
        if self._layout.thinking == "begun":
            return rest
        # Lazy, so that free text, which could also match a spelled-out marker, does not swallow it.
        self._rules["think" if self._is_token(THINK) else "think[lazy]"] = self._marker(THINK)
        return f"(think {rest})?"

    def _answer(self) -> str:
        conversation, style = self._conversation, self._layout.calls
        if style and conversation.choice == "required":
            return self._calls(style)
        if conversation.schema is not None:
            self._rules["answer"] = self._json("response_format", conversation.schema, strict=True)
            return f"answer | {self._calls(style)}" if style else "answer"
        assert style
        if not style.opener:
            self._rules["PROSE"] = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"
            return f"PROSE | {self._calls(style)}"
        call = f"{self._text_through('lead', style.opener)} {self._after_opener(style)}"
        return f"({call})* LEAD" if self._allows_several else f"{call} | LEAD"

    def _calls(self, style: CallFormat) -> str:
        if not style.opener:  # such templates take back one call a turn
            silent = f"{self._marker(style.silent_opener)}?" if self._is_token(style.silent_opener) else ""
            return f"{silent} {self._after_opener(style)}"
        call = f"{self._marker(style.opener)} {self._after_opener(style)}"
        return f"{call} (SPACE? {call})*" if self._allows_several and not style.is_list else call

    def _after_opener(self, style: CallFormat) -> str:
        callable_names = self._layout.tool_names
        self._rules["call"] = " | ".join(
            f'{json.dumps(style.head(tool.name))} {self._arguments(position, tool)} "}}"'
            for position, tool in enumerate(self._conversation.tools)
            if tool.name in callable_names
        )
        if style.is_list:
            return 'SPACE? "[" call (", " call)* "]"' if self._allows_several else 'SPACE? "[" call "]"'
        return f"SPACE? call SPACE? {self._marker(style.closer)}" if style.closer else "call"

    def _arguments(self, position: int, tool: Tool) -> str:
        is_bound = tool.strict or self._conversation.choice == "required"
        schema = ((tool.parameters or _NO_ARGUMENTS) if is_bound else {}) | {"type": "object"}
        self._rules[name := f"arguments_{position}"] = self._json(f"tools.{position}", schema, tool.strict)
        return name

    def _json(self, param: str, schema: Json, strict: bool) -> str:
        """Unless strict, a keyword that llguidance cannot enforce is passed over."""
        try:
            size = len(_compact(schema).encode())
        except ValueError as error:
            raise BadGrammar(f"{param} is not JSON: {error}", param=param) from None
        if size > MAX_SCHEMA_BYTES:
            message = f"{param} has a schema of {size} bytes, and the limit is {MAX_SCHEMA_BYTES}"
            raise BadGrammar(message, param=param)
        options = {"whitespace_pattern": _SPACE, "lenient": not strict, "coerce_one_of": not strict}
        self._schemas[param] = f"%json {_compact(schema | {'x-guidance': options})}"
        return self._schemas[param]

    def _text_through(self, name: str, marker: str) -> str:
        """A rule for any text and then the marker. Its name in capitals is any text without the marker."""
        spelled = re.sub(r"[][/|]", r"\\\g<0>", marker)
        self._rules[name.upper()] = f"{_ANY} & ~/(?s:.*){spelled}(?s:.*)/"
        if self._is_token(marker):
            self._rules[name] = f"{name.upper()} {self._marker(marker)}"
        else:
            self._rules[f"{name}[lazy]"] = f"{_ANY} {self._marker(marker)}"
        return name

    def _is_token(self, marker: str) -> bool:
        return self._grammars.control_token(marker) is not None

    def _marker(self, marker: str) -> str:
        token = self._grammars.control_token(marker)
        return json.dumps(marker) if token is None else f"<[{token}]>"


def _compact(schema: Json) -> str:
    return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
