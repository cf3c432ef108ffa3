"""Finding rows of an archive in a list's order, without reading more files than a page needs."""

import heapq
import math
import threading
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from liveloop_core.archive.contents import ContentOf
from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import File, Folder
from liveloop_core.archive.filters import FIRST_TIE, Filter, Rank, fold
from liveloop_core.archive.index import FACT_COLUMNS, Facts, Indexes, Rows, Words, among, pieces_of, rows_of
from liveloop_core.versions.store import Store

INDEXES = Indexes()

_TEXT_COLUMNS = ["prompt", "answer", "correction", "feedback"]
_OPEN_FILES = 4


class Lead(NamedTuple):
    """No row that is yet to come ranks before it. With `is_row`, it is that of a row which may match."""

    rank: Rank
    is_row: bool = False


class Listing:
    """An archive's files, which all searches of it share. Raises OSError if the store fails."""

    def __init__(self, store: Store, instance: str) -> None:
        self.store = store
        self.instance = instance
        self.name = f"{store.name}/{instance}"
        self._folder = Folder(store, instance)
        self._listed_at = -math.inf
        self._lock = threading.Lock()

    def files(self, max_age: float = 0.0) -> list[File]:
        asked_at = time.monotonic()
        with self._lock:
            if self._listed_at < asked_at - max_age:
                began_at = time.monotonic()
                self._folder.refresh()
                self._listed_at = began_at
                INDEXES.keep_only(self.name, self._folder.files)
            return [file for file in self._folder.files if file.summary.rows]


@lru_cache(256)
def listing_of(store: Store, instance: str) -> Listing:
    return Listing(store, instance)


class _OpenFolder(Folder):
    """A search reads a file several times in a row, and a bucket is slow to answer."""

    def __init__(self, store: Store, instance: str) -> None:
        super().__init__(store, instance)
        self._loaded = lru_cache(_OPEN_FILES)(Folder(store, instance)._load)

    def _load(self, start: int) -> bytes | None:
        return self._loaded(start)


class ArchiveSearch:
    """Of the files that were there at its start. One thread at a time. Raises OSError if the store fails."""

    def __init__(self, listing: Listing, content_of: ContentOf, max_age: float = 0.0) -> None:
        self._name = listing.name
        self._files = listing.files(max_age)
        self._folder = _OpenFolder(listing.store, listing.instance)
        self._content_of = content_of

    def rows(self, nonce: int, created_ms: int, among_copies: bool = False) -> list[Example]:
        """Those whose ids have this random part. A copy's id need not tell its time."""
        found: list[Example] = []
        for file in self._files:
            summary = file.summary
            if summary.first_created_ms <= created_ms <= summary.last_created_ms or (
                among_copies and summary.has_copies
            ):
                facts = self._facts(file)
                sequences = [file.start + row for row in facts.rows[facts.nonces == nonce].tolist()]
                found += self._folder.examples(file, sequences) if sequences else ()
        return found

    def leads(self, wanted: Filter, after: Rank | None, before: Rank | None = None) -> Iterator[Lead]:
        """In order, and at least one for each row that matches. Each takes at most one file's work."""
        files = [
            file
            for file in self._files
            if file.summary.last_created_ms >= wanted.since_ms
            and file.summary.first_created_ms < wanted.until_ms
        ]
        if after and not wanted.sign:
            files = [file for file in files if file.summary.first_created_ms <= -after.age]
        if before and not wanted.sign:
            files = [file for file in files if file.summary.last_created_ms >= -before.age]
        pieces = pieces_of(wanted.text)
        return heapq.merge(*(self._leads_in(file, wanted, after, pieces) for file in files))

    def _leads_in(
        self, file: File, wanted: Filter, after: Rank | None, pieces: list[bytes]
    ) -> Iterator[Lead]:
        """Each stage costs more than the last, and is reached only if the file may still hold the next row.

        No index is held from one stage to the next, or a search would keep them all in memory.
        """
        yield Lead(Rank(-math.inf if wanted.sign else 0.0, -file.summary.last_created_ms, FIRST_TIE))
        rows = self._select(file, wanted, after)
        if len(rows) and wanted.text:
            yield self._first_of(file, rows, wanted)
            rows, is_exact = self._with_words(file, rows, wanted.text, pieces)
            if len(rows) and not is_exact:
                yield self._first_of(file, rows, wanted)
                rows = self._with_text(file, rows, wanted.text)
        if len(rows):
            yield self._first_of(file, rows, wanted)
            yield from self._in_order(file, rows, wanted)

    def _select(self, file: File, wanted: Filter, after: Rank | None) -> Rows:
        facts = self._facts(file)
        return facts.rows[facts.select(wanted, after)]

    def _in_order(self, file: File, rows: Rows, wanted: Filter) -> Iterator[Lead]:
        facts = self._facts(file)
        keep = facts.among(rows)
        rewards = facts.signed_rewards(wanted)[keep]
        ages = -facts.created_ms[keep]
        nonces = facts.nonces[keep]
        order = np.lexsort((~nonces, ages, rewards))
        return (Lead(Rank(float(rewards[at]), int(ages[at]), -int(nonces[at])), True) for at in order)

    def _first_of(self, file: File, rows: Rows, wanted: Filter) -> Lead:
        facts = self._facts(file)
        keep = facts.among(rows)
        rewards = facts.signed_rewards(wanted)[keep]
        lowest = rewards.min(initial=math.inf)
        newest_ms = facts.created_ms[keep][rewards == lowest].max(initial=0)
        return Lead(Rank(float(lowest), -int(newest_ms), FIRST_TIE))

    def _with_words(self, file: File, rows: Rows, text: str, pieces: list[bytes]) -> tuple[Rows, bool]:
        """And whether each of those is known to have the text."""
        words = INDEXES.get(Words, self._name, file, lambda: self._index_words(file))
        holders = None
        for piece in pieces:
            holders = words.rows_with(piece) if len(rows) else None
            if holders is not None:
                rows = rows[among(rows, holders)]
        return rows, holders is not None and pieces == [text.encode()]

    def _with_text(self, file: File, rows: Rows, text: str) -> Rows:
        """The words of a phrase may stand apart. A long chat's prompt is left to whoever reads the row."""
        sequences = [file.start + row for row in rows.tolist()]
        table = self._folder.read(file, ["sequence", "prompt_end", *_TEXT_COLUMNS], sequences)
        has_text = [
            bool(row["prompt_end"]) or any(text in fold(row[name] or "") for name in _TEXT_COLUMNS)
            for row in table.to_pylist()
        ]
        return rows_of(table, file.start)[np.array(has_text, np.bool_)]

    def _facts(self, file: File) -> Facts:
        return INDEXES.get(
            Facts, self._name, file, lambda: Facts.of(self._folder.read(file, FACT_COLUMNS), file.start)
        )

    def _index_words(self, file: File) -> Words:
        table = self._folder.read(file, ["sequence", "prompt_end", *_TEXT_COLUMNS])
        columns = [table[name].to_pylist() for name in ("sequence", "prompt_end", *_TEXT_COLUMNS)]
        sharing = [sequence for sequence, end in zip(*columns[:2], strict=True) if end]
        whole = iter(self._folder.examples(file, sharing) if sharing else ())

        def texts() -> Iterator[str]:
            """A long chat's prompt is in no column, and is decoded from its blocks."""
            upcoming = next(whole, None)
            for sequence, *parts in zip(*columns, strict=True):
                if upcoming and upcoming.sequence == sequence:
                    parts.append(self._content_of(upcoming.record, upcoming.choice).prompt)
                    upcoming = next(whole, None)
                yield " ".join(filter(None, parts))

        return Words.of(texts(), rows_of(table, file.start))
