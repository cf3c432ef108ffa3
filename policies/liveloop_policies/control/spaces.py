"""A policy's Gymnasium spaces, and their flat form: a number per Box element, and per discrete choice."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space

from liveloop_core.config import ControlConfig, SpaceConfig
from liveloop_core.errors import ConfigError

MAX_WIDTH = 65_536  # of a space, with each discrete choice counted as its number of values


@dataclass(frozen=True)
class Leaf:
    path: tuple[str, ...]  # its keys in a Dict
    shape: tuple[int, ...]
    columns: slice  # in the flat form, where a discrete choice counts from 0
    sizes: tuple[int, ...] = ()  # of each discrete choice; none for a Box
    starts: tuple[int, ...] = ()


class Flat:
    def __init__(self, space: Space[Any] | None, name: str) -> None:
        self.space, self.width = space, 0
        self.leaves: list[Leaf] = []
        for path, part in _parts(space, (), name) if space is not None else ():
            shape = tuple(part.shape or ())
            columns = slice(self.width, self.width + math.prod(shape))
            self.leaves.append(Leaf(path, shape, columns, *_choices(part)))
            self.width = columns.stop
        self.encoded_width = sum(sum(leaf.sizes) or math.prod(leaf.shape) for leaf in self.leaves)
        if self.encoded_width > MAX_WIDTH or (space is not None and not self.width):
            raise ConfigError(f"{name} has {self.encoded_width} numbers, and must have 1 to {MAX_WIDTH}")

    def describe(self) -> list[Any]:
        """All that stored weights depend on."""
        return [[leaf.path, leaf.shape, leaf.sizes, leaf.starts] for leaf in self.leaves]


class Spaces:
    def __init__(self, config: ControlConfig) -> None:
        observation, action = _spaces_of(config.env) if config.env else (None, None)
        self.candidates = (config.candidates.max, config.candidates.features) if config.candidates else (0, 0)
        action = Discrete(self.candidates[0]) if config.candidates else _build(config.action_space, action)
        if isinstance(action, Dict):
            raise ConfigError("action_space must be a box, discrete or multi_discrete")
        self.observation = Flat(_build(config.observation_space, observation), "observation_space")
        self.critic_observation = Flat(_build(config.critic_observation_space), "critic_observation_space")
        self.action = Flat(action, "action_space")
        self.choices = self.action.leaves[0].sizes  # none for a Box
        self.low, self.high = (
            np.ravel(getattr(action, bound, [])).astype(np.float32) for bound in ("low", "high")
        )
        if isinstance(action, Box) and not np.issubdtype(action.dtype or np.float32, np.floating):
            raise ConfigError("a box of whole numbers cannot be an action_space: use multi_discrete")

    def as_actions(self, flat: npt.NDArray[np.float32]) -> npt.NDArray[Any]:
        """Rows of flat actions as new arrays in the space's own shape and type."""
        space, leaf = self.action.space, self.action.leaves[0]
        if isinstance(space, Box):  # its bounds may be finer than a float32
            return np.asarray(flat.reshape(-1, *leaf.shape).astype(space.dtype).clip(space.low, space.high))
        return (flat.astype(np.int64) + leaf.starts).reshape(-1, *leaf.shape)

    def describe(self) -> list[Any]:
        flats = (self.observation, self.critic_observation, self.action)
        return [*(flat.describe() for flat in flats), self.candidates, self.low.tolist(), self.high.tolist()]


def _parts(space: Space[Any], path: tuple[str, ...], name: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(space, Dict):
        for key in sorted(space.spaces):
            yield from _parts(space[key], (*path, key), name)
    elif isinstance(space, Box | Discrete | MultiDiscrete):
        yield path, space
    else:
        raise ConfigError(f"{name} holds a {type(space).__name__}: use Box, Discrete, MultiDiscrete or Dict")


def _choices(part: Any) -> list[tuple[int, ...]]:
    """The sizes and the starts of a discrete space."""
    numbers = (
        () if isinstance(part, Box) else (part.n if isinstance(part, Discrete) else part.nvec, part.start)
    )
    return [tuple(np.ravel(each).tolist()) for each in numbers]


def _spaces_of(env: str) -> tuple[Space[Any], Space[Any]]:
    try:
        with closing(gymnasium.make(env)) as made:
            return made.observation_space, made.action_space
    except Exception as error:  # an environment is a program, and can fail in any way
        raise ConfigError(f"cannot make the environment {env!r}: {error}") from None


def _build(config: SpaceConfig | None, otherwise: Space[Any] | None = None) -> Space[Any] | None:
    if config is None:
        return otherwise
    if config.type == "dict":
        return Dict(
            {key: space for key, part in config.spaces.items() if (space := _build(part)) is not None}
        )
    if config.type == "box":
        low, high = (
            np.resize(np.array(endless if bound is None else bound, np.float32), config.shape)
            for bound, endless in ((config.low, -math.inf), (config.high, math.inf))
        )
        return Box(low, high)
    return Discrete(config.n) if config.type == "discrete" else MultiDiscrete(config.nvec)
