"""The features that a policy's rows hold, by name, so that rows outlast a change of its spaces."""

import json
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from liveloop_policies.control.spaces import Flat, Spaces

INPUTS = ("observation", "critic_observation", "candidates")


class Feature(NamedTuple):
    name: tuple[str, ...]
    kind: str
    width: int


class Features(NamedTuple):
    """In the order of the row's columns of the same names. Pictures are not among them."""

    observation: tuple[Feature, ...]
    critic_observation: tuple[Feature, ...]
    candidates: tuple[Feature, ...]
    is_list: bool  # the action is a ranked list, which counts candidates from 1

    @classmethod
    def of(cls, spaces: Spaces) -> "Features":
        flats = (spaces.observation, spaces.critic_observation, spaces.candidate)
        observation, critics, candidates = map(_features_of, flats)
        return cls(observation, critics, candidates, bool(spaces.show))

    @property
    def by_column(self) -> dict[str, tuple[Feature, ...]]:
        return {name: getattr(self, name) for name in INPUTS}

    def as_json(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@lru_cache(maxsize=64)
def parse(text: str) -> Features:
    """Raises ValueError or TypeError if it is damaged."""
    *columns, is_list = json.loads(text)
    observation, critics, candidates = (
        tuple(Feature(tuple(name), kind, int(width)) for name, kind, width in column) for column in columns
    )
    return Features(observation, critics, candidates, bool(is_list))


class Move(NamedTuple):
    """From one order of features to another."""

    sources: npt.NDArray[np.int64]
    targets: npt.NDArray[np.int64]
    missing: npt.NDArray[np.float32]  # what each target holds where there is no source

    def __call__(self, values: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
        moved = np.broadcast_to(self.missing, (*values.shape[:-1], len(self.missing))).copy()
        moved[..., self.targets] = values[..., self.sources]
        return moved


@lru_cache(maxsize=64)
def move_between(logged: tuple[Feature, ...], wanted: tuple[Feature, ...]) -> Move:
    """A feature that only one side has is missing, or is left out. Numbers are matched from the first."""
    starts = np.cumsum([0, *(feature.width for feature in logged)]).tolist()
    known = {(own.name, own.kind): (start, own.width) for own, start in zip(logged, starts, strict=False)}
    sources: list[int] = []
    targets: list[int] = []
    missing: list[float] = []
    for feature in wanted:
        start, width = known.get((feature.name, feature.kind), (0, 0))
        shared = min(width, feature.width)
        sources += range(start, start + shared)
        targets += range(len(missing), len(missing) + shared)
        missing += [0.0 if feature.kind == "category" else math.nan] * feature.width
    return Move(np.array(sources, np.int64), np.array(targets, np.int64), np.array(missing, np.float32))


def _features_of(flat: Flat) -> tuple[Feature, ...]:
    return tuple(Feature(leaf.name, leaf.kind, leaf.width) for leaf in flat.leaves if leaf.kind != "picture")
