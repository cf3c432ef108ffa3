"""The files in the store that a record names. They are found by their type, so any family may have some."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

from google.protobuf.message import Message

from liveloop_core.versions.store import Store
from liveloop_proto.v1.record_pb2 import Finished, Output, Picture, Record
from liveloop_proto.v1.tensor_pb2 import Blob, Tensor

Descriptor = Any  # protobuf has a class of its own for each of its implementations
M = TypeVar("M", bound=Message)


def files_of(record: Record) -> Iterator[str]:
    """Such as its pictures, videos and large tensors, as paths in the store."""
    return (blob.path for blob in found_in(record, Blob) if blob.sha256)


def pictures_of(record: Record) -> list[Blob]:
    """The files that came with its request. They are the record's own messages, and not copies."""
    return [picture.file for picture in found_in(record, Picture)]


def finished_files(output: Output) -> list[Blob]:
    """A finished picture's latent and conditioning, where they are too large to be inline. Likewise."""
    return [blob for own in found_in(output, Finished) for blob in found_in(own, Blob) if blob.sha256]


def picture_paths(record: Record) -> str | None:
    """As the column `media` shows them: a line each."""
    return "\n".join(file.path for file in pictures_of(record)) or None


def has_its_files(store: Store, record: Record) -> bool:
    """Those that it takes to train on it, which can expire before its row of the archive does.

    The picture or video that it gave is not among them. A folder goes as a whole.
    """
    tensors = (tensor.blob for tensor in found_in(record, Tensor))
    needed = [file.path for file in (*pictures_of(record), *tensors) if file.sha256]
    one_of_each = {path.rpartition("/")[0]: path for path in needed}
    return all(map(store.exists, one_of_each.values()))


def media_of(output: Output) -> tuple[Blob, str] | None:
    """The file that was given as the answer, and its media type. None if the answer is no file."""
    name = output.WhichOneof("actions")
    actions = getattr(output, name) if name else None
    media_type = getattr(actions, "media_type", "")
    return (actions.media, media_type) if actions and media_type else None


def found_in(message: Message, wanted: type[M]) -> Iterator[M]:
    if isinstance(message, wanted):
        yield message
    for name in _fields_with(message.DESCRIPTOR, wanted.DESCRIPTOR):
        value = getattr(message, name)
        parts: Iterable[Message]
        if isinstance(value, Message):
            parts = [value] if message.HasField(name) else []
        else:
            parts = value.values() if isinstance(value, Mapping) else value
        for part in parts:
            yield from found_in(part, wanted)


@cache
def _fields_with(kind: Descriptor, wanted: Descriptor) -> list[str]:
    """Only these are looked into, so that a long answer's tokens cost nothing."""
    return [field.name for field in kind.fields if _may_hold(field.message_type, wanted, ())]


def _may_hold(kind: Descriptor | None, wanted: Descriptor, around: tuple[Descriptor, ...]) -> bool:
    if kind is None or kind in around:  # a workflow's record holds records
        return False
    if kind is wanted:
        return True
    return any(_may_hold(field.message_type, wanted, (*around, kind)) for field in kind.fields)
