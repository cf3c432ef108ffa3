"""Gymnasium spaces, written in TOML."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from liveloop_core.config.section import Section

Size = Annotated[int, Field(ge=1, le=65_536)]
Bound = Annotated[float, Field(allow_inf_nan=True)]

_FLOAT32_MAX = 3.4028235e38
_KEYS = {"box": {"shape", "low", "high"}, "discrete": {"n"}, "multi_discrete": {"nvec"}, "dict": {"spaces"}}


class SpaceConfig(Section):
    type: Literal["box", "discrete", "multi_discrete", "dict"]
    """As in Gymnasium. An action cannot be a `dict`."""
    shape: list[Size] = Field([], max_length=8)
    """Of a `box`."""
    low: Bound | list[Bound] | None = None
    """Of a `box`: one number, or a flat list with one for each element. Unset: no bound."""
    high: Bound | list[Bound] | None = None
    """The same. Only actions are held to their bounds."""
    n: int = Field(0, ge=0, le=65_536)
    """How many values a `discrete` has, from 0."""
    nvec: list[Size] = Field([], max_length=1024)
    """The same for each part of a `multi_discrete`."""
    spaces: dict[str, "SpaceConfig"] = Field({}, max_length=256)
    """The parts of a `dict`."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        given = {key for keys in _KEYS.values() for key in keys if getattr(self, key)}
        if foreign := given - _KEYS[self.type]:
            raise ValueError(f"a {self.type} takes no {min(foreign)}")
        if missing := _KEYS[self.type] - given - {"low", "high"}:
            raise ValueError(f"a {self.type} needs {min(missing)}")
        if (size := math.prod(self.shape)) > 65_536:
            raise ValueError(f"a box has at most 65,536 elements, not {size}")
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
        return self


class CandidatesConfig(Section):
    features: int = Field(ge=1, le=4096)
    """How many numbers describe a candidate."""
    max: int = Field(32, ge=2, le=1024)
    """The most in one step. Every step is logged with room for this many."""
