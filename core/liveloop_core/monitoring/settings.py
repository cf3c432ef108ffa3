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
    if path[-1] == "url" and isinstance(value, str):
        value = re.split(r"[?#]", value)[0]  # a query may hold a key under any name
    text = value if isinstance(value, str) else spell_value(value)
    if _FREE_FORM.intersection(path[:-1]):
        stand_in = MASK
    elif len(text) > _LONGEST_SHOWN:
        stand_in = f"({len(text)} characters)"
    elif redact(text) != text:
        stand_in = redact(text)
    else:
        return value
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()
    return {"shown": stand_in, "digest": digest}
