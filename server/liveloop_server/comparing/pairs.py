"""Two versions' answers to one prompt, and the one record that they are logged as."""

from dataclasses import dataclass

from liveloop_proto.v1.record_pb2 import Record, VersionSpan


@dataclass(frozen=True)
class Side:
    """One version's answer, as the reply has it."""

    version: int
    finish_reason: str
    text: str | None = None
    reasoning: str | None = None
    media: str | None = None  # in base64
    media_type: str | None = None
    stage_versions: dict[str, int] | None = None


@dataclass(frozen=True)
class Pair:
    sides: list[Side]
    record: Record | None  # None: it is not to be logged
    unpickable: str | None = None  # why a pick could teach nothing


def as_one(first: Record, second: Record) -> Record:
    """Each has one output, which keeps its version as a span. So do those of a workflow's stages."""
    record = Record()
    record.CopyFrom(second)
    record.ClearField("outputs")
    record.ClearField("noise_id")  # or the status would warn of a client that repeats its seed
    for own in (first, second):
        output = record.outputs.add()
        output.CopyFrom(own.outputs[0])
        output.ClearField("spans")
        output.spans.append(VersionSpan(version=own.version))
    for at, stage in enumerate(record.workflow.stages):
        stage.CopyFrom(as_one(first.workflow.stages[at], second.workflow.stages[at]))
    return record
