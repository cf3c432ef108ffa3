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
from liveloop_core.archive.filters import FIRST_TIE, Filter, Rank
from liveloop_core.archive.index import FACT_COLUMNS, TEXT_COLUMNS, Facts, Rows, Texts, among
from liveloop_core.archive.index_cache import IndexCache, Name
from liveloop_core.versions.store import Store

# Of all policies together. Only a process that watches the files replaces it by one that holds text.
CACHE = IndexCache(256 << 20, keeps_texts=False)

_OPEN_FILES = 4
_LONG_ROWS_AT_ONCE = 16  # as each may have a megabyte of text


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
                CACHE.keep_only(self.name, self._folder.files)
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
        self._archive = listing.name
        self.files = listing.files(max_age)
        self._folder = _OpenFolder(listing.store, listing.instance)
        self._content_of = content_of

    def rows(self, nonce: int, created_ms: int, among_copies: bool = False) -> list[Example]:
        """Those whose ids have this random part. A copy's id need not tell its time."""
        found: list[Example] = []
        for file in self.files:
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
            for file in self.files
            if file.summary.last_created_ms >= wanted.since_ms
            and file.summary.first_created_ms < wanted.until_ms
        ]
        if after and not wanted.sign:
            files = [file for file in files if file.summary.first_created_ms <= -after.age]
        if before and not wanted.sign:
            files = [file for file in files if file.summary.last_created_ms >= -before.age]
        return heapq.merge(*(self._leads_in(file, wanted, after) for file in files))

    def prepare(self, file: File, with_long_chats: bool) -> None:
        """Build its indexes before a search needs them. Several threads may do so at once."""
        if not CACHE.has(self._name(file, Texts)):
            table = self._folder.read(file, FACT_COLUMNS + TEXT_COLUMNS)
            CACHE.get(Facts, self._name(file, Facts), lambda: Facts.of(table, file.start))
            CACHE.get(Texts, self._name(file, Texts), lambda: Texts.of_columns(table, file.start))
        for rows in _in_parts(self._facts(file).long_rows) if with_long_chats else ():
            if not CACHE.has(self._name(file, Texts, rows)):
                self._long_prompts(file, rows)

    def _leads_in(self, file: File, wanted: Filter, after: Rank | None) -> Iterator[Lead]:
        """Each stage costs more than the last, and is reached only if the file may still hold the next row.

        No index is held from one stage to the next, or a search would keep them all in memory.
        """
        yield Lead(Rank(-math.inf if wanted.sign else 0.0, -file.summary.last_created_ms, FIRST_TIE))
        rows, long_rows, first = self._select(file, wanted, after)
        if not len(rows):
            return
        yield first
        if wanted.text:
            text = wanted.text.encode()
            found = [self._texts(file).rows_with(text)]
            for some in _in_parts(long_rows):
                if among(some, rows).any():
                    yield first
                    found.append(self._long_prompts(file, some).rows_with(text))
            holders = np.concatenate(found)
            if not len(holders):
                return
            rows = rows[among(rows, holders)]
        yield from self._in_order(file, rows, wanted)

    def _select(self, file: File, wanted: Filter, after: Rank | None) -> tuple[Rows, Rows, Lead]:
        """Those that meet all but the text, the file's long rows, and a lead that ranks before the former."""
        facts = self._facts(file)
        keep = facts.select(wanted, after)
        rewards = facts.signed_rewards(wanted)[keep]
        lowest = rewards.min(initial=math.inf)
        newest_ms = facts.created_ms[keep][rewards == lowest].max(initial=0)
        first = Lead(Rank(float(lowest), -int(newest_ms), FIRST_TIE))
        return facts.rows[keep], facts.long_rows.copy(), first

    def _in_order(self, file: File, rows: Rows, wanted: Filter) -> Iterator[Lead]:
        facts = self._facts(file)
        keep = among(facts.rows, rows)
        rewards = facts.signed_rewards(wanted)[keep]
        ages = -facts.created_ms[keep]
        nonces = facts.nonces[keep]
        order = np.lexsort((~nonces, ages, rewards))
        return (Lead(Rank(float(rewards[at]), int(ages[at]), -int(nonces[at])), True) for at in order)

    def _facts(self, file: File) -> Facts:
        def build() -> Facts:
            return Facts.of(self._folder.read(file, FACT_COLUMNS), file.start)

        return CACHE.get(Facts, self._name(file, Facts), build)

    def _texts(self, file: File) -> Texts:
        def build() -> Texts:
            return Texts.of_columns(self._folder.read(file, ["sequence", *TEXT_COLUMNS]), file.start)

        return CACHE.get(Texts, self._name(file, Texts), build)

    def _long_prompts(self, file: File, rows: Rows) -> Texts:
        """They are decoded from their blocks."""

        def build() -> Texts:
            prompts = {
                row.sequence - file.start: self._content_of(row.record, row.choice).prompt or ""
                for row in self._folder.examples(file, [file.start + row for row in rows.tolist()])
            }
            return Texts.of(prompts.values(), np.array(list(prompts), np.uint16))

        return CACHE.get(Texts, self._name(file, Texts, rows), build)

    def _name(self, file: File, kind: type, long_rows: Rows | None = None) -> Name:
        part = -1 if long_rows is None else int(long_rows[0])
        return Name(kind is Facts, file.summary.last_created_ms, self._archive, file.start, file.stamp, part)


def _in_parts(long_rows: Rows) -> list[Rows]:
    """As their prompts are indexed."""
    return [long_rows[at : at + _LONG_ROWS_AT_ONCE] for at in range(0, len(long_rows), _LONG_ROWS_AT_ONCE)]
