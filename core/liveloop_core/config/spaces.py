"""Gymnasium spaces, written in TOML."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from liveloop_core.config.section import Section

Size = Annotated[int, Field(ge=1, le=65_536)]
Start = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Bound = Annotated[float, Field(allow_inf_nan=True)]

_FLOAT32_MAX = 3.4028235e38
_NEEDED = {
    "box": {"shape"},
    "discrete": {"n"},
    "multi_discrete": {"nvec"},
    "multi_binary": {"n"},
    "dict": {"spaces"},
    "tuple": {"parts"},
    "picture": {"shape"},
    "number": set(),
    "category": set(),
}
_OPTIONAL = {
    "box": {"low", "high"},
    "discrete": {"start"},
    "multi_discrete": {"start"},
    "number": {"shape"},
    "category": {"shape", "buckets"},
}


class SpaceConfig(Section):
    type: Literal[
        "box", "discrete", "multi_discrete", "multi_binary", "dict", "tuple", "picture", "number", "category"
    ]
    """The first six are Gymnasium's. A `picture` is a Box of `uint8`. A `number` or a `category` (a string or
    an id) may be left out of a step, and its name alone stands for its table."""
    shape: list[Size] = Field([], max_length=8)
    """The shape of a `box`, a `picture` or a `number`. For a `category`, `[n]` makes it a list of up to
    `n`."""
    low: Bound | list[Bound] | None = None
    """The lower bound of a `box`: one number, or a flat list with one for each element. Unset: no bound."""
    high: Bound | list[Bound] | None = None
    """The upper bound, in the same form. Only actions are held to their bounds."""
    n: int = Field(0, ge=0, le=65_536)
    """How many values a `discrete` has, or how many bits a `multi_binary` has."""
    nvec: list[Size] = Field([], max_length=1024)
    """How many values each part of a `multi_discrete` has."""
    start: Start | list[Start] = 0
    """The first value of a `discrete`, or of each part of a `multi_discrete`."""
    spaces: dict[str, "SpaceConfig"] = Field({}, max_length=256)
    """The parts of a `dict`."""
    parts: list["SpaceConfig"] = Field([], max_length=256)
    """The parts of a `tuple`."""
    buckets: int | None = Field(None, ge=16, le=1 << 20)
    """The rows of a `category`'s embeddings, into which its values are hashed. Unset: 8,192."""

    @model_validator(mode="before")
    @classmethod
    def _take_a_type_alone(cls, data: Any) -> Any:
        return {"type": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        given = {key for key, value in self if value and key != "type"}
        if foreign := given - _NEEDED[self.type] - _OPTIONAL.get(self.type, set()):
            raise ValueError(f"a {self.type} takes no {min(foreign)}")
        if missing := _NEEDED[self.type] - given:
            raise ValueError(f"a {self.type} needs {min(missing)}")
        if isinstance(self.start, list) and (not self.nvec or len(self.start) != len(self.nvec)):
            raise ValueError("start must be one number, or a list as long as nvec")
        if self.type == "category" and len(self.shape) > 1:
            raise ValueError("the shape of a category is one number: the most values in its list")
        if self.type != "picture":
            self._check_elements()
        return self

    def _check_elements(self) -> None:
        if (size := math.prod(self.shape)) > 65_536:
            raise ValueError(f"a {self.type} has at most 65,536 elements, not {size}")
        low, high = (
            bound if isinstance(bound, list) else [endless if bound is None else bound] * size
            for bound, endless in ((self.low, -math.inf), (self.high, math.inf))
        )
        if not len(low) == len(high) == size:
            raise ValueError(f"low and high must each be one number, or a list of {size}")
        if not all(a <= b and a < math.inf and b > -math.inf for a, b in zip(low, high, strict=True)):
            raise ValueError("low must not be above high")
        if any(_FLOAT32_MAX < abs(bound) < math.inf for bound in (*low, *high)):
            raise ValueError("low and high must fit a float32: leave one out for no bound")


Features = Annotated[
    Annotated[int, Field(ge=1, le=4096), Tag("count")]
    | Annotated[dict[str, SpaceConfig], Field(min_length=1, max_length=256), Tag("table")],
    Discriminator(lambda value: "table" if isinstance(value, dict) else "count"),
]


class CandidatesConfig(Section):
    features: Features
    """How many numbers describe a candidate, or a table of named features, each a space."""
    max: int = Field(32, ge=2, le=1024)
    """The most candidates in one step."""
    show: int | None = Field(None, ge=1, le=50)
    """The action is an ordered list of this many candidates, or of all where a step has fewer. Unset: it is
    one candidate's index."""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.show and self.show > self.max:
            raise ValueError("show must not be above max")
        for name, feature in self.features.items() if isinstance(self.features, dict) else ():
            if feature.type in ("dict", "tuple", "picture"):
                raise ValueError(f"the feature {name!r} cannot be a {feature.type}")
        return self
