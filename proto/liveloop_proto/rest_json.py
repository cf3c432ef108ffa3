"""A message as the JSON that the REST API has in its place. The server and the client both read with this."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

Json = dict[str, Any]

JSON_SUFFIX = "_json"  # of a field that holds JSON as text. REST's name for it has none

# Protobuf's own JSON spells these as strings: 64-bit integers, NaN and the infinities, and bytes.
_FROM_STRING: dict[int, Callable[[str], Any]] = {
    FieldDescriptor.TYPE_INT64: int,
    FieldDescriptor.TYPE_UINT64: int,
    FieldDescriptor.TYPE_DOUBLE: float,
    FieldDescriptor.TYPE_BYTES: base64.b64decode,
}
# These need no change, which saves a second pass over a long list of token ids.
_PLAIN = (FieldDescriptor.TYPE_INT32, FieldDescriptor.TYPE_UINT32)


@dataclass(frozen=True, kw_only=True)
class Reader:
    """Both functions also get the field's path for their errors, such as `metadata.extra_json`."""

    parse_json: Callable[[str, str], Any]
    unknown_enum: Callable[[int, str], Any]
    with_unset: bool  # whether a field that is not set appears too: as None, or else as its type's zero

    def read(self, message: Message) -> Json:
        # An upload is kept out of base64, which for 8 MiB would stall a server's every stream by 50 ms.
        given = {field.name: value for field, value in message.ListFields()}
        uploads = {name: value for name, value in given.items() if isinstance(value, bytes)}
        if uploads:
            message = type(message)(**{name: value for name, value in given.items() if name not in uploads})
        printed = MessageToDict(
            message, preserving_proto_field_name=True, always_print_fields_with_no_presence=self.with_unset
        )
        return self._fields(message.DESCRIPTOR, printed | uploads, "")

    def _fields(self, descriptor: Any, printed: Json, place: str) -> Json:
        return {
            field.name.removesuffix(JSON_SUFFIX): self._value(
                field, printed.get(field.name), place + field.name
            )
            for field in descriptor.fields
            if self.with_unset or field.name in printed
        }

    def _value(self, field: Any, value: Any, path: str) -> Any:
        if value is None or field.type in _PLAIN:
            return value
        if isinstance(value, list):
            return [self._value(field, item, f"{path}.{at}") for at, item in enumerate(value)]
        if isinstance(value, dict):
            if not is_map(field):
                return self._fields(field.message_type, value, f"{path}.")
            item_field = field.message_type.fields_by_name["value"]
            # Sorted, since a map's own order differs from one process to the next.
            return {key: self._value(item_field, value[key], f"{path}.{key}") for key in sorted(value)}
        if field.enum_type:
            return value.lower() if isinstance(value, str) else self.unknown_enum(value, path)
        if field.name.endswith(JSON_SUFFIX):
            return self.parse_json(value, path)
        if isinstance(value, str) and field.type in _FROM_STRING:
            return _FROM_STRING[field.type](value)
        return value


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)
