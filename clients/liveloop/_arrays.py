"""A step's values as the bytes of tensors, without NumPy."""

from array import array
from itertools import chain
from typing import Any, NamedTuple

_NAMES = {"|b1": "BOOL", "|u1": "U8", "<i4": "I32", "<i8": "I64", "<f4": "F32", "<f8": "F64"}
_MAX_AXES = 16


class Packed(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes = b""
    strings: tuple[str, ...] = ()
    missing: bytes = b""  # a byte for each element, if any is None


UNEVEN = Packed("", ())


def pack(value: Any, is_feature: bool = False) -> Packed:
    """UNEVEN unless it is a number or a string, or even lists of either.

    A feature of the candidates is never a Tuple, so it may mix strings with ids, in lists of any length.
    """
    if isinstance(value, float):
        return Packed("F64", (), array("d", (value,)).tobytes())
    if isinstance(value, int) and abs(value) < 2**63:
        return Packed("I64", (), array("q", (value,)).tobytes())
    if name := dtype_of(value):
        return Packed(name, tuple(value.shape), value.tobytes())
    if isinstance(value, list | tuple) and any(getattr(item, "ndim", 0) > 1 for item in value):
        # Pictures, which would be slow as lists of numbers.
        forms = {(dtype_of(item), getattr(item, "shape", ())) for item in value}
        name, inner = forms.pop()
        if name and not forms:
            return Packed(name, (len(value), *inner), b"".join(item.tobytes() for item in value))
        if not is_feature and len({getattr(item, "shape", ()) for item in value}) > 1:
            return UNEVEN
    shape: list[int] = []
    items = [value]
    is_padded = False
    while items and len(shape) < _MAX_AXES:
        items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
        if not isinstance(next((item for item in items if item is not None), None), list | tuple):
            break
        if not all(item is None or isinstance(item, list | tuple) for item in items):
            return UNEVEN
        sizes = {len(item) for item in items if item is not None}
        is_padded |= len(sizes) > 1
        shape.append(max(sizes))
        if len(sizes) > 1 or None in items:
            items = [[*(item or ()), *[None] * (shape[-1] - len(item or ()))] for item in items]
        items = list(chain.from_iterable(items))
    if is_padded:  # only categories can be filled up, and as strings they are refused for any other field
        return _as_strings(items, tuple(shape), with_ids=True) if is_feature else UNEVEN
    return _as_numbers(items, tuple(shape)) or _as_strings(items, tuple(shape), is_feature)


def dtype_of(value: Any) -> str | None:
    """None unless its bytes can be sent. Those of a masked array have a fill value in every gap."""
    return None if hasattr(value, "mask") else _NAMES.get(getattr(getattr(value, "dtype", None), "str", ""))


def _as_numbers(items: list[Any], shape: tuple[int, ...]) -> Packed | None:
    """Whole numbers stay whole, since a float cannot hold every id."""
    missing = b""
    if None in items:
        missing = bytes(item is None for item in items)
        items = [0 if item is None else item for item in items]
    for name, code in (("I64", "q"), ("F64", "d")):
        try:
            return Packed(name, shape, array(code, items).tobytes(), missing=missing)
        except TypeError:
            continue
        except OverflowError:
            break
    return None


def _as_strings(items: list[Any], shape: tuple[int, ...], with_ids: bool) -> Packed:
    with_ids = with_ids or not any(isinstance(item, str) for item in items)  # ids too large for 64 bits
    strings = []
    for item in items:
        if item is None or isinstance(item, str):
            strings.append(item or "")
        elif with_ids and isinstance(item, int) and item.bit_length() <= 256:
            strings.append(str(int(item)))
        else:
            return UNEVEN
    missing = bytes(item is None for item in items) if None in items else b""
    return Packed("STRING", shape, strings=tuple(strings), missing=missing)
