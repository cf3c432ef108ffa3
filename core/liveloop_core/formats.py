"""The version that every stored message carries."""

from typing import Protocol, Self, TypeVar

from liveloop_core.errors import UnknownFormat

FORMAT = 1
SHARING_FORMAT = 2  # of what may hold a record with `shared`, whose prompt format 1 would take for empty
CHUNKS_FORMAT = 3  # of an archive's file that may name chunks, without which format 2 would write it anew
ARCHIVE_FILE = "archive file"
# Of all others it is FORMAT.
LATEST = {"RecordBatch": SHARING_FORMAT, "ArchivedExample": SHARING_FORMAT, ARCHIVE_FILE: CHUNKS_FORMAT}


class _Versioned(Protocol):
    format: int

    def SerializeToString(self, *, deterministic: bool) -> bytes: ...

    @classmethod
    def FromString(cls, data: bytes, /) -> Self: ...


Stored = TypeVar("Stored", bound=_Versioned)


def encode(message: _Versioned, *, is_sharing: bool = False) -> bytes:
    message.format = SHARING_FORMAT if is_sharing else FORMAT
    return message.SerializeToString(deterministic=True)


def decode(kind: type[Stored], data: bytes) -> Stored:
    message = kind.FromString(data)
    require_known(kind.__name__, message.format, kind.__name__)
    return message


def require_known(what: str, number: int, kind: str = "") -> None:
    latest = LATEST.get(kind, FORMAT)
    if number > latest:
        raise UnknownFormat(
            f"{what} is in format {number}, and this release reads up to {latest}: upgrade it"
        )
