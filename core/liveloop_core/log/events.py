"""Streams of JSON objects, each of bounded length: optimiser steps, batches' figures, and decisions."""

import json
from typing import Any

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.transaction import Change

MAX_EVENTS = 10_000


def add_event(change: Change, stream: str, event: dict[str, Any], kept: int = MAX_EVENTS) -> None:
    change.add("XADD", stream, "MAXLEN", "~", kept, "*", "event", json.dumps(event))


def read_events(
    client: Redis, stream: str, limit: int, after: str | None = None, before: str | None = None
) -> list[dict[str, Any]]:
    """Oldest first: the next events after an id, or else the newest, or the newest before an id."""
    if after is None:
        entries = client.xrevrange(stream, "+" if before is None else f"({before}", count=limit)[::-1]
    else:
        entries = client.xrange(stream, f"({after}", count=limit)
    # JSON has no NaN or infinity, and a step that went wrong is when they appear.
    return [
        {"id": entry.decode(), **json.loads(fields[b"event"], parse_constant=lambda _: None)}
        for entry, fields in entries
    ]
