"""The values of a step's fields, as JSON has them."""

import binascii
import math
from array import array
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from liveloop_server.control.fields import Field, Fields, Key

_MAX_AXES = 16

Shape = tuple[int, ...]


class Values(NamedTuple):
    dtype: str
    shape: Shape
    data: bytes | list[Any]  # a list for categories
    missing: bytes = b""  # a byte for each element, if any is null


def leaves(values: dict[str, Any], place: Key, fields: Fields) -> Iterator[tuple[Key, Any]]:
    """What does not have its space's structure is given whole, under a key that is no field's."""
    for name, value in values.items():
        key = (*place, name)
        if value is None:
            continue
        if key not in fields.branches or (key in fields.renamed and _is_bytes(value)):
            yield key, value
        elif key in fields.tuples:
            if isinstance(value, list) and len(value) == fields.tuples[key]:
                yield from leaves({str(at): part for at, part in enumerate(value)}, key, fields)
            else:
                yield key, value
        elif isinstance(value, dict):
            yield from leaves(value, key, fields)
        elif key == ("candidates",) and _is_table(value, fields):
            given = (feature for row in value for feature, cell in row.items() if cell is not None)
            for feature in dict.fromkeys(given):
                yield (*key, feature), [row.get(feature) for row in value]
        else:
            yield key, value


def _is_table(value: Any, fields: Fields) -> bool:
    most = fields[fields.under("candidates")[0]].shape[0]
    return isinstance(value, list) and 0 < len(value) <= most and all(isinstance(row, dict) for row in value)


def read_values(value: Any, field: Field) -> Values | None:
    """None unless it is one value, or even lists of them."""
    shape: list[int] = []
    items = [value]
    while items and len(shape) < _MAX_AXES:
        first = items[0] if items[0] is not None else next((item for item in items if item is not None), None)
        if not isinstance(first, list):
            break
        size = len(first)
        if not all(isinstance(item, list) and len(item) == size for item in items):
            evened = _evened(items, field, len(shape))
            if evened is None:
                return None
            items = evened
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
    if field.kind == "category":
        return None if any(isinstance(item, list) for item in items) else Values("O", tuple(shape), items)
    if items and isinstance(items[0], dict):
        return _bytes(items, tuple(shape))
    try:
        return Values("d", tuple(shape), array("d", items).tobytes())
    except OverflowError:
        return None
    except TypeError:
        return _with_nulls(items, tuple(shape))


def _evened(items: list[Any], field: Field, axis: int) -> list[list[Any]] | None:
    """A null in place of a list is a list of nulls, and the candidates' lists of categories may differ."""
    if axis >= len(field.shape) or len(items) > math.prod(field.shape[:axis]):
        return None
    if not all(item is None or isinstance(item, list) for item in items):
        return None
    sizes = {len(item) for item in items if item is not None}
    if max(sizes) > field.shape[axis] or (len(sizes) > 1 and not field.is_list):
        return None
    return [(item or []) + [None] * (max(sizes) - len(item or [])) for item in items]


def _with_nulls(items: list[Any], shape: Shape) -> Values | None:
    try:
        numbers = array("d", [0 if item is None else item for item in items])
    except (TypeError, OverflowError):
        return None
    return Values("d", shape, numbers.tobytes(), bytes(item is None for item in items))


def _is_bytes(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"uint8", "shape"}


def _bytes(items: list[Any], shape: Shape) -> Values | None:
    """From objects `{"uint8": base64, "shape": [...]}`."""
    inner = items[0].get("shape")
    if not isinstance(inner, list) or len(inner) > _MAX_AXES:
        return None
    if not all(type(size) is int and size > 0 for size in inner):
        return None
    parts = []
    for item in items:
        if not _is_bytes(item) or item["shape"] != inner:
            return None
        try:
            parts.append(binascii.a2b_base64(item["uint8"], strict_mode=True))
        except (TypeError, ValueError):
            return None
        if len(parts[-1]) != math.prod(inner):
            return None
    return Values("u1", (*shape, *inner), b"".join(parts))
