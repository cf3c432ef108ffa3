"""The archive's copies of requests' pictures: a folder for each of its files, with what those rows name.

Pictures are copied before their row is written, and removed before it is. So a crash can cost a row that was
about to go its picture, but never leaves a picture whose row has been deleted.
"""

from collections.abc import Collection
from dataclasses import replace

from liveloop_core.archive.examples import Example
from liveloop_core.archive.lock import ArchiveLock
from liveloop_core.errors import BadVersion
from liveloop_core.log.files import pictures_of
from liveloop_core.versions.store import Store
from liveloop_proto.v1.record_pb2 import Record


class ArchivedPictures:
    """Under the archive's lock. `start` names a file. Raises OSError if the store fails."""

    def __init__(self, store: Store, instance: str) -> None:
        self._store = store
        self._root = f"{instance}/archive-pictures"

    def with_copies(self, lock: ArchiveLock, start: int, row: Example) -> Example:
        """A picture that is gone already leaves the row readable, but not to be trained on."""
        if not pictures_of(row.record):
            return row
        record = Record()
        record.CopyFrom(row.record)
        for file in pictures_of(record):
            path = f"{self._folder(start)}/{file.sha256}.png"
            if not self._store.exists(path):
                try:
                    data = self._store.get(file)
                except BadVersion:
                    continue
                lock.replace(path, data)
            file.path = path
        return replace(row, record=record)

    def keep_only(self, lock: ArchiveLock, start: int, named: Collection[str]) -> int:
        """Returns the bytes that remain."""
        folder = self._folder(start)
        sizes = {f"{folder}/{file.name}": file.size for file in self._store.files(folder)}
        unnamed = sizes.keys() - named
        if unnamed:
            lock.renew()  # after the listing, which thus has nothing of a later holder's
        for path in unnamed:
            self._store.delete(path)
        return sum(size for path, size in sizes.items() if path not in unnamed)

    def remove(self, start: int) -> None:
        self._store.delete_folder(self._folder(start))

    def remove_strays(self, lock: ArchiveLock, starts: Collection[int]) -> None:
        """The folders of files that a crash kept from being written."""
        for name in self._store.names(self._root):
            if name.isdecimal() and int(name) not in starts:
                self.keep_only(lock, int(name), ())

    def _folder(self, start: int) -> str:
        return f"{self._root}/{start:015}"


def picture_bytes(row: Example) -> int:
    return sum(file.size for file in pictures_of(row.record))
