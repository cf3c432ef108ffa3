"""Following a list of inferences from page to page, with no I/O."""

import json
from collections.abc import Mapping
from typing import Any

from liveloop._transport import Call, encode
from liveloop._types import Filters, Json, LiveloopError

PAGE_SIZE = 100  # the most that a server gives


class Pager:
    def __init__(self, policy: str, limit: int | None, filters: Filters) -> None:
        if limit is not None and limit < 0:
            raise LiveloopError(
                "limit may not be negative", status=400, code="invalid_request", param="limit"
            )
        self._fields: Json = {"policy": policy, **filters, "metadata": _pairs(filters.get("metadata") or {})}
        self._left = limit
        self._cursor: str | None = None
        self.has_more = limit != 0

    def request(self) -> Call:
        size = PAGE_SIZE if self._left is None else min(self._left, PAGE_SIZE)
        return Call("ListInferences", self._fields | {"limit": size, "cursor": self._cursor})

    def take(self, page: Json) -> list[Json]:
        """A search that ran out of time can give an empty page, so only the cursor tells the end."""
        inferences: list[Json] = page["inferences"]
        if self._left is not None:
            self._left -= len(inferences)
        self._cursor = page["next_cursor"]
        self.has_more = self._cursor is not None and self._left != 0
        return inferences


def _pairs(metadata: Mapping[str, Any]) -> list[str]:
    if any("=" in key for key in metadata):
        message = "a key of metadata that holds = cannot be filtered by"
        raise LiveloopError(message, status=400, code="invalid_request", param="metadata")
    return [f"{key}={_as_text(value)}" for key, value in metadata.items()]


def _as_text(value: Any) -> str:
    """Spelled as the server spells it, since a filter compares the texts."""
    plain = json.loads(encode(value))
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, separators=(",", ":"))
