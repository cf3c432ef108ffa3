"""The store: immutable files in a folder, or anywhere that fsspec reaches."""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.units import now_ms
from liveloop_proto.v1.tensor_pb2 import Blob


class Store:
    def __init__(self, location: str) -> None:
        try:
            self._files, root = fsspec.core.url_to_fs(location, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise ConfigError(f"cannot use the store {location!r}: {error}") from None
        self._root = root.rstrip("/")

    def put(self, folder: str, data: bytes, suffix: str) -> Blob:
        """Under a new name, so that no writer can overwrite or collect another's file."""
        digest = hashlib.sha256(data).hexdigest()
        blob = Blob(
            path=f"{folder}/{now_ms()}-{uuid.uuid4().hex[:12]}{suffix}", sha256=digest, size=len(data)
        )
        self.write(blob.path, data)
        return blob

    def get(self, blob: Blob) -> bytes:
        try:
            data = self.read(blob.path)
        except FileNotFoundError:
            raise BadVersion(f"{blob.path} is missing from the store") from None
        if len(data) != blob.size:
            raise BadVersion(f"{blob.path} is truncated or corrupt: {len(data)} bytes, not {blob.size}")
        if hashlib.sha256(data).hexdigest() != blob.sha256:
            raise BadVersion(f"{blob.path} is corrupt: its checksum does not match")
        return data

    def read(self, path: str) -> bytes:
        data: bytes = self._files.cat_file(self._locate(path))
        return data

    def write(self, path: str, data: bytes, *, durably: bool = True) -> None:
        """Readers see the whole file or none of it; but unless written `durably`, not after a power cut."""
        if durably and isinstance(self._files, LocalFileSystem):
            _write_durably(Path(self._locate(path)), data)
        elif isinstance(self._files, LocalFileSystem):
            _write_whole(Path(self._locate(path)), data, flush=False)
        else:
            self._files.pipe_file(self._locate(path), data)

    def exists(self, path: str) -> bool:
        return bool(self._files.exists(self._locate(path)))

    def names(self, folder: str) -> list[str]:
        try:
            return [path.rpartition("/")[2] for path in self._files.ls(self._locate(folder), detail=False)]
        except FileNotFoundError:
            return []

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._locate(path))

    def size_of_folder(self, folder: str) -> int:
        try:
            return sum(file["size"] for file in self._files.ls(self._locate(folder), detail=True))
        except FileNotFoundError:
            return 0

    def delete_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm(self._locate(folder), recursive=True)

    def _locate(self, path: str) -> str:
        if ".." in path.split("/"):
            raise BadVersion(f"{path!r} points outside the store")
        return f"{self._root}/{path}"


def _write_whole(path: Path, data: bytes, flush: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{now_ms()}-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            if flush:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_durably(path: Path, data: bytes) -> None:
    _write_whole(path, data, flush=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
