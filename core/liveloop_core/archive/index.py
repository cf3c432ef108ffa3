"""What a server remembers of each of the archive's files, so that a search opens only a few of them.

Reading a thousand files takes seconds, whichever engine does it, and a file seldom changes. An index may let
through a row that does not match, but never holds one back that does. A row is named by its sequence less
its file's start.
"""

import threading
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from liveloop_core.archive.columns import Table
from liveloop_core.archive.files import ROWS_PER_FILE, File
from liveloop_core.archive.filters import Filter, Rank, fold, label, metadata_labels, nonce_of

MAX_BYTES = 384 << 20  # of all policies' indexes together

Rows = npt.NDArray[np.uint16]
Mask = npt.NDArray[np.bool_]

_LABELS = ("task", "user", "episode_id", "fate")
FACT_COLUMNS = ["sequence", "id", "created_ms", "version", "trained_into", "reward", "is_silent", "metadata"]
FACT_COLUMNS += _LABELS

# All of ASCII but letters and digits parts words.
_SPACED = bytes(byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in range(256))
_MOST_WORDS = 64  # a piece that more words hold would rule out too little


class Facts(NamedTuple):
    """All that is filtered or sorted by, but text."""

    rows: Rows
    rewards: npt.NDArray[np.float64]  # NaN for none
    created_ms: npt.NDArray[np.int64]
    nonces: npt.NDArray[np.uint64]
    versions: npt.NDArray[np.uint32]
    trained_into: npt.NDArray[np.uint32]  # 0 for none, as nothing is trained into the base model
    labels: npt.NDArray[np.uint32]  # checksums
    label_rows: Rows  # whose each of those is

    @classmethod
    def of(cls, table: Table, start: int) -> Self:
        rows = rows_of(table, start)
        labels: list[int] = []
        label_rows: list[int] = []
        for name in (*_LABELS, "metadata"):
            values = table[name].to_pylist()
            checksums = {value: _checksums(name, value) for value in set(values)}
            for row, value in zip(rows.tolist(), values, strict=True):
                labels += checksums[value]
                label_rows += [row] * len(checksums[value])
        is_silent = table["is_silent"].fill_null(False).to_numpy()
        return cls(
            rows=rows,
            # What silence was taken for is nobody's reward.
            rewards=np.where(is_silent, np.nan, table["reward"].fill_null(np.nan).to_numpy()),
            created_ms=table["created_ms"].to_numpy().copy(),
            nonces=np.fromiter(map(nonce_of, table["id"].to_pylist()), np.uint64),
            versions=table["version"].to_numpy().astype(np.uint32),
            trained_into=table["trained_into"].fill_null(0).to_numpy().astype(np.uint32),
            labels=np.array(labels, np.uint32),
            label_rows=np.array(label_rows, np.uint16),
        )

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)

    def select(self, wanted: Filter, after: Rank | None) -> Mask:
        keep = (self.created_ms >= wanted.since_ms) & (self.created_ms < wanted.until_ms)
        for own in wanted.labels | ({label("fate", wanted.fate)} if wanted.fate else set()):
            keep &= self.among(self.label_rows[self.labels == zlib.crc32(own.encode())])
        if wanted.version is not None:
            keep &= self.versions == wanted.version
        if wanted.trained_into is not None:
            keep &= (self.trained_into == wanted.trained_into) & (self.trained_into > 0)
        if wanted.needs_reward:
            keep &= self.rewards >= (-np.inf if wanted.min_reward is None else wanted.min_reward)
        if wanted.max_reward is not None:
            keep &= self.rewards <= wanted.max_reward
        if after:
            rewards = self.signed_rewards(wanted)
            is_tied = self.created_ms == -after.age
            is_older = (self.created_ms < -after.age) | (is_tied & (self.nonces < -after.tie))
            keep &= (rewards > after.reward) | ((rewards == after.reward) & is_older)
        return keep

    def signed_rewards(self, wanted: Filter) -> npt.NDArray[np.float64]:
        return wanted.sign * self.rewards if wanted.sign else np.zeros(len(self.rows))

    def among(self, rows: Rows) -> Mask:
        return among(self.rows, rows)


class Words(NamedTuple):
    """An inverted index. A part of a word is found too, by a scan of the words."""

    words: bytes  # each once, with a space on either side
    counts: npt.NDArray[np.uint16]  # of the rows that hold each
    rows: Rows  # those rows, word after word

    @classmethod
    def of(cls, texts: Iterable[str], rows: Rows) -> Self:
        split = pc.ascii_split_whitespace(pa.array(map(_spaced_once, texts), pa.large_string()))
        encoded = pc.list_flatten(split).dictionary_encode()
        owners = rows[pc.list_parent_indices(split).to_numpy()]
        pairs = np.sort(encoded.indices.to_numpy().astype(np.int64) * ROWS_PER_FILE + owners)
        numbers, holders = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], ROWS_PER_FILE)
        words = " ".join(["", *encoded.dictionary.to_pylist(), ""]).encode()
        return cls(words, np.bincount(numbers).astype(np.uint16), holders.astype(np.uint16))

    @property
    def nbytes(self) -> int:
        return len(self.words) + self.counts.nbytes + self.rows.nbytes

    def rows_with(self, piece: bytes) -> Rows | None:
        """None if that may be any of them."""
        found = [self.rows[:0]]
        word = -1
        read = 0
        place = self.words.find(piece)
        while place >= 0:
            if len(found) > _MOST_WORDS:
                return None
            word += self.words.count(b" ", read, place + 1)
            read = place + 1
            first = int(self.counts[:word].sum())
            found.append(self.rows[first : first + int(self.counts[word])])
            place = self.words.find(piece, read)
        return np.concatenate(found)


def pieces_of(folded: str) -> list[bytes]:
    """What the words of any text that holds this must hold, the longest first. A space is a word's end."""
    parts = folded.encode().translate(_SPACED).split(b" ")
    last = len(parts) - 1
    pieces = {b" " * (place > 0) + part + b" " * (place < last) for place, part in enumerate(parts) if part}
    return sorted(pieces, key=len, reverse=True)


def among(rows: Rows, others: Rows) -> Mask:
    """As `np.isin`, without its sorting."""
    is_named = np.zeros(ROWS_PER_FILE, np.bool_)
    is_named[others] = True
    return is_named[rows]


def rows_of(table: Table, start: int) -> Rows:
    return cast(Rows, (table["sequence"].to_numpy() - start).astype(np.uint16))


def _spaced_once(text: str) -> bytes:
    """A long text gives each word once, which bounds the memory that a file of long chats takes."""
    spaced = fold(text).encode().translate(_SPACED)
    return spaced if len(spaced) < 4096 else b" ".join(set(spaced.split()))


def _checksums(name: str, value: str | None) -> list[int]:
    if not value:
        return []
    labels = metadata_labels(value) if name == "metadata" else [label(name, value)]
    return [zlib.crc32(own.encode()) for own in labels]


Index = TypeVar("Index", Facts, Words)


class _Name(NamedTuple):
    """In the order in which they are forgotten."""

    is_facts: bool  # they are the smaller, and every search needs them
    last_created_ms: int
    archive: str
    start: int
    stamp: str


class Indexes:
    """Any thread may use it. Beyond its size, the oldest files' words go first.

    Evicting the least recently used would keep nothing of use: each search passes over all the files.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.nbytes = 0
        self._max_bytes = max_bytes
        self._kept: dict[_Name, Any] = {}
        self._lock = threading.Lock()

    def get(self, kind: type[Index], archive: str, file: File, build: Callable[[], Index]) -> Index:
        name = _Name(kind is Facts, file.summary.last_created_ms, archive, file.start, file.stamp)
        index: Index | None = self._kept.get(name)
        if index is not None:
            return index
        built = build()
        with self._lock:
            if name not in self._kept:
                self._kept[name] = built
                self.nbytes += built.nbytes
            while self.nbytes > self._max_bytes:
                self.nbytes -= self._kept.pop(min(self._kept)).nbytes
        return built

    def keep_only(self, archive: str, files: Collection[File]) -> None:
        """A file that was written anew may have lost the rows of a deleted user."""
        present = {(file.start, file.stamp) for file in files}
        with self._lock:
            for name in list(self._kept):
                if name.archive == archive and (name.start, name.stamp) not in present:
                    self.nbytes -= self._kept.pop(name).nbytes
