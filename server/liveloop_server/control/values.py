"""From the values that a caller sent for a field to those that a row holds."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from liveloop_policies.control.flat import category_hash
from liveloop_server.control.fields import MAX_LABEL, Field, Key

Positions = npt.NDArray[np.intp]
Flags = npt.NDArray[np.bool_]

_EXACT = 2**53  # a larger float may be another id than was meant
_BAD = -1


class Part(NamedTuple):
    """One field of some steps."""

    key: Key
    at: Positions
    values: npt.NDArray[Any] | None  # a row for each step, of numbers or objects; None where they are uneven
    missing: Flags | None = None  # shaped like the values

    def in_place(self, place: int) -> "Part":
        """Of a Tuple, for the steps that give it. A null beside a list has come as a list of nulls."""
        assert self.values is not None
        key = (*self.key, str(place))
        if self.missing is None or not self.values.size:
            return Part(key, self.at, self.values[:, place])
        is_given = ~self.missing[:, place].reshape(len(self.at), -1).all(1)
        return Part(key, self.at[is_given], self.values[is_given, place], self.missing[is_given, place])


def stored(part: Part, field: Field) -> tuple[npt.NDArray[Any], Flags]:
    """The values, shaped as they came, and whether each step's are good. Bad ones become 0."""
    values, missing = part.values, part.missing
    assert values is not None
    if field.kind == "picture" and values.dtype == np.uint8 and missing is None:
        return values, np.ones(len(values), bool)
    held: npt.NDArray[Any]
    if field.kind == "category":
        held = _hashes(values)
        is_good = held != _BAD
    elif values.dtype == object:
        held = np.zeros(values.shape)
        is_good = np.zeros(values.shape, bool)
    else:
        with np.errstate(invalid="ignore"):
            held = values.astype(np.float64)
            is_good = (held >= field.low) & (held <= field.high)
            if field.kind != "numbers":
                is_good &= held == np.floor(held)
                held -= field.low
    if missing is not None:
        is_good[missing] = field.takes_null
        held[missing] = np.nan if field.kind == "numbers" else 0
    if is_good.all():
        return held, np.ones(len(values), bool)
    held[~is_good] = 0
    return held, is_good.reshape(len(values), -1).all(1)


def _hashes(values: npt.NDArray[Any]) -> npt.NDArray[np.float32]:
    return np.array(list(map(_hash, values.ravel().tolist())), np.float32).reshape(values.shape)


def _hash(value: object) -> int:
    if value is None or value == "":
        return 0
    if isinstance(value, str):
        return category_hash(value) if len(value) <= MAX_LABEL else _BAD
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT:
        return category_hash(int(value))
    return category_hash(int(value)) if isinstance(value, int) and value.bit_length() <= 256 else _BAD
