"""The version that every stored message carries."""

from collections.abc import Iterable
from typing import Protocol, Self, TypeVar

from liveloop_core.errors import UnknownFormat
from liveloop_core.log.files import found_in
from liveloop_core.log.steps import has_column
from liveloop_proto.v1.archive_pb2 import ArchiveChange, ArchivedExample
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadyGroup
from liveloop_proto.v1.record_pb2 import DenoisingStep, Finished, Record, RecordBatch
from liveloop_proto.v1.version_pb2 import Manifest

FORMAT = 1
SHARING_FORMAT = 2  # of what may hold a record with `shared`, whose prompt format 1 would take for empty
CHUNKS_FORMAT = 3  # of an archive's file that may name chunks, without which format 2 would write it anew
STEPS_FILE_FORMAT = 4  # of an archive's file that holds steps
TENSORS_FILE_FORMAT = 5  # of one with the column `tensors`, whose files format 4 would remove as nobody's
ARCHIVE_FILE = "archive file"
# Of what holds steps with the column `fallback`, which may name pieces and have features of their own, and of
# a version that says its spaces. An earlier release would drop them as another policy's.
_STEPS_FORMATS = {
    "RecordBatch": 3,
    "ArchivedExample": 3,
    "ArchiveChange": 2,
    "ReadyGroup": 2,
    "OpenEpisode": 2,
    "Manifest": 2,
}
# Of what holds a `Finished`, which an earlier release would drop as invalid, and whose files its deletions
# would miss. And of a step with `mixing` or nested arguments, which it would replay wrongly.
_DIFFUSION_FORMATS = {"RecordBatch": 4, "ArchivedExample": 4, "ArchiveChange": 3, "ReadyGroup": 3}
# Of all others it is FORMAT.
LATEST = _STEPS_FORMATS | _DIFFUSION_FORMATS | {ARCHIVE_FILE: TENSORS_FILE_FORMAT}

QUANTIZATION = "quantization"  # among the hashes of a base, only if that is rounded

_MARK = "fallback"
_NESTING_MARKS = ('"$tensor"', '"$tuple"')


class _Versioned(Protocol):
    format: int

    def SerializeToString(self, *, deterministic: bool) -> bytes: ...

    @classmethod
    def FromString(cls, data: bytes, /) -> Self: ...


Stored = TypeVar("Stored", bound=_Versioned)


def encode(message: _Versioned, *, is_sharing: bool = False) -> bytes:
    message.format = max(format_of(message), SHARING_FORMAT if is_sharing else FORMAT)
    return message.SerializeToString(deterministic=True)


def format_of(message: _Versioned) -> int:
    """The lowest that can hold it, so that an earlier release refuses only what it would misread."""
    if any(map(_has_new_diffusion, _records_in(message))):
        return _DIFFUSION_FORMATS[type(message).__name__]
    match message:
        case RecordBatch():
            is_new = any(has_column(record, _MARK) for record in message.records)
        case ArchivedExample():
            is_new = has_column(message.record, _MARK)
        case ArchiveChange():
            is_new = has_column(message.example.record, _MARK)
        case ReadyGroup():
            is_new = _MARK.encode() in message.segment.columns
        case OpenEpisode():
            is_new = _MARK.encode() in message.columns
        case Manifest():
            is_new = bool(message.base.spaces)
        case _:
            is_new = False
    return _STEPS_FORMATS[type(message).__name__] if is_new else FORMAT


def _records_in(message: _Versioned) -> Iterable[Record]:
    match message:
        case RecordBatch() | ReadyGroup():
            return message.records
        case ArchivedExample():
            return [message.record]
        case ArchiveChange():
            return [message.example.record]
        case _:
            return []


def _has_new_diffusion(record: Record) -> bool:
    if record.HasField("workflow"):
        return any(map(_has_new_diffusion, record.workflow.stages))
    if not record.HasField("diffusion"):  # which spares other records the search
        return False
    return bool(list(found_in(record, Finished))) or any(map(_is_new_step, found_in(record, DenoisingStep)))


def _is_new_step(step: DenoisingStep) -> bool:
    is_nested = any(mark in call.others for call in step.calls for mark in _NESTING_MARKS)
    return is_nested or step.HasField("mixing")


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
