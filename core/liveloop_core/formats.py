"""The version that every stored message carries."""

from typing import TypeVar

from liveloop_core.errors import UnknownFormat
from liveloop_proto.v1.ledger_pb2 import (
    EpisodeReturns,
    Header,
    OpenEpisode,
    ReadyGroup,
    Reward,
    StepOutcomes,
    UpdateCheckpoint,
)
from liveloop_proto.v1.record_pb2 import ExtrasJob, RecordBatch
from liveloop_proto.v1.version_pb2 import Manifest, Release

FORMAT = 1

Stored = TypeVar(
    "Stored",
    EpisodeReturns,
    ExtrasJob,
    Header,
    Manifest,
    OpenEpisode,
    ReadyGroup,
    RecordBatch,
    Release,
    Reward,
    StepOutcomes,
    UpdateCheckpoint,
)


def encode(message: Stored) -> bytes:
    message.format = FORMAT
    return message.SerializeToString(deterministic=True)


def decode(kind: type[Stored], data: bytes) -> Stored:
    message = kind.FromString(data)
    require_known(kind.__name__, message.format)
    return message


def require_known(what: str, number: int) -> None:
    if number > FORMAT:
        raise UnknownFormat(
            f"{what} is in format {number}, and this release reads up to {FORMAT}: upgrade it"
        )
