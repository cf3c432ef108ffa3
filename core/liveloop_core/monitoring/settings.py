"""A policy's config as dotted keys, with values that are safe to store and to show."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from liveloop_core.config import PolicyConfig
from liveloop_core.monitoring.stored import Json
from liveloop_core.redaction import MASK, redact

_LONGEST_SHOWN = 120  # characters
# Tables that are handed on unread, so that any text in them may be a key.
_FREE_FORM = {"vllm", "request", "arguments", "chat_template_kwargs"}
_QUERY = re.compile(r"(://[^\s?#]*)[?#]\S*")  # it may hold a key under any name
_TOKEN_IN_PATH = re.compile(r"(?<=[^/]/)[^/]{16,}")  # as some gateways take their key
_PER_PROCESS = {"device"}  # which replicas of one fleet may differ in for good


def dotted(table: Json, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every value that is no table, with the path of keys to it."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from dotted(value, (*path, key))
        else:
            yield (*path, key), value


def spell_key(path: tuple[str, ...]) -> str:
    """As TOML does."""
    return ".".join(key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else spell_value(key) for key in path)


def spell_value(value: Any) -> str:
    """JSON's numbers, strings and lists of them are TOML's too."""
    return json.dumps(value, ensure_ascii=False)


def settings_of(config: PolicyConfig) -> Json:
    """Keys that are unset are left out."""
    return {
        spell_key(path): _safe(path, value)
        for path, value in dotted(config.model_dump(mode="json"))
        if value is not None and path[0] not in _PER_PROCESS
    }


def shown(setting: Any) -> Any:
    """A value of `settings_of`, for people."""
    return setting["shown"] if isinstance(setting, dict) else setting


def _safe(path: tuple[str, ...], value: Any) -> Any:
    """What is not shown keeps a digest, so that a change of it is still noticed."""
    if isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else spell_value(value)
    harmless = _QUERY.sub(r"\1", redact(text))  # in this order, as a password may hold a `?`
    if path[-1] == "url":
        harmless = _TOKEN_IN_PATH.sub(MASK, harmless)
    if _FREE_FORM.intersection(path[:-1]):
        stand_in = MASK
    elif len(harmless) > _LONGEST_SHOWN:
        stand_in = f"({len(text)} characters)"
    elif harmless != text:
        stand_in = harmless
    else:
        return value
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()
    return {"shown": stand_in, "digest": digest}
