"""The archive's copies of what its rows need from folders that expire: a folder for each of its files.

They are a chat's pictures, and the latent and conditioning of a finished picture or video. A copy is named by
its checksum, so the rows of a file share it, and it goes with the last of them.

Files are copied before their row is written, and removed before it is. So a crash can cost a row that was
about to go its copies, but never leaves a copy whose row has been deleted.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from liveloop_core.archive.columns import Table
from liveloop_core.archive.examples import Example
from liveloop_core.archive.lock import ArchiveLock
from liveloop_core.errors import BadVersion
from liveloop_core.log.files import finished_files, media_of, pictures_of
from liveloop_core.versions.store import Store
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_proto.v1.tensor_pb2 import Blob

_PNG = ".png"


class Copies:
    """Under the archive's lock. `start` names a file. Raises OSError if the store fails."""

    def __init__(self, store: Store, instance: str) -> None:
        self._store = store
        self._root = f"{instance}/archive-pictures"

    def with_copies(self, lock: ArchiveLock, start: int, rows: Sequence[Example]) -> list[Example]:
        """A file that is gone already leaves its row readable, but not to be trained on."""
        if not any(row.files_to_keep for row in rows):
            return list(rows)
        folder = self._folder(start)
        held = {_checksum(name): f"{folder}/{name}" for name in self._store.names(folder)}

        def missing() -> Iterator[tuple[str, bytes]]:
            for row in rows:
                for file in row.files_to_keep:
                    if file.sha256 not in held:
                        with suppress(BadVersion):
                            data = self._store.get(file)
                            held[file.sha256] = f"{folder}/{file.sha256}{_suffix(row, file)}"
                            yield held[file.sha256], data

        lock.replace_each(missing())
        return [_naming(row, held) for row in rows]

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

    def starts(self) -> list[int]:
        """Of the files that have a folder, or were about to."""
        return [int(name) for name in self._store.names(self._root) if name.isdecimal()]

    def added_bytes(self, start: int, table: Table, rows: Iterable[Example]) -> Iterator[int]:
        """What each adds to the folder of a file that has this table, and the rows before it."""
        folder = self._folder(start)
        held = {_checksum(path) for path in named_in(table) if path.startswith(folder)}
        for row in rows:
            new = {file.sha256: file.size for file in row.files_to_keep if file.sha256 not in held}
            held.update(new)
            yield sum(new.values())

    def _folder(self, start: int) -> str:
        return f"{self._root}/{start:015}"


def named_in(table: Table) -> set[str]:
    """The paths that its rows name, of copies or not."""
    pictures = (path for paths in table["media"].drop_null().to_pylist() for path in paths.splitlines())
    tensors = (path for paths in table["tensors"].drop_null().to_pylist() for path in paths)
    return {*pictures, *tensors}


def _checksum(path: str) -> str:
    return path.rpartition("/")[2].removesuffix(_PNG)


def _suffix(row: Example, file: Blob) -> str:
    """The latent of a model that works in pixels is the picture that it made."""
    pictures = [*pictures_of(row.record), *_made(row.record.outputs[row.choice])]
    return _PNG if any(own.sha256 == file.sha256 for own in pictures) else ""


def _made(output: Output) -> list[Blob]:
    media = media_of(output)
    return [media[0]] if media else []


def _naming(row: Example, held: dict[str, str]) -> Example:
    """With the paths of the copies, which are given by checksum."""
    if not row.files_to_keep:
        return row
    record = Record()
    record.CopyFrom(row.record)
    output = record.outputs[row.choice]
    needed = [*pictures_of(record), *finished_files(output)]
    needed += [made for made in _made(output) if any(file.sha256 == made.sha256 for file in needed)]
    for file in needed:
        file.path = held.get(file.sha256, file.path)
    return replace(row, record=record)
