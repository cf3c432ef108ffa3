"""An archive's file as a few flat arrays, which are quick to scan.

Parquet takes milliseconds to decode a file, and a million rows lie in a thousand. An index may let through a
row that does not match, but never holds one back that does. A row is named by its sequence less its file's
start.
"""

import zlib
from collections.abc import Iterable
from typing import NamedTuple, Self, cast

import numpy as np
import numpy.typing as npt

from liveloop_core.archive.columns import Table
from liveloop_core.archive.files import ROWS_PER_FILE
from liveloop_core.archive.filters import Filter, Rank, fold, label, metadata_labels, nonce_of
from liveloop_core.log.fates import WAITING

Rows = npt.NDArray[np.uint16]
Mask = npt.NDArray[np.bool_]

_LABELS = ("task", "user", "episode_id", "fate", "metadata")
FACT_COLUMNS = [
    "sequence",
    "id",
    "created_ms",
    "version",
    "trained_into",
    "reward",
    "is_silent",
    "prompt_end",
]
FACT_COLUMNS += _LABELS
TEXT_COLUMNS = ["prompt", "answer", "correction", "feedback"]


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
    long_rows: Rows  # turns of long chats, whose prompts are in no column

    @classmethod
    def of(cls, table: Table, start: int) -> Self:
        rows = rows_of(table, start)
        columns = {name: table[name] for name in _LABELS}
        columns["fate"] = table["fate"].fill_null(WAITING)  # a copy has none until its turn comes
        checksums, owners = zip(*(_checksums(*named, rows) for named in columns.items()), strict=True)
        is_silent = table["is_silent"].fill_null(False).to_numpy()
        return cls(
            rows=rows,
            # What silence was taken for is nobody's reward.
            rewards=np.where(is_silent, np.nan, table["reward"].to_numpy()),
            created_ms=table["created_ms"].to_numpy(),
            nonces=np.fromiter(map(nonce_of, table["id"].to_pylist()), np.uint64),
            versions=table["version"].to_numpy().astype(np.uint32),
            trained_into=table["trained_into"].fill_null(0).to_numpy().astype(np.uint32),
            labels=np.concatenate(checksums),
            label_rows=np.concatenate(owners),
            long_rows=rows[table["prompt_end"].is_valid().to_numpy()],
        )

    def select(self, wanted: Filter, after: Rank | None) -> Mask:
        keep = (self.created_ms >= wanted.since_ms) & (self.created_ms < wanted.until_ms)
        for own in wanted.labels | ({label("fate", wanted.fate)} if wanted.fate else set()):
            keep &= among(self.rows, self.label_rows[self.labels == _checksum(own)])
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


class Texts(NamedTuple):
    """Those of some rows, folded and end to end."""

    rows: Rows
    starts: npt.NDArray[np.int64]  # of each row's, and then the end of the last
    utf8: npt.NDArray[np.uint8]

    @classmethod
    def of(cls, texts: Iterable[str], rows: Rows) -> Self:
        folded = [fold(text).encode() for text in texts]
        starts = np.cumsum([0, *map(len, folded)], dtype=np.int64)
        return cls(rows, starts, np.frombuffer(b"".join(folded), np.uint8))

    @classmethod
    def of_columns(cls, table: Table, start: int) -> Self:
        columns = [table[name].to_pylist() for name in TEXT_COLUMNS]
        texts = ("\0".join(filter(None, parts)) for parts in zip(*columns, strict=True))
        return cls.of(texts, rows_of(table, start))

    def rows_with(self, text: bytes) -> Rows:
        places = self._sift(text)
        if not len(places):
            return self.rows[:0]
        places = places[(places >= 0) & (places <= len(self.utf8) - len(text))]
        for offset in {*range(len(text))[:3], *range(len(text))[-3:]}:
            places = places[self.utf8[places + offset] == text[offset]]
        sifted = np.flatnonzero(np.bincount(self.starts[1:].searchsorted(places, "right")))
        spans = zip(self.starts[sifted].tolist(), self.starts[sifted + 1].tolist(), strict=True)
        return self.rows[sifted[[text in self.utf8[start:end].tobytes() for start, end in spans]]]

    def _sift(self, text: bytes) -> npt.NDArray[np.intp]:
        """Where it may begin. `bytes.find` takes longer, above all for a short text.

        NumPy compares four bytes as fast as one, if they are aligned. Wherever the text begins, skipping a
        few of its bytes makes the rest aligned.
        """
        width = max(own for own in (1, 2, 4) if 2 * own - 1 <= len(text))
        units = np.frombuffer(self.utf8, f"u{width}", len(self.utf8) // width)
        places = []
        for skipped in range(width):
            wanted = np.frombuffer(text, units.dtype, (len(text) - skipped) // width, skipped)
            has_ends = units[len(wanted) - 1 :] == wanted[-1]
            if len(wanted) > 1:
                has_ends &= units[: len(has_ends)] == wanted[0]
            places.append(np.flatnonzero(has_ends) * width - skipped)
        return np.concatenate(places)


def among(rows: Rows, others: Rows) -> Mask:
    """As `np.isin`, without its sorting."""
    is_named = np.zeros(ROWS_PER_FILE, np.bool_)
    is_named[others] = True
    return is_named.take(rows)


def rows_of(table: Table, start: int) -> Rows:
    return cast(Rows, (table["sequence"].to_numpy() - start).astype(np.uint16))


def _checksums(name: str, column: Table, rows: Rows) -> tuple[npt.NDArray[np.uint32], Rows]:
    """Of the labels in a column, and whose each is."""
    encoded = column.combine_chunks().drop_null().dictionary_encode()
    values = encoded.dictionary.to_pylist()
    places = encoded.indices.to_numpy()
    owners = rows[column.is_valid().to_numpy()]
    if name != "metadata":
        return np.array([_checksum(label(name, value)) for value in values], np.uint32)[places], owners
    by_value = [list(map(_checksum, metadata_labels(value))) for value in values]
    by_row = [by_value[place] for place in places.tolist()]
    checksums = np.array([checksum for own in by_row for checksum in own], np.uint32)
    return checksums, np.repeat(owners, np.fromiter(map(len, by_row), np.int64))


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())
