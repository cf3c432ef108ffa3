"""What both clients do with a transport: choose one, try it again, and move files through it."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path

from liveloop._archives import Archive, save, unpack
from liveloop._transport import AsyncTransport, Call, Target, Transport
from liveloop._types import Json, LiveloopError
from liveloop._wire import call

# Only rewards are sent again, since only they are safe to repeat.
RETRY_PAUSES = (0.2, 1.0, 2.0)
PASSING = (None, 429, 502, 503, 504)


def connect(target: Target) -> Transport:
    """Each transport is imported only when it is chosen, since either takes longer than all the rest."""
    if not target.is_grpc:
        from liveloop._rest import Rest

        return Rest(target)
    with _needing_grpc():
        from liveloop._grpc import Grpc
    return Grpc(target)


def connect_async(target: Target) -> AsyncTransport:
    if not target.is_grpc:
        from liveloop._rest import AsyncRest

        return AsyncRest(target)
    with _needing_grpc():
        from liveloop._grpc import AsyncGrpc
    return AsyncGrpc(target)


@contextmanager
def _needing_grpc() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise LiveloopError(f"a grpc:// URL needs {error.name}: install liveloop[grpc]") from None


def upload_version(transport: Transport, given_up: threading.Event, policy: str, folder: Path) -> Json:
    return transport.upload(call("ImportVersion", policy=policy), Archive(folder, given_up))


def download_version(
    transport: Transport,
    given_up: threading.Event,
    policy: str,
    version: int,
    folder: Path,
    merged: bool,
    onnx: bool,
) -> list[Path]:
    request = call("ExportVersion", policy=policy, version=version, merged=merged, onnx=onnx)
    with closing(transport.download(request)) as chunks:
        return unpack(chunks, folder, given_up)


def download_log(
    transport: Transport,
    given_up: threading.Event,
    policy: str,
    file: Path,
    since_ms: int | None,
    until_ms: int | None,
    user: str | None,
) -> Path:
    if (kind := file.suffix.lower()[1:]) not in ("jsonl", "parquet"):
        raise LiveloopError(f"the name of {file} must end in .jsonl or .parquet")
    request = call("ExportLog", policy=policy, format=kind, since_ms=since_ms, until_ms=until_ms, user=user)
    with closing(transport.download(request)) as chunks:
        return save(chunks, file, given_up)


def download_bytes(transport: Transport, given_up: threading.Event, request: Call) -> bytes:
    with closing(transport.download(request)) as chunks:
        return b"".join(takewhile(lambda _: not given_up.is_set(), chunks))
