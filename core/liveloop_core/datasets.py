"""Reading a JSONL file of prompts. `drive` uses it on a bare install, so it needs no other package."""

import codecs
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from liveloop_core.errors import InvalidRequest

Json = dict[str, Any]
Kind = tuple[Callable[[Any], bool], str]  # a test of a field's value, and the same in words

MAX_FILE_CHARACTERS = 1 << 30
MAX_LINE_CHARACTERS = 1 << 20
MAX_PROMPTS = 2_000_000
MAX_METADATA_BYTES = 64 << 10  # the server's limit
_MAX_NAMED = 10  # bad lines

_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = ("episode_id", "episode_end", "group_id", "group_size", "capture")


def _number(low: float, high: float) -> Kind:
    return (
        lambda value: type(value) in (int, float) and low <= value <= high,
        f"a number from {low} to {high}",
    )


def _whole(low: int) -> Kind:
    return lambda value: type(value) is int and low <= value <= 2**31, f"a whole number from {low} up"


def _one_of(words: str, *kinds: type) -> Kind:
    return lambda value: isinstance(value, kinds), words


# Not `seed`, `n`, `model` or `user`: in a dataset those are columns, and say where a row came from.
REQUEST_FIELDS = {
    "max_tokens": _whole(1),
    "temperature": _number(0, 100),
    "top_p": _number(0, 1),
    "top_k": _whole(-1),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "repetition_penalty": _number(0.01, 100),
    "stop": _one_of("text or a list", str, list),
    "tools": _one_of("a list", list),
    "tool_choice": _one_of("text or an object", str, dict),
    "response_format": _one_of("an object", dict),
    "structured_outputs": _one_of("an object", dict),
    "chat_template_kwargs": _one_of("an object", dict),
}
MEDIA_FIELDS = {
    "negative_prompt": _one_of("text", str),
    "size": _one_of("text", str),
    "steps": _whole(1),
    "guidance_scale": _number(0, 100),
    "frames": _whole(1),
    "input_reference": _one_of("a file in base64", str),
}
STEP_FIELDS = {
    "deterministic": _one_of("true or false", bool),
    "target_return": _number(-1e12, 1e12),
    "action_mask": _one_of("a list", list),
    "candidates": _one_of("a list", list),
}


def take_fields(row: Json, kinds: Mapping[str, Kind]) -> Json:
    """Takes them out of the row. Raises ValueError."""
    options = {name: row.pop(name) for name in kinds if name in row}
    for name, value in options.items():
        is_valid, kind = kinds[name]
        if isinstance(value, float) and value.is_integer():  # as pandas writes a column that has gaps
            options[name] = value = int(value)
        if not is_valid(value):
            raise ValueError(f"{name} must be {kind}, not {value!r:.80}")
    return options


@dataclass(frozen=True)
class Prompt:
    line: int
    content: Any  # text, messages, or an observation
    options: Json


class Dataset:
    """Every line is checked at once, and then kept as text, which takes the least memory."""

    _kinds: Mapping[str, Kind] = REQUEST_FIELDS

    def __init__(
        self, path: Path, field: str | None = None, raw: bool = False, field_setting: str = "--field"
    ) -> None:
        self._field = field
        self._raw = raw
        self._field_setting = field_setting  # how the user names the field, for a message
        self._lines: list[tuple[int, str]] = []
        problems = []
        for number, line in _lines(path):
            try:
                self._read(number, line)
            except ValueError as error:
                problems.append(f"{path}, line {number}: {error}")
                if len(problems) == _MAX_NAMED or not self._lines:  # a bad first line: another kind of file
                    break
            else:
                self._lines.append((number, line))
            if len(self._lines) > MAX_PROMPTS:
                raise InvalidRequest(f"{path} has more than {MAX_PROMPTS} prompts: split it")
        if problems or not self._lines:
            raise InvalidRequest("\n".join(problems) or f"{path} holds no prompts")

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, at: int) -> Prompt:
        return self._read(*self._lines[at])

    def _read(self, number: int, line: str) -> Prompt:
        row = {name: value for name, value in _parse(line).items() if value is not None}
        content = self._content(row)
        options = take_fields(row, self._kinds)
        return Prompt(number, content, options | {"metadata": _metadata(row)})

    def _take(self, row: Json, *usual: str) -> tuple[str, Any]:
        """The field that holds the content, and its value. Of the usual ones, the last goes first."""
        names = [self._field] if self._field else usual
        for name in reversed(names):
            if name in row:
                return name, row.pop(name)
        wanted, found = " or ".join(map(repr, names)), ", ".join(map(repr, row)) or "none"
        raise ValueError(
            f"it has no {wanted}; {self._field_setting} can name one of its fields: {found:.300}"
        )

    def _content(self, row: Json) -> Any:
        """Takes what it uses out of the row."""
        field, given = self._take(row, "prompt", "messages")
        if not isinstance(given, str if self._raw else str | list) or not given:
            kind = "text, as it is sent raw" if self._raw else "text or a list of messages"
            raise ValueError(f"{field} is empty" if given in ("", []) else f"{field} must be {kind}")
        if field == "messages" and isinstance(given, str):
            raise ValueError("messages must be a list, and text goes in prompt")
        if self._raw:
            return str(given)
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else _messages(given, field)
        if isinstance(row.get("system"), str) and messages[0]["role"] != "system" and row["system"]:
            messages.insert(0, {"role": "system", "content": row.pop("system")})
        if messages[-1]["role"] == "assistant":  # a supervised dataset's answer, which the model must not see
            if len(messages) == 1 or "reference" in row:
                raise ValueError(f"{field} ends with the assistant's message: remove it")
            last = messages.pop()
            row["reference"] = last if last.get("tool_calls") else last.get("content")
        return messages


class Captions(Dataset):
    _kinds = MEDIA_FIELDS

    def _content(self, row: Json) -> Any:
        """Empty without one, as some pipelines take no prompt."""
        if "messages" in row and not self._field:
            raise ValueError("a picture is asked for with prompt, and not with messages")
        field, given = self._take(row, "prompt") if self._field or "prompt" in row else ("prompt", "")
        if not isinstance(given, str):
            raise ValueError(f"{field} must be text")
        return given


class Observations(Dataset):
    _kinds = STEP_FIELDS

    def _content(self, row: Json) -> Any:
        return self._take(row, "observation")[1]


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank. Only CR and LF end one, and not U+2028, which JSON allows in a string."""
    total = 0
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if (total := total + len(line)) > MAX_FILE_CHARACTERS:
                    raise InvalidRequest(f"{path} is longer than {MAX_FILE_CHARACTERS} characters: split it")
                if len(line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                    raise InvalidRequest(
                        f"{path}, line {number}: it has over {MAX_LINE_CHARACTERS} characters"
                    )
                # Files that were joined with `cat` have a BOM each.
                if line := line.removeprefix(codecs.BOM_UTF8.decode()).strip():
                    yield number, line
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None


def _parse(line: str) -> Json:
    try:
        line.encode()
        if "\0" in line:
            raise UnicodeError
    except UnicodeError:
        raise ValueError("it is not UTF-8 text: save the file as UTF-8, uncompressed") from None
    hint = "each line must be one JSON object"
    if line.startswith("["):
        raise ValueError(f"it begins a JSON array, but {hint}: `jq -c '.[]'` converts one")
    try:
        row = json.loads(line)
        json.dumps(row, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at column {error.colno}; {hint}") from None
    except UnicodeError:
        raise ValueError("it has half of a surrogate pair, such as \\ud83d alone") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(row, dict):
        raise ValueError(f"{hint}, not {line:.40}")
    return row


def _messages(given: list[Any], field: str) -> list[Json]:
    for at, message in enumerate(given):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            found = message.get("role") if isinstance(message, dict) else None
            raise ValueError(f"{field}[{at}] needs a role out of {', '.join(_ROLES)}, not {found!r:.40}")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise ValueError(f"{field}[{at}] has no content")
    return given


def _metadata(row: Json) -> Json:
    """What is left of the row, with the keys of its own `metadata` beside the others."""
    nested = row.pop("metadata") if isinstance(row.get("metadata"), dict) else {}
    if twice := sorted(name for name in nested if name in row and nested[name] != row[name]):
        raise ValueError(f"{twice[0]!r:.80} is both a field and a key of metadata, with different values")
    metadata: Json = nested | row
    if taken := [name for name in _RESERVED if name in metadata]:
        raise ValueError(f"{taken[0]} has a meaning for the server: rename it")
    task = metadata.pop("task", None)
    if task is not None and (type(task) not in (str, int) or len(str(task)) > 256):
        raise ValueError("task must be a label of at most 256 characters, for a kind of prompt: rename it")
    size = len(json.dumps(metadata, ensure_ascii=False, separators=(",", ":")).encode())
    if size > MAX_METADATA_BYTES:
        raise ValueError(f"its other fields take {size} bytes as JSON, and may take {MAX_METADATA_BYTES}")
    return metadata if task in (None, "") else metadata | {"task": str(task)}
