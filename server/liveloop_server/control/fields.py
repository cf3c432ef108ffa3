"""The numbers that a step may bring to one policy, with their shapes and ranges."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from liveloop_core.config import ControlConfig
from liveloop_policies.control.spaces import Flat, Spaces

MAX_STEP = 2**31 - 1
MAX_REWARD = 1e12
_FLOAT32 = float(np.finfo(np.float32).max)
_TEXTS = ("episode_id", "task", "state")
_NEEDS = {
    "critic_observation": "a critic_observation_space",
    "candidates": "candidates",
    "action_mask": "discrete actions",
    "target_return": 'network = "decision_transformer"',
}

Key = tuple[str, ...]  # a field's name, and then its keys in a Dict


@dataclass(frozen=True)
class Field:
    meaning: str
    low: Any
    high: Any
    is_whole: bool = False  # and then it is stored counted from `low`
    shape: tuple[int, ...] = ()
    columns: slice | None = None  # in its row's flat column
    may_be_shorter: bool = False

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.may_be_shorter and shape:
            return 0 < shape[0] <= self.shape[0] and shape[1:] == self.shape[1:]
        return shape == self.shape

    @property
    def form(self) -> str:
        if not self.shape:
            return self.meaning
        first = f"1 to {self.shape[0]}" if self.may_be_shorter else self.shape[0]
        return f"numbers shaped ({', '.join(map(str, (first, *self.shape[1:])))})"


class Fields(dict[Key, Field]):
    def __init__(self, config: ControlConfig, spaces: Spaces) -> None:
        flag = Field("true or false", 0, 1, True)
        amount = Field(f"a number within ±{MAX_REWARD:g}", -MAX_REWARD, MAX_REWARD)
        self["step",] = Field(f"a whole number from 0 to {MAX_STEP}", 0, MAX_STEP, True)
        self["terminated",] = self["truncated",] = self["deterministic",] = self["attention",] = flag
        self["reward",] = amount
        self._add_space("observation", spaces.observation)
        self._add_space("critic_observation", spaces.critic_observation)
        self._add_space("executed_action", spaces.action)
        if spaces.choices:
            shape, varies = (sum(spaces.choices),), bool(config.candidates)
            self["action_mask",] = Field(flag.meaning, 0, 1, True, shape, may_be_shorter=varies)
        if config.candidates:
            self["candidates",] = _floats(spaces.candidates, may_be_shorter=True)
        if config.network == "decision_transformer":
            self["target_return",] = amount
        self.branches = {key[:end] for key in self for end in range(1, len(key))}

    def why_not(self, key: Key) -> str:
        """Of a key that is not here."""
        if key in self.branches:
            return "must be an object, as its space is a Dict"
        if key[0] in _TEXTS:
            return "must be a string that is not empty"
        if key[:1] in self or key[:1] in self.branches:
            return "is not in the policy's space"
        return f"needs a policy with {_NEEDS[key[0]]}" if key[0] in _NEEDS else "is not supported"

    def _add_space(self, name: str, flat: Flat) -> None:
        for leaf in flat.leaves:
            field = _floats(leaf.shape, leaf.columns)
            if leaf.sizes:
                low = np.array(leaf.starts)
                high = low + leaf.sizes - 1
                span = f"from {low[0]} to {high[0]}" if len(low) == 1 else "within its space"
                field = Field(f"a whole number {span}", low, high, True, leaf.shape, leaf.columns)
            self[name, *leaf.path] = field


def _floats(shape: tuple[int, ...], columns: slice | None = None, may_be_shorter: bool = False) -> Field:
    return Field("finite as a float32", -_FLOAT32, _FLOAT32, False, shape, columns, may_be_shorter)
