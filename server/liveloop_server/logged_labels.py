"""What a request said of itself, as every view of the log shows it."""

import json
from typing import Any

from liveloop_proto.v1.record_pb2 import EpisodeEnd, Record

_MAX_DEPTH = 16


def labels(record: Record) -> dict[str, str | None]:
    context = record.context
    ending = EpisodeEnd.Name(context.episode_end).removeprefix("EPISODE_END_").lower()
    named = {name: getattr(context, name) or None for name in ("episode_id", "group_id", "task", "user")}
    return named | {"episode_end": ending if context.episode_end else None}


def own_metadata(record: Record) -> dict[str, Any]:
    return parse_metadata(record.context.metadata)


def parse_metadata(text: str) -> dict[str, Any]:
    return dict(shallow(json.loads(text))) if text else {}


def shallow(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """What lies deeper is given as JSON text, or one caller could keep a whole list from being written."""
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return [shallow(part, depth - 1) for part in value]
    return {name: shallow(part, depth - 1) for name, part in value.items()}
