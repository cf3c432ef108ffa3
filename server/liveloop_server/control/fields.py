"""The values that a step may bring to one policy, with their shapes and ranges."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from liveloop_core.config import ControlConfig
from liveloop_policies.control.flat import Flat, Kind, Leaf
from liveloop_policies.control.spaces import Spaces

MAX_STEP = 2**31 - 1
MAX_REWARD = 1e12
MAX_LABEL = 256  # characters, of a category too
_FLOAT32 = float(np.finfo(np.float32).max)
_TEXTS = ("episode_id", "task", "user", "state")
_NEEDS = {
    "critic_observation": "a critic_observation_space",
    "candidates": "candidates",
    "action_mask": "discrete actions",
    "target_return": 'network = "decision_transformer"',
}
_PICTURES = {"observation": "pictures", "critic_observation": "critic_pictures"}

Key = tuple[str, ...]  # a field's name, and then its keys in a Dict or its places in a Tuple


@dataclass(frozen=True)
class Field:
    meaning: str
    low: Any = 0
    high: Any = 0
    kind: Kind = "numbers"  # choices and pixels are whole, and are stored counted from `low`
    shape: tuple[int, ...] = ()
    column: str = ""  # of a row; empty where that has the field's own name
    columns: slice | None = None  # on that column's last axis
    is_optional: bool = False
    takes_null: bool = False
    may_be_shorter: bool = False  # on its first axis
    is_list: bool = False  # of categories, so that its last axis may be shorter, or empty
    first_length: int = 0  # of a list of numbers that has grown since version 0. The rest may be left out

    def fits(self, shape: tuple[int, ...]) -> bool:
        if len(shape) != len(self.shape):
            return False
        least = list(self.shape)
        if self.may_be_shorter:
            least[0] = 1
        if self.is_list:
            least[-1] = 0
        if self.first_length:
            least[-1] = self.first_length
        return all(low <= size <= high for low, size, high in zip(least, shape, self.shape, strict=True))

    @property
    def form(self) -> str:
        if not self.shape:
            return self.meaning
        sizes = list(map(str, self.shape))
        if self.may_be_shorter:
            sizes[0] = f"1 to {sizes[0]}"
        if self.is_list:
            sizes[-1] = f"up to {sizes[-1]}"
        noun = {"category": "strings or ids", "picture": "bytes"}.get(self.kind, "numbers")
        return f"{noun} shaped ({', '.join(sizes)})"


class Fields(dict[Key, Field]):
    def __init__(self, config: ControlConfig, spaces: Spaces, first: Spaces | None = None) -> None:
        """`first` are the spaces of version 0, whose callers are still served."""
        self.renamed: dict[Key, Key] = {}
        self.tuples: dict[Key, int] = {}  # the length of each
        flag = Field("true or false", 0, 1, "choices")
        amount = Field(f"a number within ±{MAX_REWARD:g}", -MAX_REWARD, MAX_REWARD)
        self["step",] = Field(f"a whole number from 0 to {MAX_STEP}", 0, MAX_STEP, "choices")
        for name in ("terminated", "truncated", "deterministic", "fallback", "attention"):
            self[name,] = flag
        self["reward",] = amount
        # JavaScript writes NaN as null, so in a robot's box a null may be a broken sensor. A shop's has gaps.
        has_gaps = bool(config.candidates)
        self._add_space("observation", spaces.observation, takes_null=has_gaps)
        self._add_space("critic_observation", spaces.critic_observation, takes_null=has_gaps)
        self._add_space("executed_action", spaces.action, takes_null=False)
        if spaces.show:
            self["executed_action",] = replace(
                self["executed_action",],
                meaning=f"indices from 0 to {spaces.candidates[0] - 1}",
                low=-1,
                high=spaces.candidates[0] - 1,
                may_be_shorter=True,
            )
        if spaces.choices:
            shape: tuple[int, ...] = (sum(spaces.choices),)
            self["action_mask",] = replace(flag, shape=shape, may_be_shorter=bool(config.candidates))
        for leaf in spaces.candidate.leaves:
            shape = (spaces.candidates[0], *leaf.shape)
            field = _field_of(leaf, takes_null=True)
            self["candidates", *leaf.path] = replace(field, shape=shape, may_be_shorter=True)
        if config.network == "decision_transformer":
            self["target_return",] = amount
        if first:
            self._allow_first("observation", spaces.observation, first.observation)
            self._allow_first("critic_observation", spaces.critic_observation, first.critic_observation)
            self._allow_first("candidates", spaces.candidate, first.candidate)
        self.branches = {key[:end] for key in self for end in range(1, len(key))}
        self._by_name: dict[str, list[Key]] = {}
        for key in self:
            self._by_name.setdefault(key[0], []).append(key)

    def under(self, name: str) -> list[Key]:
        """The leaves of one of a step's fields."""
        return self._by_name.get(name, [])

    def find(self, key: Key) -> Field | None:
        """A client knows no spaces, so it sends a list of both strings and ids by places, as a Tuple."""
        if key in self:
            return self[key]
        whole = self.get(key[:-1])
        if not (whole and whole.is_list and whole.columns and len(whole.shape) == 1 and _is_place(key[-1])):
            return None
        at = whole.columns.start + int(key[-1])
        is_inside = at < whole.columns.stop
        return replace(whole, shape=(), columns=slice(at, at + 1), is_list=False) if is_inside else None

    def why_not(self, key: Key) -> tuple[Key, str]:
        """What to blame for a key that is not here, and why."""
        for end in range(1, len(key)):
            if key[:end] in self and _is_place(key[end]):
                return key[:end], f"must be {self[key[:end]].form}"
            if key[:end] in self.tuples and key[: end + 1] not in self.keys() | self.branches:
                return self.why_not(key[:end])
        if key in self.tuples:
            return key, f"must be a list of {self.tuples[key]}, as its space is a Tuple"
        if key == ("candidates",) and key in self.branches:
            most = self[self.under("candidates")[0]].shape[0]
            return key, f"must be a list of 1 to {most} objects, as its features are named"
        if key in self.branches:
            return key, "must be an object, as its space is a Dict"
        if key[0] in _TEXTS:
            return key[:1], "must be a string that is not empty"
        if self.under(key[0]):
            return key, "is not in the policy's space"
        return key, f"needs a policy with {_NEEDS[key[0]]}" if key[0] in _NEEDS else "is not supported"

    def _allow_first(self, name: str, flat: Flat, first: Flat) -> None:
        """What has been added since is missing from a step that does not bring it."""
        before = {leaf.name: leaf for leaf in first.leaves}
        for leaf in flat.leaves:
            key = (name, *leaf.path)
            old = before.get(leaf.name)
            if old is None:
                self[key] = replace(self[key], is_optional=True)
                continue
            if old.path != leaf.path:
                self.renamed[name, *old.path] = key
            if old.width < leaf.width and len(leaf.shape) == 1:
                self[key] = replace(self[key], first_length=old.width)

    def _add_space(self, name: str, flat: Flat, takes_null: bool) -> None:
        self.tuples |= {(name, *path): length for path, length in flat.tuples.items()}
        for leaf in flat.leaves:
            column = _PICTURES[name] if leaf.kind == "picture" else ""
            self[name, *leaf.path] = replace(_field_of(leaf, takes_null), column=column)


def _field_of(leaf: Leaf, takes_null: bool) -> Field:
    field = Field("", kind=leaf.kind, shape=leaf.shape, columns=leaf.columns, is_optional=leaf.is_optional)
    if leaf.kind == "numbers":
        takes_null = takes_null or leaf.is_optional
        meaning = "finite as a float32" if takes_null else "finite as a float32, and not null"
        return replace(field, meaning=meaning, low=-_FLOAT32, high=_FLOAT32, takes_null=takes_null)
    if leaf.kind == "picture":
        return replace(field, meaning="whole numbers from 0 to 255", high=255)
    if leaf.kind == "category":
        meaning = f"a string of up to {MAX_LABEL} characters, or a whole number"
        return replace(field, meaning=meaning, takes_null=True, is_list=bool(leaf.shape))
    low = np.reshape(leaf.starts, leaf.shape)
    high = low + np.reshape(leaf.sizes, leaf.shape) - 1
    is_alike = low.min() == low.max() and high.min() == high.max()
    span = f"from {low.min()} to {high.max()}" if is_alike else "within its space"
    return replace(field, meaning=f"a whole number {span}", low=low, high=high)


def _is_place(key: str) -> bool:
    return key.isascii() and key.isdigit() and len(key) < 6
