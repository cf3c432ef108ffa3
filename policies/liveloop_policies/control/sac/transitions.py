"""What SAC keeps of a segment, and how it draws a minibatch from all that is kept.

A transition is a row and the one after it, so each observation is held once.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from liveloop_core.log.step_rows import Steps
from liveloop_policies.control.sac.squashed import Squashed
from liveloop_policies.control.steps import Columns
from liveloop_policies.training.own_update import Turn
from liveloop_policies.training.samples import Sample
from liveloop_policies.training.trajectories import has_spread

Floats = npt.NDArray[np.float64]

_OBSERVED = {
    "observation": np.float32,
    "pictures": np.uint8,
    "critic_observation": np.float32,
    "critic_pictures": np.uint8,
}
_ROUNDING = 1e-3  # of half the range: a caller that reports its own action back may have rounded it
_WILD_REWARDS = 2  # so many may be wild, and one more in
_WILD_ONE_IN = 10_000
_FENCE = 100  # times the largest of the others
_LARGEST_SCALED = 10  # where rewards are rare, that one counts as no more


def transitions_of(sample: Sample, rows: Steps, actions: Squashed) -> Steps:
    """`rows` are the sample's, as they were logged."""
    if len(rows) == 1:  # a lone step is a whole episode, and is rewarded by its id
        rows = rows.repeat(2)
        rows["reward"] = sample.reward
        rows["terminated"] = True
    names = rows.dtype.names or ()
    observed = {name: rows[name] if name in names else np.empty((len(rows), 0)) for name in _OBSERVED}
    width = rows["action"].shape[1:]
    fields: list[Any] = [(name, _OBSERVED[name], column.shape[1:]) for name, column in observed.items()]
    fields += [("action", np.float32, width), ("anchor", np.float32, width), ("reward", np.float64)]
    fields += [("version", np.int64)]
    fields += [(name, np.bool_) for name in ("is_transition", "is_terminal", "is_shown")]
    kept = np.zeros(len(rows), fields)
    for name, column in observed.items():
        kept[name] = column

    # A row tells of the action before it: its reward, and what was done in its place.
    taken = rows[:-1]
    following = rows[1:]
    executed = np.where(following["overridden"][:, None], following["executed_action"], taken["action"])
    unit = actions.unit(torch.from_numpy(executed)).numpy()
    # With no state to compare it with, the server has taken any action that was reported for an override.
    own = actions.unit(_tensor(taken["action"])).numpy()
    is_shown = (np.abs(unit - own) > _ROUNDING).any(1) | (not sample.answer.was_sampled)
    median = np.tanh(taken["distribution"][:, : width[0]])
    kept["version"] = rows["version"]
    kept["action"][:-1] = unit
    kept["anchor"][:-1] = np.where(is_shown[:, None], unit, median)
    kept["reward"][:-1] = following["reward"]
    kept["is_terminal"][:-1] = following["terminated"]  # a time limit is not: more would have followed
    kept["is_shown"][:-1] = is_shown
    kept["is_transition"][:-1] = ~following["fallback"]  # which may have lasted for any number of ticks
    return kept


def observed_columns(kept: Steps) -> Columns:
    columns = {name: _tensor(kept[name]) for name in _OBSERVED}
    return columns | {"action_mask": torch.zeros(len(kept), 0, dtype=torch.bool)}


class Minibatch(NamedTuple):
    now: Columns
    following: Columns
    actions: torch.Tensor  # as executed, from -1 to 1
    anchors: torch.Tensor  # a demonstrator's action, or else the median of the version that acted
    rewards: torch.Tensor  # scaled
    goes_on: torch.Tensor
    is_shown: torch.Tensor  # by a demonstrator or an operator
    is_earlier: torch.Tensor  # taken before the actor was imported, so its anchor is another policy's


class Transitions:
    """All that one update may draw. Half of a minibatch is shown, once there are so many such steps."""

    def __init__(self, turn: Turn, size: int, first_version: int, earlier_odds: float) -> None:
        """Steps of versions before the first weigh at most `earlier_odds` times as much as the others."""
        self._size = size
        self._first_version = first_version
        self._chance = np.random.default_rng(turn.seed)
        buffers = [buffer for buffer in (turn.traffic, turn.copies) if len(buffer)]
        self._parts = [buffer.steps for buffer in buffers]
        is_transition = self._column("is_transition")
        is_shown = self._column("is_shown")
        rewards = self._column("reward")[is_transition]
        self.reward_scale, self._fence = reward_limits(rewards)
        # While every step earns the same and none ends its episode, Q's slopes are only its errors.
        self.has_signal = bool(
            (is_shown & is_transition).any()
            or (rewards.any() and self._column("is_terminal").any())
            or has_spread(torch.from_numpy(rewards))
        )
        weights = np.concatenate([buffer.weights for buffer in buffers], dtype=np.float64) * is_transition
        is_earlier = (self._column("version") < first_version) & ~is_shown
        if is_earlier.any():
            most = earlier_odds * weights[~is_earlier].sum()
            weights[is_earlier] *= most / max(most, weights[is_earlier].sum(), 1e-300)
        self.count = np.count_nonzero(weights)
        chances = _mixed(weights, is_shown, size)
        live = len(turn.traffic)
        chances[:live] = turn.shares(chances[:live])  # overrides give no user more of a say
        self._cumulative = chances.cumsum()

    def draw(self) -> Minibatch:
        # One from each equal slice of the probability, so that the halves come out as halves.
        points = (np.arange(self._size) + self._chance.random(self._size)) / self._size
        places = self._cumulative.searchsorted(self._cumulative[-1] * (1 - points))
        now = self._take(places)
        rewards = now["reward"].clip(-self._fence, self._fence) / (self.reward_scale or 1)
        return Minibatch(
            now=observed_columns(now),
            following=observed_columns(self._take(places + 1)),
            actions=_tensor(now["action"]),
            anchors=_tensor(now["anchor"]),
            rewards=_tensor(rewards).float(),
            goes_on=_tensor(~now["is_terminal"]),
            is_shown=_tensor(now["is_shown"]),
            is_earlier=_tensor(now["version"] < self._first_version),
        )

    def _take(self, places: npt.NDArray[np.intp]) -> Steps:
        """In the buffers' order. The copies are numbered on from the traffic."""
        first = self._parts[0]
        is_first = places < len(first)
        if is_first.all():
            return first.take(places)
        return np.concatenate(
            [first.take(places[is_first]), self._parts[1].take(places[~is_first] - len(first))]
        )

    def _column(self, name: str) -> npt.NDArray[Any]:
        return np.concatenate([part[name] for part in self._parts])


def reward_limits(rewards: Floats) -> tuple[float, float]:
    """What rewards are divided by, and the size at which they are clipped. Both are 0 while all rewards are.

    The scale is their root mean square. One wild reading would stay in it, and in the Q networks, for good.
    """
    sizes = np.abs(rewards[rewards != 0])
    if not len(sizes):
        return 0.0, 0.0
    place = len(sizes) - 1 - min(_WILD_REWARDS + len(sizes) // _WILD_ONE_IN, len(sizes) // 2)
    largest = float(np.partition(sizes, place)[place])
    share = np.sqrt(np.square(sizes.clip(max=largest) / largest).sum() / len(rewards))
    return largest * max(float(share), 1 / _LARGEST_SCALED), _FENCE * largest


def _mixed(weights: Floats, is_shown: npt.NDArray[np.bool_], size: int) -> Floats:
    """Each step's chance. A few shown steps get one place each in a minibatch, and not half of it."""
    shown = weights[is_shown].sum()
    others = weights[~is_shown].sum()
    if not (shown and others):
        return weights
    share = min(0.5, max(shown / size, shown / (shown + others)))
    chances: Floats = weights * np.where(is_shown, share / shown, (1 - share) / others)
    return chances


def _tensor(column: npt.NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(column, order="C"))
