"""Reading an instance's archive, which takes neither Redis nor a lock."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import READERS, File, Folder
from liveloop_core.imports.demonstrations import is_demonstration
from liveloop_core.versions.store import Store


class ArchiveReader:
    """It knows the files that were there at its first use. Raises OSError if the store fails."""

    def __init__(self, store: Store, instance: str, folder: Folder | None = None) -> None:
        """A `folder` that was used before saves reading the footers of files that have not changed."""
        self._folder = folder or Folder(store, instance)
        self._is_listed = False

    def row_count(self) -> int:
        return sum(file.summary.rows for file in self._files())

    def sequences(self) -> range:
        """From the oldest row to past the newest. Rows that were removed leave gaps."""
        files = self._files()
        end = files[-1].summary.end if files else 0
        return range(next((file.summary.oldest for file in files if file.summary.rows), end), end)

    def read(self, sequences: Iterable[int]) -> list[Example]:
        """Those that exist, in the order in which they are asked for."""
        asked = list(sequences)
        files = self._files()
        wanted: dict[File, list[int]] = defaultdict(list)
        for sequence in asked:
            place = bisect_right(files, sequence, key=lambda file: file.start) - 1
            if place >= 0 and sequence < files[place].summary.end:
                wanted[files[place]].append(sequence)

        with ThreadPoolExecutor(READERS) as pool:
            by_file = list(pool.map(self._folder.examples, wanted, wanted.values()))
        found = {example.sequence: example for examples in by_file for example in examples}
        return [found[sequence] for sequence in asked if sequence in found]

    def scan(self, start: int = 0) -> Iterator[Example]:
        """From a sequence on, in order. One file is in memory at a time."""
        for file in self._files():
            if file.summary.end > start:
                examples = self._folder.examples(file)
                yield from (example for example in examples if example.sequence >= start)

    def demonstrations(self) -> Iterator[Example]:
        """Newest first. Only the files that have any are read, as the traffic's may be many."""
        for file in reversed(self._files()):
            if file.summary.demonstrations:
                yield from filter(is_demonstration, reversed(list(self._folder.examples(file))))

    def _files(self) -> list[File]:
        if not self._is_listed:
            self._list()
        return self._folder.files

    def _list(self) -> None:
        self._folder.refresh()
        self._is_listed = True
