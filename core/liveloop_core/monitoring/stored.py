"""The `monitoring` hash. Each of its fields is a JSON object with a `format`."""

import json
from typing import Any

from liveloop_core.formats import FORMAT, require_known
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change

Json = dict[str, Any]


def decode_field(name: str, text: bytes | None) -> Json | None:
    if not text:
        return None
    fields: Json = json.loads(text)
    require_known(f"the stored {name}", fields.pop("format"))
    return fields


def read_field(client: Redis, keys: Keys, name: str) -> Json | None:
    return decode_field(name, client.hget(keys.monitoring, name))


def write_field(change: Change, keys: Keys, name: str, fields: Json) -> bytes:
    """Dataclasses among the values are stored by their attributes. Returns what the field will hold."""
    text = json.dumps({"format": FORMAT, **fields}, default=vars, separators=(",", ":"))
    change.add("HSET", keys.monitoring, name, text)
    return text.encode()
