"""Reading a whole stream in bounded memory."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from liveloop_core.redis.commands import GroupInfo
from liveloop_core.redis.connection import SKEW_MS, Redis
from liveloop_core.redis.errors import ResponseError
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply

Fields = Mapping[bytes, bytes]
Entry = tuple[str, Fields]
Stored = TypeVar("Stored", bound=Message)

_FIRST_PAGE = 4  # entries
_LARGEST_PAGE = 256
_PAGE_BYTES = 4 << 20


class Cursor:
    """Each pass over it begins where the last one stopped, and ends where the stream did at its start."""

    def __init__(self, client: Redis, stream: str, start: str = "-") -> None:
        self._client = client
        self._stream = stream
        self._start = start

    def __iter__(self) -> Iterator[Entry]:
        for page in self.pages():
            yield from page

    def pages(self) -> Iterator[list[Entry]]:
        count = _FIRST_PAGE
        for end, _ in self._client.xrevrange(self._stream, count=1):
            while found := self._client.xrange(self._stream, self._start, end, count):
                self._start = "(" + found[-1][0].decode()
                yield [(entry.decode(), fields) for entry, fields in found]
                size = sum(len(value) for _, fields in found for value in fields.values())
                count = max(1, min(_LARGEST_PAGE, _PAGE_BYTES * len(found) // max(size, 1)))


def create_group(client: Redis, keys: Keys, stream: str, group: str) -> None:
    """A consumer group that starts at the beginning, unless it is there. Works in a full Redis."""
    creation = Change(commands=[("XGROUP", "CREATE", stream, group, 0, "MKSTREAM")])
    try:
        apply(client, keys, [creation])
    except ResponseError as error:
        if "BUSYGROUP" not in str(error):
            raise


def group_info(client: Redis, stream: str, group: str) -> GroupInfo | None:
    """How far a consumer group has read. None until it is there."""
    try:
        groups = client.xinfo_groups(stream)
    except ResponseError:  # there is no stream yet
        return None
    return next((info for info in groups if info["name"].decode() == group), None)


def served_since(served_ms: int) -> str:
    """Where to start reading for what was served at this time, or later."""
    return str(max(0, served_ms - SKEW_MS))


def entries_at(client: Redis, stream: str, entries: list[str]) -> list[Entry]:
    """Those that are still there."""
    pipeline = client.pipeline(transaction=False)
    for entry in entries:
        pipeline.xrange(stream, entry, entry)
    return [(entry.decode(), fields) for found in pipeline.execute() for entry, fields in found]


def salvage(kind: type[Stored], data: bytes | None) -> Stored:
    """Blank if it is damaged, and of a later format the fields that this release knows. Not for training."""
    try:
        return kind.FromString(data or b"")
    except DecodeError:
        return kind()
