"""Dividing an answer, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from liveloop_policies.language.chat.call_formats import CallFormat
from liveloop_policies.language.chat.conversation import Call

THINK, END_THINK = "<think>", "</think>"
_SPACE = " \t\r\n"

Thinking = Literal["no", "maybe", "begun"]  # begun: the prompt has opened the block


@dataclass(frozen=True)
class Layout:
    """What an answer may hold beside content."""

    thinking: Thinking = "no"
    calls: CallFormat | None = None
    tool_names: frozenset[str] = frozenset()

    @property
    def markers(self) -> list[str]:
        thinking = [] if self.thinking == "no" else [THINK, END_THINK]
        return thinking + ([self.calls.opener, self.calls.closer] if self.calls else [])


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)


class AnswerParser:
    """A call is held until it is whole, since a malformed one must come out as content.

    Each state is a method that takes what it can from the held text, and may set the next state.
    """

    def __init__(self, layout: Layout) -> None:
        self._format, self._names = layout.calls, layout.tool_names
        states = {"no": self._answer, "maybe": self._maybe_reasoning, "begun": self._reasoning}
        self._state: Callable[[], None] = states[layout.thinking]
        self._held, self._is_last, self._parts = "", False, Parts()
        self._skips_space = layout.thinking == "begun"  # the white space around a marker is part of it
        self._json = _JsonScanner(0)
        self._has_content, self._separator = False, ""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def push(self, text: str, *, last: bool = False) -> Parts:
        self._held, self._is_last, self._parts = self._held + text, last, Parts()
        state = None
        while state != self._state:
            if self._skips_space:
                self._held = self._held.lstrip(_SPACE)
                self._skips_space = not self._held
            (state := self._state)()
        return self._parts

    def _maybe_reasoning(self) -> None:
        start = self._held.lstrip(_SPACE)
        if start.startswith(THINK):
            self._pass(THINK, self._reasoning)
        elif self._is_last or not THINK.startswith(start):
            self._state = self._answer

    def _reasoning(self) -> None:
        self._parts.reasoning += self._take_before(END_THINK)
        if END_THINK in self._held:
            self._pass(END_THINK, self._answer)

    def _answer(self) -> None:
        if not self._format:
            self._state = self._content
            return
        opener = self._format.opener
        self._say(self._take_before(opener))
        if self._held and (at := self._held.find(opener)) >= 0:
            self._json, self._state = _JsonScanner(at + len(opener)), self._call

    def _content(self) -> None:
        self._say(self._take(len(self._held)))

    def _call(self) -> None:
        assert self._format
        start, end = self._json.start, self._json.find_end(self._held)
        if end and (calls := self._format.read(self._held[start:end].strip(_SPACE), self._names)):
            self._parts.calls += calls
            self._take(end)
            self._separator = "\n" if self._has_content else ""
            self._skips_space, self._state = True, self._after_call
        elif end is not None or self._is_last:
            self._say(self._take(start))
            self._state = self._answer if self._format.opener else self._content

    def _after_call(self) -> None:
        assert self._format
        ending = self._format.closer or ";"
        if self._held.startswith(ending):
            self._pass(ending, self._answer)
        elif not ending.startswith(self._held):
            self._state = self._answer

    def _say(self, text: str) -> None:
        """Text before and after a call is kept apart, though the white space around the call is gone."""
        if text:
            self._parts.content += self._separator + text
            self._has_content, self._separator = True, ""

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _take_before(self, marker: str) -> str:
        """The text that is sure to come before the marker, and before any white space in front of it."""
        held = self._held
        if (end := held.find(marker)) < 0:
            if self._is_last:
                return self._take(len(held))
            starts = range(max(len(held) - len(marker), 0), len(held) + 1)
            end = next(at for at in starts if marker.startswith(held[at:]))
        return self._take(len(held[:end].rstrip(_SPACE)))

    def _pass(self, marker: str, state: Callable[[], None]) -> None:
        self._held = self._held.partition(marker)[2]
        self._skips_space, self._state = True, state


class _JsonScanner:
    """Finds where an object or a list ends in a growing text, and reads each character once."""

    def __init__(self, start: int) -> None:
        self.start = self._scanned = start
        self._depth, self._in_string, self._escaped = 0, False, False

    def find_end(self, text: str) -> int | None:
        """0 where it cannot be JSON; None while it is unfinished."""
        for at in range(self._scanned, len(text)):
            character = text[at]
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character in "{[":
                self._depth += 1
            elif character == "<" or not (self._depth or character in _SPACE):
                return 0
            elif character == '"':
                self._in_string = True
            elif character in "}]":
                self._depth -= 1
                if not self._depth:
                    return at + 1
        self._scanned = len(text)
        return None
