"""Where a process keeps its indexes: SQLite's temporary file, which has no name and ends with the process."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import numpy as np

from liveloop_core.archive.files import File
from liveloop_core.archive.index import Facts, Texts

logger = logging.getLogger(__name__)

Index = TypeVar("Index", Facts, Texts)


class Name(NamedTuple):
    """In the order in which they are forgotten."""

    is_facts: bool  # they are the smaller, and every search needs them
    last_created_ms: int
    archive: str
    start: int
    stamp: str
    part: int


class _Kept(NamedTuple):
    rowid: int
    nbytes: int
    arrays: list[tuple[np.dtype[Any], int, int]]  # each one's type, length and offset


class IndexCache:
    """Any thread may use it. Beyond its size, the oldest files' texts go first.

    Evicting the least recently used would keep nothing of use: each search passes over all the files.
    """

    def __init__(self, max_bytes: int, keeps_texts: bool) -> None:
        self.nbytes = 0
        self.max_bytes = max_bytes
        self._keeps_texts = keeps_texts
        self._kept: dict[Name, _Kept] = {}
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._database.executescript("""
            PRAGMA page_size = 16384;
            PRAGMA journal_mode = MEMORY;
            PRAGMA secure_delete = ON;
            CREATE TABLE indexes (arrays BLOB);
        """)

    def get(self, kind: type[Index], name: Name, build: Callable[[], Index]) -> Index:
        with self._lock:
            kept = self._kept.get(name)
            if kept:
                with self._database.blobopen("indexes", "arrays", kept.rowid, readonly=True) as blob:
                    data = blob.read()
                return kind._make(np.frombuffer(data, *array) for array in kept.arrays)
        built = build()
        if name.is_facts or self._keeps_texts:
            with self._lock:
                self._keep(name, built)
        return built

    def has(self, name: Name) -> bool:
        return name in self._kept

    def keep_only(self, archive: str, files: Collection[File]) -> None:
        """A file that was written anew may have lost the rows of a deleted user."""
        present = {(file.start, file.stamp) for file in files}
        with self._lock:
            own = [name for name in self._kept if name.archive == archive]
            gone = [name for name in own if (name.start, name.stamp) not in present]
            for name in gone:
                self._forget(name)
            if gone:
                self._database.execute("PRAGMA shrink_memory")

    def _keep(self, name: Name, index: Index) -> None:
        data = bytearray()
        arrays = []
        for array in index:
            data += bytes(-len(data) % 8)  # NumPy is slow with what is not aligned
            arrays.append((array.dtype, len(array), len(data)))
            data += array.tobytes()
        if name in self._kept:
            return
        while self.nbytes + len(data) > self.max_bytes:
            oldest = min(self._kept, default=name)
            if oldest >= name:
                return
            self._forget(oldest)
        try:
            rowid = self._database.execute("INSERT INTO indexes VALUES (?)", [data]).lastrowid
        except sqlite3.OperationalError as error:
            logger.warning("searches will be slow, as their temporary file cannot grow: %s", error)
            self.max_bytes = self.nbytes
            return
        self._kept[name] = _Kept(rowid or 0, len(data), arrays)
        self.nbytes += len(data)

    def _forget(self, name: Name) -> None:
        self._database.execute("DELETE FROM indexes WHERE rowid = ?", [self._kept[name].rowid])
        self.nbytes -= self._kept.pop(name).nbytes
