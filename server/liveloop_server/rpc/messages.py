"""Between protobuf messages and the JSON that the service checks and answers in."""

import json
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from pydantic_core import from_json

from liveloop_core.errors import InvalidRequest
from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_server.metadata import Metadata

Json = dict[str, Any]
M = TypeVar("M", bound=Message)

CHUNK_BYTES = 1 << 20  # of a file in a stream
_AS_TEXT = "_json"


def read(message: Message, place: str = "") -> Json:
    """The fields that are set. Unlike protobuf's own JSON, this keeps 64-bit integers and NaN as numbers."""
    fields = {}
    for field, value in message.ListFields():
        param = f"{place}{field.name}"
        if field.message_type and field.message_type.GetOptions().map_entry:
            value = {str(key): item for key, item in value.items()}
        elif isinstance(value, Message | str | bytes | int | float):
            value = _read_one(field, value, param)
        else:
            value = [_read_one(field, item, f"{param}.{at}") for at, item in enumerate(value)]
        fields[field.name.removesuffix(_AS_TEXT)] = value
    return fields


def read_with_metadata(message: pb.ChatRequest | pb.CompletionRequest | pb.MediaRequest) -> Json:
    fields = read(message)
    if message.metadata.episode_end == pb.RequestMetadata.TERMINATED:
        fields["metadata"]["episode_end"] = "true"
    if message.metadata.extra_json:
        fields["metadata"] |= _own_keys(fields["metadata"].pop("extra"))
    return fields


def _own_keys(extra: object) -> Json:
    param = "metadata.extra_json"
    if not isinstance(extra, dict):
        raise InvalidRequest(f"{param} must be a JSON object", param=param)
    if taken := sorted(extra.keys() & Metadata.model_fields.keys()):
        raise InvalidRequest(f"{param} may not hold {taken[0]}, which has a field of its own", param=param)
    return extra


def _read_one(field: FieldDescriptor, value: Any, param: str) -> Any:
    if isinstance(value, Message):
        return read(value, f"{param}.")
    if field.enum_type:
        if value not in field.enum_type.values_by_number:
            raise InvalidRequest(f"{param} has no value {value}", param=param)
        return field.enum_type.values_by_number[value].name.lower() if value else None
    if field.name.endswith(_AS_TEXT):
        try:
            return from_json(value)
        except ValueError as error:
            raise InvalidRequest(
                f"{param} is not valid JSON: {error}", param=param, code="invalid_json"
            ) from None
    return value


def write(kind: type[M], data: Json) -> M:
    return ParseDict(_with_texts(data, kind.DESCRIPTOR), kind(), ignore_unknown_fields=True)


def _with_texts(data: Any, descriptor: Any) -> Any:
    """`data` with what a message holds as JSON text encoded."""
    if isinstance(data, list):
        return [_with_texts(item, descriptor) for item in data]
    fields = dict(data)
    for name, value in data.items():
        if value is not None and name + _AS_TEXT in descriptor.fields_by_name:
            fields[name + _AS_TEXT] = json.dumps(value)
        elif value and (field := descriptor.fields_by_name.get(name)) and field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            fields[name] = value if is_map else _with_texts(value, field.message_type)
    return fields
