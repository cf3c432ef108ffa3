"""The flat form of a Gymnasium space: a float32 for each number, choice and category; pictures as bytes."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Text, Tuple

from liveloop_core.errors import ConfigError

MAX_WIDTH = 65_536  # of a space, with each discrete choice counted as its number of values
MAX_LEAVES = 1024
MAX_DEPTH = 8
MAX_START = 2**31
MAX_CHANNELS = 64  # of a picture, with those of stacked frames added up
MIN_SIDE = 16
MAX_SIDE = 1024
BUCKETS = 8192
HASHES = 1 << 24  # a float32 holds every whole number below this
UNNAMED = ("unnamed",)

Kind = Literal["numbers", "choices", "category", "picture"]
Path = tuple[str, ...]
Floats = npt.NDArray[np.float32]
Bytes = npt.NDArray[np.uint8]


class Number(Box):
    """Numbers that a step may leave out, and whose absence the network learns from."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__(-np.inf, np.inf, shape, np.float32)


class Category(Space[Any]):
    """A string or an id, or a list of them. No list of the possible values is needed."""

    def __init__(self, shape: tuple[int, ...] = (), buckets: int = BUCKETS) -> None:
        super().__init__(shape)
        self.buckets = buckets


def category_hash(value: str | int) -> int:
    """From 1 to HASHES - 1, since 0 is a missing value. The id 42 and the string "42" are the same."""
    digest = hashlib.blake2b(str(value).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) % (HASHES - 1) + 1


@dataclass(frozen=True)
class Leaf:
    path: Path  # its keys in a Dict; those of a Tuple are "0", "1" and so on
    shape: tuple[int, ...]
    columns: slice  # in the flat form, where a choice counts from 0; for a picture, in the row's bytes
    sizes: tuple[int, ...] = ()  # of each discrete choice
    starts: tuple[int, ...] = ()
    kind: Kind = "numbers"
    is_optional: bool = False  # a step may leave it out
    buckets: int = 0  # of a category
    height_axis: int = 0  # of a picture. The width comes next, and any other axis holds channels or frames

    @property
    def name(self) -> Path:
        """What it is known by when the spaces change. A whole space can so become a part of a Dict."""
        return self.path or UNNAMED

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def describe(self) -> list[Any]:
        """All that stored weights depend on. Stored versions hold a hash of it."""
        plain = [self.path, self.shape, self.sizes, self.starts]
        return [*plain, self.kind, self.buckets] if self.is_optional or self.kind == "picture" else plain


class Flat:
    def __init__(self, space: Space[Any] | None, name: str, takes_pictures: bool = False) -> None:
        self.space = space
        self.width = 0
        self.picture_bytes = 0
        self.leaves: list[Leaf] = []
        self.tuples: dict[Path, int] = {}  # the length of each Tuple
        for path, part in self._parts(space, (), name) if space is not None else ():
            leaf = _leaf(path, part, name, takes_pictures)
            if leaf.kind == "picture":
                start = self.picture_bytes
                self.picture_bytes += leaf.width
            else:
                start = self.width
                self.width += leaf.width
            self.leaves.append(replace(leaf, columns=slice(start, start + leaf.width)))
        self.encoded_width = sum(sum(leaf.sizes) or leaf.width for leaf in self.leaves) - self.picture_bytes
        if self.encoded_width > MAX_WIDTH or (space is not None and not self.width + self.picture_bytes):
            raise ConfigError(f"{name} has {self.encoded_width} numbers, and must have 1 to {MAX_WIDTH}")
        if len(self.leaves) > MAX_LEAVES:
            raise ConfigError(f"{name} has {len(self.leaves)} parts, and may have {MAX_LEAVES}")

    @property
    def is_nested(self) -> bool:
        return isinstance(self.space, Dict | Tuple)

    def of_kind(self, kind: Kind) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.kind == kind]

    def columns_of(self, kind: Kind) -> list[int]:
        return [at for leaf in self.of_kind(kind) for at in range(leaf.columns.start, leaf.columns.stop)]

    def describe(self) -> list[Any]:
        return [leaf.describe() for leaf in self.leaves]

    def holds(self, flat: Floats) -> bool:
        """Whether a network can read these values, shaped (..., width). NaN is a missing value."""
        for leaf in self.leaves:
            if leaf.kind in ("choices", "category"):
                held = flat[..., leaf.columns]
                if ((held < 0) | (held >= (leaf.sizes or HASHES))).any():
                    return False
        return not np.isinf(flat).any()

    def fill_randomly(self, flat: Floats, pictures: Bytes | None, noise: np.random.Generator) -> None:
        """Both are shaped (..., their width)."""
        for leaf in self.leaves:
            column: Any = pictures if leaf.kind == "picture" else flat
            shape = column[..., leaf.columns].shape
            if leaf.kind == "numbers":
                column[..., leaf.columns] = _inside(self.part_of(self.space, leaf), noise.normal(size=shape))
            else:
                limit = 256 if leaf.kind == "picture" else leaf.sizes or HASHES
                column[..., leaf.columns] = noise.integers(limit, size=shape)

    def nest(self, values: list[Any]) -> Any:
        """One value for each leaf, put into dicts and lists as the space has them."""
        return _nest(self.space, iter(values))

    def part_of(self, value: Any, leaf: Leaf) -> Any:
        """A leaf's part of a value, or of a batch, that is nested as the space is."""
        for depth, key in enumerate(leaf.path):
            value = value[int(key) if leaf.path[:depth] in self.tuples else key]
        return value

    def _parts(self, space: Space[Any], path: Path, name: str) -> Iterator[tuple[Path, Space[Any]]]:
        if len(path) > MAX_DEPTH:
            raise ConfigError(f"{name} is nested more than {MAX_DEPTH} deep")
        if isinstance(space, Dict | Tuple) and not space.spaces and name == "action_space":
            raise ConfigError(f"{name} holds an empty {type(space).__name__}")
        if isinstance(space, Dict):
            if not all(isinstance(key, str) for key in space.spaces):
                raise ConfigError(f"{name} holds a Dict whose keys are not all strings")
            for key in sorted(space.spaces):
                yield from self._parts(space[key], (*path, key), name)
        elif isinstance(space, Tuple):
            self.tuples[path] = len(space)
            for at, part in enumerate(space.spaces):
                yield from self._parts(part, (*path, str(at)), name)
        else:
            yield path, space


def _inside(box: Box, numbers: npt.NDArray[np.float64]) -> npt.NDArray[Any]:
    """Mirrored into the box. A user's network may take their logarithm, or look a whole number up."""
    low = box.low.ravel().astype(np.float64)
    high = box.high.ravel().astype(np.float64)
    nearest = numbers.clip(low, high)
    half_width = np.where(high > low, high / 2 - low / 2, 1)
    mirrored: npt.NDArray[Any] = (nearest - np.fmod(numbers - nearest, half_width)).clip(low, high)
    return mirrored if box.low.dtype.kind == "f" else mirrored.round()


def _nest(space: Space[Any] | None, values: Iterator[Any]) -> Any:
    if isinstance(space, Dict):
        return {key: _nest(space[key], values) for key in sorted(space.spaces)}
    if isinstance(space, Tuple):
        return [_nest(part, values) for part in space.spaces]
    return next(values, None)


def _leaf(path: Path, part: Space[Any], name: str, takes_pictures: bool) -> Leaf:
    """With no columns yet."""
    leaf = Leaf(path, tuple(map(int, part.shape or ())), slice(0))
    place = ".".join((name, *path))
    if isinstance(part, Category | Text):
        return replace(leaf, kind="category", is_optional=True, buckets=getattr(part, "buckets", BUCKETS))
    if isinstance(part, Box):
        axis = height_axis(leaf.shape)
        is_bytes = part.dtype == np.uint8 and (part.low == 0).all() and (part.high == 255).all()
        if takes_pictures and is_bytes and axis is not None:
            return replace(leaf, kind="picture", height_axis=axis)
        return replace(leaf, is_optional=isinstance(part, Number))
    if isinstance(part, MultiBinary):
        return replace(leaf, kind="choices", sizes=(2,) * leaf.width, starts=(0,) * leaf.width)
    if isinstance(part, Discrete | MultiDiscrete):
        sizes = np.ravel(part.n if isinstance(part, Discrete) else part.nvec).tolist()
        starts = np.ravel(part.start).tolist()
        if any(abs(start) > MAX_START for start in starts):
            raise ConfigError(f"the start of {place} must be within ±{MAX_START}")
        return replace(leaf, kind="choices", sizes=tuple(sizes), starts=tuple(starts))
    raise ConfigError(
        f"{place} is a {type(part).__name__}: "
        "use Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict or Tuple"
    )


def height_axis(shape: tuple[int, ...]) -> int | None:
    """Of a picture, or None if none has this shape. Its sides are the neighbouring axes with most pixels."""
    if not 2 <= len(shape) <= 4:
        return None
    axis = max(range(len(shape) - 1), key=lambda at: shape[at] * shape[at + 1])
    sides = shape[axis : axis + 2]
    channels = math.prod(shape) // max(1, math.prod(sides))
    fits = min(sides) >= MIN_SIDE and max(sides) <= MAX_SIDE and 0 < channels <= MAX_CHANNELS
    return axis if fits else None
