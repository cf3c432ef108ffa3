"""A page's entries, in whichever process looks for them, and as JSON to pass them to another."""

import base64
from dataclasses import asdict
from typing import NamedTuple, Self

from liveloop_core.archive.filters import Filter
from liveloop_core.log.ledger import ChoiceState
from liveloop_proto.v1.archive_pb2 import Review
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.explore.entries import Choice, Entries, Entry
from liveloop_server.explore.pacing import Pacer
from liveloop_server.explore.query import Cursor, Query
from liveloop_server.explore.searching import Page, Search
from liveloop_server.logged_steps import Json
from liveloop_server.stored_policy import StoredPolicy

MAX_BYTES_READ = 16 << 20  # of records, after which a page ends early


class Found(NamedTuple):
    entries: list[tuple[Entry, list[int]]]  # each with its choices that match, in the list's order
    next_cursor: str | None
    is_complete: bool

    def to_json(self) -> Json:
        return self._asdict() | {"entries": [(_as_json(entry), own) for entry, own in self.entries]}

    @classmethod
    def from_json(cls, found: Json) -> Self:
        entries = [(_entry_in(entry), own) for entry, own in found["entries"]]
        return cls(entries, found["next_cursor"], found["is_complete"])


def find_page(policy: StoredPolicy, asked: Query, pacer: Pacer) -> Found:
    cursor = asked.place(policy.name)
    wanted = asked.filter()
    entries = Entries(policy)
    page = pacer.run(cursor, Search(entries, wanted, cursor, asked.limit).run)
    if isinstance(page, Cursor):
        return Found([], page.encode(), is_complete=False)
    return _read(entries, wanted, page, cursor, asked.limit)


def _read(entries: Entries, wanted: Filter, page: Page, cursor: Cursor, limit: int) -> Found:
    """As they are now: since it was found, one may have been deleted or have ceased to match."""
    found = []
    bytes_left = MAX_BYTES_READ
    following = None if page.is_complete else cursor
    for count, hit in enumerate(page.hits, 1):
        entry = entries.find(hit.id, -hit.rank.age)
        matching = entries.matching(entry, wanted) if entry else []
        if entry and matching:
            found.append((entry, matching))
            bytes_left -= entry.record.ByteSize()
        is_last = count == len(page.hits)
        if is_last or count == limit or bytes_left < 0:
            if page.has_more or not is_last:
                following = page.cursor_after(hit, cursor)
            break
    return Found(found, following.encode() if following else None, page.is_complete)


def _as_json(entry: Entry) -> Json:
    choices = [
        (index, asdict(choice.state), None if choice.review is None else _as_text(choice.review))
        for index, choice in entry.choices.items()
    ]
    return vars(entry) | {"record": _as_text(entry.record), "choices": choices}


def _entry_in(entry: Json) -> Entry:
    choices = {
        index: Choice(
            ChoiceState(**state), None if text is None else Review.FromString(base64.b64decode(text))
        )
        for index, state, text in entry["choices"]
    }
    record = Record.FromString(base64.b64decode(entry["record"]))
    fields: Json = entry | {"record": record, "choices": choices}
    return Entry(**fields)


def _as_text(message: Record | Review) -> str:
    return base64.b64encode(message.SerializeToString()).decode()
