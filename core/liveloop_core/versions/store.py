"""The store: immutable files in a folder, or anywhere that fsspec reaches."""

import hashlib
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.redaction import conceal, redact
from liveloop_core.units import now_ms
from liveloop_proto.v1.tensor_pb2 import Blob

_S3_SCHEMES = ("s3://", "s3a://")
_S3_CLIENT = {
    "connect_timeout": 3,
    "read_timeout": 15,
    "retries": {"mode": "standard", "total_max_attempts": 3},
}
_S3_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# botocore has no time-out for a peer that stops taking a body, so a write as a whole gets one.
_WRITE_SECONDS = 60.0
_SLOWEST_BYTES_PER_SECOND = 1 << 20


class Listed(NamedTuple):
    name: str
    size: int
    stamp: str  # changes when the file is replaced


class Store:
    """Whatever fails in it raises OSError, with no credentials in the message."""

    def __init__(self, location: str) -> None:
        self._is_s3 = location.startswith(_S3_SCHEMES)
        self.location = location  # which may hold credentials
        self.name = redact(location)
        options = _s3_options(location) if self._is_s3 else {}
        try:
            self._files, root = fsspec.core.url_to_fs(location, use_listings_cache=False, **options)
        except (ValueError, ImportError) as error:
            is_missing = self._is_s3 and isinstance(error, ImportError)
            reason = "it needs s3fs: install liveloop[s3]" if is_missing else redact(str(error))
            raise ConfigError(f"cannot use the store {self.name!r}: {reason}") from None
        if self._is_s3:
            self._files.retries = 1  # s3fs would multiply botocore's tries by up to 25
        self._root = root.rstrip("/")
        self.fences: list[Callable[[str], None]] = []  # each raises NotOwner unless a path may be changed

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
        data: bytes = self._call("cat_file", path)
        return data

    def read_end(self, path: str, size: int) -> bytes:
        """Its last bytes, or all of a shorter file."""
        data: bytes = self._call("cat_file", path, start=-size)
        return data

    def write(self, path: str, data: bytes, *, durably: bool = True) -> None:
        """Readers see the whole file or none of it; but unless written `durably`, not after a power cut."""
        self.require_owned(path)
        self.write_unfenced(path, data, durably=durably)

    def write_unfenced(self, path: str, data: bytes, *, durably: bool) -> None:
        """Only for a name that no other deployment can have."""
        if durably and isinstance(self._files, LocalFileSystem):
            _write_durably(Path(self._locate(path)), data)
        elif isinstance(self._files, LocalFileSystem):
            _write_whole(Path(self._locate(path)), data, flush=False)
        else:
            limit = {"timeout": _WRITE_SECONDS + len(data) / _SLOWEST_BYTES_PER_SECOND} if self._is_s3 else {}
            self._call("pipe_file", path, data, **limit)

    def move(self, source: str, path: str) -> None:
        """Readers of `path` see the file that was there, or the whole of the new one."""
        self.require_owned(path)
        if isinstance(self._files, LocalFileSystem):
            _move_durably(Path(self._locate(source)), Path(self._locate(path)))
        else:
            self._call("cp_file", source, self._locate(path))
            self.delete(source)

    def exists(self, path: str) -> bool:
        return bool(self._call("exists", path))

    def names(self, folder: str) -> list[str]:
        try:
            return [path.rpartition("/")[2] for path in self._call("ls", folder, detail=False)]
        except FileNotFoundError:
            return []

    def files(self, folder: str) -> list[Listed]:
        try:
            return [_listed(details) for details in self._call("ls", folder, detail=True)]
        except FileNotFoundError:
            return []

    def delete(self, path: str) -> None:
        self.require_owned(path)
        with suppress(FileNotFoundError):
            self._call("rm_file", path)

    def size_of_folder(self, folder: str) -> int:
        return sum(file.size for file in self.files(folder))

    def delete_folder(self, folder: str) -> None:
        self.require_owned(folder)
        with suppress(FileNotFoundError):
            self._call("rm", folder, recursive=True)

    def require_owned(self, path: str) -> None:
        for fence in tuple(self.fences):  # another thread may remove one
            fence(path)

    def _call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        located = self._locate(path)
        try:
            return getattr(self._files, method)(located, *arguments, **options)
        except Exception as error:  # those of botocore and aiohttp have no common base
            if isinstance(self._files, LocalFileSystem):
                raise
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(f"{path} in {self.name}: {redact(str(error)) or type(error).__name__}") from None

    def _locate(self, path: str) -> str:
        if ".." in path.split("/"):
            raise BadVersion(f"{path!r} points outside the store")
        return f"{self._root}/{path}"


def _listed(details: dict[str, Any]) -> Listed:
    stamp = " ".join(str(details.get(name)) for name in ("size", "ETag", "ino", "mtime", "created"))
    return Listed(details["name"].rpartition("/")[2], details["size"], stamp)


def _s3_options(location: str) -> dict[str, Any]:
    bucket = location.split("/")[2]
    if not re.fullmatch(r"[\w.-]+", bucket) or "?" in location:
        raise ConfigError(
            "an S3 store is s3://BUCKET/PREFIX, with credentials and an endpoint in the AWS_ variables"
        )
    conceal(*(os.environ.get(name, "") for name in _S3_SECRETS))
    given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"config_kwargs": _S3_CLIENT | given, "skip_instance_cache": True}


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
    _sync_folder(path.parent)


def _move_durably(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    source.replace(path)
    _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
