"""A policy's spaces, from its environment or its config. All that a network cannot take is refused here."""

import math
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from liveloop_core.config import CandidatesConfig, ControlConfig, SpaceConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.control.flat import (
    BUCKETS,
    MAX_CHANNELS,
    MAX_SIDE,
    MIN_SIDE,
    Category,
    Flat,
    Floats,
    Leaf,
    Number,
    height_axis,
)

__all__ = ["NO_CANDIDATE", "Flat", "Leaf", "Spaces"]

NO_CANDIDATE = -1  # fills a ranked list that has fewer candidates than places
MAX_PICTURE_BYTES = 1 << 20  # of a step
MAX_CANDIDATE_WIDTH = 4096
MAX_BUCKETS = 1 << 21  # of all a policy's categories


class Spaces:
    """With `takes_pictures` false a Box of uint8 is read as numbers, as it was before there were pictures."""

    def __init__(self, config: ControlConfig, takes_pictures: bool = True) -> None:
        observation, action = _spaces_of(config.env) if config.env else (None, None)
        observation = _build(config.observation_space) if config.observation_space else observation
        critics = _build(config.critic_observation_space) if config.critic_observation_space else None
        self.observation = Flat(observation, "observation_space", takes_pictures)
        self.critic_observation = Flat(critics, "critic_observation_space", takes_pictures=True)
        self.picture_bytes = self.observation.picture_bytes + self.critic_observation.picture_bytes

        offer = config.candidates
        self.candidate = Flat(_candidate_space(offer) if offer else None, "candidates.features")
        self.candidates = (offer.max if offer else 0, self.candidate.width)  # the shape of a row's column
        self.show = (offer.show or 0) if offer else 0  # places in a ranked list; 0 where the action is none
        if offer and self.show:
            action = MultiDiscrete([offer.max + 1] * self.show, start=[NO_CANDIDATE] * self.show)
        elif offer:
            action = Discrete(offer.max)
        elif config.action_space:
            action = _build(config.action_space)
        self.action = Flat(action, "action_space")

        # The discrete parts of an action, whose masks lie end to end. A ranked list's places share one mask.
        sizes = tuple(size for leaf in self.action.leaves for size in leaf.sizes)
        self.choices = self.candidates[:1] if self.show else sizes
        # The bounds of its continuous parts.
        self._boxes: list[tuple[Leaf, Box]] = [
            (leaf, self.action.part_of(action, leaf)) for leaf in self.action.of_kind("numbers")
        ]
        self.low = _end_to_end([box.low for _, box in self._boxes])
        self.high = _end_to_end([box.high for _, box in self._boxes])
        self.distribution_width = sum(self.choices) + 2 * len(self.low)
        self._check_actions()
        self._check_inputs(config)

    def as_actions(self, flat: Floats) -> npt.NDArray[Any]:
        """Rows of flat actions as new arrays in the space's own shape and type.

        Those of a Dict or a Tuple stay flat, as float64, and `action_parts` takes them apart.
        """
        parts = [(flat[:, leaf.columns].astype(np.int64) + leaf.starts, leaf) for leaf in self._choice_leaves]
        for leaf, box in self._boxes:  # its bounds may be finer than a float32
            parts.append(
                (flat[:, leaf.columns].astype(box.dtype).clip(box.low.ravel(), box.high.ravel()), leaf)
            )
        if not self.action.is_nested:
            values, leaf = parts[0]
            return np.asarray(values.reshape(-1, *leaf.shape))
        actions = np.empty(flat.shape, np.float64)
        for values, leaf in parts:
            actions[:, leaf.columns] = values
        return actions

    def action_parts(self, actions: npt.NDArray[Any]) -> list[npt.NDArray[Any]]:
        """What `as_actions` gave, as an array for each leaf of the space."""
        if not self.action.is_nested:
            return [actions]
        types = {leaf.path: box.dtype for leaf, box in self._boxes}
        return [
            actions[:, leaf.columns].reshape(-1, *leaf.shape).astype(types.get(leaf.path, np.int64))
            for leaf in self.action.leaves
        ]

    def plain_actions(self, actions: npt.NDArray[Any]) -> list[Any]:
        """What `as_actions` gave, as JSON has each."""
        if self.show:
            return [[at for at in shown if at != NO_CANDIDATE] for shown in actions.tolist()]
        if not self.action.is_nested:
            return list(actions.tolist())
        parts = [part.tolist() for part in self.action_parts(actions)]
        return [self.action.nest(list(values)) for values in zip(*parts, strict=True)]

    def describe(self) -> list[Any]:
        """All that stored weights depend on. Stored versions hold a hash of it."""
        flats = (self.observation, self.critic_observation, self.action)
        parts = [*(flat.describe() for flat in flats), self.candidates, self.low.tolist(), self.high.tolist()]
        return [*parts, self.candidate.describe()] if self.candidate.is_nested else parts

    @property
    def _choice_leaves(self) -> list[Leaf]:
        return self.action.of_kind("choices")

    def _check_actions(self) -> None:
        if any(leaf.is_optional for leaf in self.action.leaves):
            raise ConfigError("an action_space holds no number, category or Text: use box or discrete")
        if not all(np.issubdtype(box.dtype or np.float32, np.floating) for _, box in self._boxes):
            raise ConfigError("a box of whole numbers cannot be an action_space: use multi_discrete")

    def _check_inputs(self, config: ControlConfig) -> None:
        leaves = [*self.observation.leaves, *self.critic_observation.leaves, *self.candidate.leaves]
        if self.picture_bytes > MAX_PICTURE_BYTES:
            raise ConfigError(
                f"a step's pictures have {self.picture_bytes} bytes, and may have {MAX_PICTURE_BYTES}"
            )
        if (width := self.candidate.encoded_width) > MAX_CANDIDATE_WIDTH:
            raise ConfigError(f"a candidate has {width} numbers, and may have {MAX_CANDIDATE_WIDTH}")
        if (buckets := sum(leaf.buckets for leaf in leaves)) > MAX_BUCKETS:
            raise ConfigError(f"the categories have {buckets} buckets in all, and may have {MAX_BUCKETS}")
        is_plain = not self.picture_bytes and not any(leaf.is_optional for leaf in leaves)
        if config.network == "decision_transformer" and not is_plain:
            # Its caller carries the last observations in the state, as finite floats.
            raise ConfigError(
                "a decision_transformer observes no picture, number or category: give an observation_space "
                "of boxes and discrete parts"
            )


def _end_to_end(arrays: list[npt.NDArray[Any]]) -> Floats:
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)]).astype(np.float32)


def _spaces_of(env: str) -> tuple[Space[Any], Space[Any]]:
    try:
        with closing(gymnasium.make(env)) as made:
            return made.observation_space, made.action_space
    except Exception as error:  # an environment is a program, and can fail in any way
        raise ConfigError(f"cannot make the environment {env!r}: {error}") from None


def _candidate_space(config: CandidatesConfig) -> Space[Any]:
    if isinstance(config.features, int):
        return Box(-np.inf, np.inf, (config.features,))
    return Dict({name: _build(feature) for name, feature in config.features.items()})


def _build(config: SpaceConfig) -> Space[Any]:
    shape = tuple(config.shape)
    match config.type:
        case "dict":
            return Dict({key: _build(part) for key, part in config.spaces.items()})
        case "tuple":
            return Tuple(map(_build, config.parts))
        case "box":
            low, high = (
                np.resize(np.array(endless if bound is None else bound, np.float32), shape)
                for bound, endless in ((config.low, -math.inf), (config.high, math.inf))
            )
            return Box(low, high)
        case "discrete":
            return Discrete(config.n, start=np.ravel(config.start)[0])
        case "multi_discrete":
            return MultiDiscrete(config.nvec, start=np.resize(config.start, len(config.nvec)))
        case "multi_binary":
            return MultiBinary(config.n)
        case "number":
            return Number(shape)
        case "category":
            return Category(shape, config.buckets or BUCKETS)
        case "picture":
            if height_axis(shape) is None or math.prod(shape) > MAX_PICTURE_BYTES:
                raise ConfigError(
                    f"a picture has 2 to 4 axes, sides of {MIN_SIDE} to {MAX_SIDE} pixels, at most "
                    f"{MAX_CHANNELS} channels in all its frames and {MAX_PICTURE_BYTES} bytes: "
                    f"{config.shape} is no such shape"
                )
            return Box(0, 255, shape, np.uint8)
