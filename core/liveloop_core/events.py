"""The trainer's latest events, such as each optimiser step, in a stream of bounded length."""

import json
from typing import Any

from liveloop_core.connection import Redis
from liveloop_core.keys import Keys
from liveloop_core.transaction import Change

MAX_EVENTS = 10_000


def add_event(change: Change, keys: Keys, event: dict[str, Any]) -> None:
    change.add("XADD", keys.events, "MAXLEN", "~", MAX_EVENTS, "*", "event", json.dumps(event))


def read_events(client: Redis, keys: Keys, limit: int, after: str | None = None) -> list[dict[str, Any]]:
    """Oldest first: the next events after an id, or else the newest."""
    if after is None:
        entries = client.xrevrange(keys.events, count=limit)[::-1]
    else:
        entries = client.xrange(keys.events, f"({after}", count=limit)
    # JSON has no NaN or infinity, and a step that went wrong is when they appear.
    return [
        {"id": entry.decode(), **json.loads(fields[b"event"], parse_constant=lambda _: None)}
        for entry, fields in entries
    ]
