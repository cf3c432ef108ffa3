"""Finding rows by their keys, in bounded memory."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import File, Folder
from liveloop_core.log.ids import Key

_REMEMBERED_FILES = 4096  # at four bytes a row, 16 MiB

Hashes = npt.NDArray[np.uint32]


class Lookup:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._hashes: dict[int, tuple[int, Hashes]] = {}  # by a file's start: its end, and those of its ids

    def find(self, examples: Sequence[Example]) -> dict[Key, Example]:
        """The rows that have the keys of these."""
        keys = {example.key for example in examples}
        hashes = _hashed(record_id for record_id, _ in keys)
        found: dict[Key, Example] = {}
        for file in self._candidates(examples):
            if not np.isin(self._hashes_in(file), hashes).any():
                continue
            named = self._folder.read(file, ["sequence", "id", "index"]).to_pylist()
            sequences = [row["sequence"] for row in named if (row["id"], row["index"]) in keys]
            rows = self._folder.examples(file, sequences)
            found |= {row.key: row for row in rows}
        return found

    def _candidates(self, examples: Sequence[Example]) -> list[File]:
        """A record's time rules out nearly all files. A copy may have been given another the last time."""
        if any(example.source for example in examples):
            return self._folder.files
        first_ms = min(example.record.created_ms for example in examples)
        last_ms = max(example.record.created_ms for example in examples)
        return [
            file
            for file in self._folder.files
            if file.summary.first_created_ms <= last_ms and first_ms <= file.summary.last_created_ms
        ]

    def _hashes_in(self, file: File) -> Hashes:
        """Perhaps also of rows that have gone since. A file gets new ids only as its end moves."""
        remembered = self._hashes.pop(file.start, None)
        if remembered is None or remembered[0] != file.summary.end:
            remembered = file.summary.end, _hashed(self._folder.read(file, ["id"])["id"].to_pylist())
        self._hashes[file.start] = remembered
        if len(self._hashes) > _REMEMBERED_FILES:
            del self._hashes[next(iter(self._hashes))]
        return remembered[1]


def _hashed(ids: Iterable[str]) -> Hashes:
    return np.fromiter((zlib.crc32(record_id.encode()) for record_id in ids), np.uint32)
