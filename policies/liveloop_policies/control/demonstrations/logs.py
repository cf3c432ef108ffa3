"""The episodes in an export of `liveloop log`, which has a row for each step, in the flat form."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from liveloop_core.config import POLICY_NAME
from liveloop_core.errors import ConfigError
from liveloop_core.log.fates import DELETED, DISCARDED, OVERRIDDEN, RETRIED, UNDELIVERED
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.demonstrations.records import MAX_MAGNITUDE, Episode, blank_rows
from liveloop_policies.control.flat import Flat, Floats

COLUMNS = ("observation", "action")  # that every row needs

_NEVER_TAKEN = (RETRIED, UNDELIVERED, DISCARDED, DELETED)
_MAX_STEP = 2**31 - 1
_MAX_TIME_MS = 2**48 - 1
_MAX_LABEL = 256

Cells = dict[str, Any]


@dataclass(frozen=True)
class _Step:
    labels: dict[str, Any]  # as an `Episode` names them
    number: int
    observation: Floats
    action: Floats | None  # None at the end of its episode
    reward: float | None  # for this action
    executed_before: Floats | None  # in place of the action before
    was_fallback: bool
    was_replaced: bool
    end: str


def log_episodes(
    table: Iterable[tuple[str, Cells]], blueprint: Blueprint, needs_rewards: bool
) -> Iterator[Episode]:
    """Each row comes with its place in the file. Raises ConfigError, which names the first bad one."""
    lone = []
    episodes: list[dict[int, _Step]] = []
    by_name: dict[str, dict[int, _Step]] = {}
    has_rewards = False
    for place, named in table:
        cells = {name.strip().casefold(): cell for name, cell in named.items()}
        try:
            step = _read(cells, blueprint)
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None
        has_rewards |= step.reward is not None
        name = step.labels["episode_id"]
        if cells.get("fate") in _NEVER_TAKEN:
            continue
        if not name:
            lone.append(step)
            continue
        steps = by_name.get(name)
        if steps is None or (step.number == 0 and 0 in steps and len(steps) > 1):  # an id may be used again
            steps = by_name[name] = {}
            episodes.append(steps)
        steps[step.number] = step
    if needs_rewards and not has_rewards:
        raise ConfigError("it has no rewards, which this policy's algorithm learns from")
    for step in lone:
        if step.action is not None and not step.was_replaced:
            episode = _episode([step, step], blueprint)
            episode.rows["terminated"][-1] = True
            yield episode
    for steps in episodes:
        for stretch in _stretches(steps):
            yield _episode(stretch, blueprint)


def _stretches(steps: dict[int, _Step]) -> Iterator[list[_Step]]:
    """An episode is cut wherever the log does not show what was done, or what came of it."""

    def is_known(number: int) -> bool:
        step = steps[number]
        following = steps.get(number + 1)
        if following is None or step.action is None:
            return False
        # An export of an earlier release does not say what replaced an action.
        return following.executed_before is not None or not step.was_replaced

    known = filter(is_known, sorted(steps))
    for _, consecutive in groupby(enumerate(known), key=lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in consecutive]
        yield [steps[number] for number in (*numbers, numbers[-1] + 1)]


def _episode(steps: list[_Step], blueprint: Blueprint) -> Episode:
    rows = blank_rows(blueprint, len(steps) - 1)
    rows["step"] += steps[0].number
    rows["observation"] = [step.observation for step in steps]
    rows["action"][:-1] = [step.action for step in steps[:-1]]
    rows["reward"][1:] = [step.reward or 0.0 for step in steps[:-1]]
    for at, step in enumerate(steps[1:], 1):
        if step.executed_before is not None:
            rows["executed_action"][at] = step.executed_before
            rows["overridden"][at] = True
            rows["fallback"][at] = step.was_fallback
    if steps[-1].end:
        rows[steps[-1].end][-1] = True
    return Episode(rows, **steps[0].labels)


def _read(cells: Cells, blueprint: Blueprint) -> _Step:
    spaces = blueprint.spaces
    labels: dict[str, Any] = {name: _label(cells, name) for name in ("episode_id", "user", "task", "policy")}
    if not re.fullmatch(POLICY_NAME, labels["policy"]):
        labels["policy"] = ""
    labels["created_ms"] = _whole(cells, "created_ms", _MAX_TIME_MS) or 0
    number = _whole(cells, "step", _MAX_STEP)
    if number is None and labels["episode_id"]:
        raise ValueError("step is needed with an episode_id")
    end = _label(cells, "episode_end")
    if end not in ("", "terminated", "truncated"):
        raise ValueError(f"episode_end must be terminated or truncated, not {end!r:.80}")
    observation = _flat(cells, "observation", spaces.observation)
    action = _flat(cells, "action", spaces.action)
    if observation is None or (action is None and not end):
        raise ValueError(f"it has no {'observation' if observation is None else 'action'}")
    reward = _value(cells, "reward")
    if reward is not None and not (isinstance(reward, int | float) and abs(reward) <= MAX_MAGNITUDE):
        raise ValueError(f"reward must be a number within ±{MAX_MAGNITUDE:g}, not {reward!r:.80}")
    return _Step(
        labels,
        number or 0,
        observation,
        action,
        reward,
        executed_before=_flat(cells, "executed_action", spaces.action),
        was_fallback=bool(_value(cells, "fallback")),
        was_replaced=cells.get("fate") == OVERRIDDEN,
        end=end,
    )


def _value(cells: Cells, name: str) -> Any:
    """A CSV file has every cell as text. pandas writes NaN for an empty one, and True for true."""
    cell = cells.get(name)
    if isinstance(cell, str):
        try:
            return json.loads(cell.lower()) if cell.strip() else None
        except (ValueError, RecursionError):
            raise ValueError(f"{name} must be a number or a list of them, not {cell!r:.80}") from None
    return None if name != "reward" and isinstance(cell, float) and np.isnan(cell) else cell


def _label(cells: Cells, name: str) -> str:
    cell = cells.get(name)
    if isinstance(cell, float):  # as pandas keeps whole numbers beside a gap
        cell = _whole(cells, name, _MAX_TIME_MS)
    if not isinstance(cell, str | int | None) or len(str(cell)) > _MAX_LABEL:
        raise ValueError(f"{name} must be text of up to {_MAX_LABEL} characters")
    return "" if cell is None else str(cell)


def _whole(cells: Cells, name: str, most: int) -> int | None:
    value = _value(cells, name)
    if value is None:
        return None
    if not (isinstance(value, int | float) and 0 <= value <= most and value == int(value)):
        raise ValueError(f"{name} must be a whole number from 0 to {most}, not {value!r:.80}")
    return int(value)


def _flat(cells: Cells, name: str, space: Flat) -> Floats | None:
    value = _value(cells, name)
    if value is None:
        return None
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(own, int | float | None) for own in values):
        raise ValueError(f"{name} must be a flat list of numbers, not {value!r:.80}")
    if len(values) != space.width:
        raise ValueError(f"{name} has {len(values)} numbers, and the policy's {name} has {space.width}")
    for leaf in space.leaves:
        for own in values[leaf.columns]:
            if own is None and leaf.is_optional and leaf.kind == "numbers":
                continue
            if own is None or not abs(own) <= MAX_MAGNITUDE:
                raise ValueError(f"{name} holds a number that is not finite, or is beyond {MAX_MAGNITUDE:g}")
            if leaf.kind != "numbers" and own != int(own):
                raise ValueError(f"{name} is outside its space")
    flat = np.array(values, np.float32)
    if not space.holds(flat):
        raise ValueError(f"{name} is outside its space")
    return flat
