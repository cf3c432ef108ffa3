"""The ways in which models write tool calls."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn

from liveloop_policies.language.chat.conversation import Call

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


@dataclass(frozen=True)
class CallFormat:
    opener: str  # empty: a call can only be the start of the answer
    closer: str = ""
    arguments_key: str = "arguments"
    is_list: bool = False  # one opener, and then a JSON list of all the calls
    silent_opener: str = ""  # a special token that may come first, and is never decoded

    def head(self, name: str) -> str:
        """A call up to its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, calls: Sequence[Call]) -> str:
        objects = [f"{self.head(call.name)}{call.arguments}}}" for call in calls]
        if self.is_list:
            return f"{self.opener}[{', '.join(objects)}]"
        if not self.opener:
            return "; ".join(objects)
        return "\n".join(f"{self.opener}\n{written}\n{self.closer}" for written in objects)

    def read(self, text: str, names: Collection[str]) -> list[Call]:
        """The calls in the JSON that follows an opener; none unless every one is sound."""
        try:
            if isinstance(_DECODER.decode(text), list) != self.is_list:
                return []
            calls = list(map(_call, _children(text) if self.is_list else [text]))
        except (ValueError, RecursionError):
            return []
        return calls if all(call.name in names for call in calls) else []


# Under the names of vLLM's `--tool-call-parser`.
FORMATS = {
    "hermes": CallFormat("<tool_call>", "</tool_call>"),
    "mistral": CallFormat("[TOOL_CALLS]", is_list=True),
    "llama3_json": CallFormat("", arguments_key="parameters", silent_opener="<|python_tag|>"),
}


def _call(text: str) -> Call:
    if not text.startswith("{"):
        raise ValueError("a call is an object")
    children = _children(text)
    members = dict(zip(map(json.loads, children[::2]), children[1::2], strict=True))
    name = json.loads(members.get("name", "null"))
    arguments = members.get("arguments") or members.get("parameters") or "{}"
    if not isinstance(name, str) or not arguments.startswith("{") or members.keys() - _CALL_KEYS:
        raise ValueError("a call is a name and an object of arguments")
    return Call(name, arguments)


def _children(container: str) -> list[str]:
    """The text of each key and value in a valid object or list. Decoding and encoding could change them."""
    children, end = [], 1
    while (gap := _BETWEEN_VALUES.match(container, end)) and gap.end() < len(container) - 1:
        _, end = _DECODER.raw_decode(container, gap.end())
        children.append(container[gap.end() : end])
    return children
