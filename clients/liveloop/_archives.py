"""Files in transit, and a folder of weights as a tar. No more than a chunk is ever in memory."""

import io
import os
import shutil
import tarfile
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from liveloop._types import LiveloopError

CHUNK_BYTES = 1 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)


class Archive:
    """The weights in `folder`, as a tar whose size is known before it is read."""

    media_type = "application/x-tar"

    def __init__(self, folder: Path, given_up: threading.Event) -> None:
        self._given_up = given_up
        try:
            self._sizes = {path: path.stat().st_size for path in _weights_in(folder)}
        except OSError as error:
            raise LiveloopError(f"cannot read {error.filename}: {error.strerror}") from None
        self.size = len(_END) + sum(
            len(_header(path, size)) + size + len(_padding(size)) for path, size in self._sizes.items()
        )

    def __iter__(self) -> Iterator[bytes]:
        for path, size in self._sizes.items():
            yield _header(path, size)
            yield from _until(self._given_up, _content(path, size))
            yield _padding(size)
        yield _END


class OneFile:
    media_type = "application/octet-stream"

    def __init__(self, path: Path, given_up: threading.Event) -> None:
        self._path = path
        self._given_up = given_up
        if not path.is_file():
            raise LiveloopError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        self.size = path.stat().st_size

    def __iter__(self) -> Iterator[bytes]:
        return _until(self._given_up, _content(self._path, self.size))


Upload = Archive | OneFile


def _weights_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
    elif weights := sorted(path for path in folder.glob("*.safetensors") if not path.is_dir()):
        return [*filter(os.path.lexists, [folder / "adapter_config.json", folder / "config.json"]), *weights]
    else:
        problem = "has no *.safetensors file"
    raise LiveloopError(
        f"{folder} {problem}: give a folder with a PEFT adapter or a checkpoint in safetensors. "
        "Pickles, such as .bin and .pt files, are never loaded"
    )


def _header(path: Path, size: int) -> bytes:
    member = tarfile.TarInfo(path.name)
    member.size = size
    return member.tobuf(tarfile.PAX_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _content(path: Path, size: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while size and (chunk := file.read(min(size, CHUNK_BYTES))):
                size -= len(chunk)
                yield chunk
            if size or file.read(1):
                raise LiveloopError(f"{path} changed while it was being sent")
    except OSError as error:
        raise LiveloopError(f"cannot read {path}: {error.strerror}") from None


def _until(given_up: threading.Event, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if given_up.is_set():
            raise LiveloopError("the transfer was cancelled")
        yield chunk


def unpack(chunks: Iterable[bytes], folder: Path, given_up: threading.Event) -> list[Path]:
    """`chunks` is first read once `folder` has proved usable. A failure leaves the folder as it was."""
    made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        if folder not in made and (not folder.is_dir() or any(folder.iterdir())):
            raise LiveloopError(f"{folder} is not an empty folder: give a new or empty one")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            _extract(_until(given_up, chunks), Path(scratch))
            return [path.rename(folder / path.name) for path in sorted(Path(scratch).iterdir())]
    except BaseException as error:
        for path in made:
            with suppress(OSError):
                path.rmdir()
        if isinstance(error, OSError):
            raise LiveloopError(f"cannot write to {folder}: {error.strerror}") from None
        raise


def save(chunks: Iterable[bytes], path: Path, given_up: threading.Event) -> Path:
    """As a new file that only its owner can read. A failure leaves none."""
    if os.path.lexists(path):
        raise LiveloopError(f"{path} exists: name a new file")
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            (partial := Path(scratch) / path.name).touch(0o600)
            with partial.open("wb") as file:
                file.writelines(_until(given_up, chunks))
            return partial.rename(path)
    except OSError as error:
        raise LiveloopError(f"cannot write {path}: {error.strerror}") from None


def _extract(chunks: Iterator[bytes], folder: Path) -> None:
    try:
        with tarfile.open(fileobj=_Reader(chunks), mode="r|") as archive:
            for member in archive:
                is_flat = member.name == Path(member.name).name and member.name not in ("", "..")
                if not (is_flat and member.isreg() and (source := archive.extractfile(member))):
                    raise LiveloopError(f"the server sent {member.name!r:.200}, which is not a plain file")
                with (folder / member.name).open("xb") as file:
                    shutil.copyfileobj(source, file)
    except tarfile.TarError as error:
        raise LiveloopError(f"the server sent a broken archive: {error}") from None
    for _ in chunks:  # a transport reports a failure only at its end
        pass


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
