"""From a caller's steps to rows for the sampler, and an error for each step that cannot be one."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from liveloop_core.config import ControlConfig
from liveloop_core.errors import InvalidRequest
from liveloop_policies.control.sampler import ControlSampler
from liveloop_server.control.fields import Field, Fields, Key
from liveloop_server.control.states import FORMAT, Carried, States

MAX_LABEL = 256
MAX_ATTENDED = 16  # steps of a request
MAX_ATTENTION = 1 << 22  # numbers in a reply, unless one step has more

Positions = npt.NDArray[np.intp]
Flags = npt.NDArray[np.bool_]


class Part(NamedTuple):
    """One field of some steps."""

    key: Key
    at: Positions
    values: npt.NDArray[Any] | None  # one row for each of those steps; None where they are not numbers


@dataclass
class ActRequest:
    """As either transport reads it. Each list has an item for every step, which is empty if absent."""

    episode_ids: list[str]
    tasks: list[str]
    states: list[bytes]
    capture: bool
    parts: list[Part] = field(default_factory=list)
    users: list[str] = field(default_factory=list)
    metadata: list[str] = field(default_factory=list)  # as JSON

    def __post_init__(self) -> None:
        self.users = self.users or [""] * len(self.episode_ids)
        self.metadata = self.metadata or [""] * len(self.episode_ids)


class Checked:
    """A step keeps the first error that it meets."""

    def __init__(
        self,
        request: ActRequest,
        config: ControlConfig,
        sampler: ControlSampler,
        fields: Fields,
        states: States,
    ) -> None:
        self._request, self._fields, count = request, fields, len(request.episode_ids)
        self.errors: dict[int, InvalidRequest] = {}
        self.is_refused, self.wants_attention = np.zeros((2, count), bool)
        self.rows = rows = np.zeros(count, sampler.row_type)
        rows["action_mask"] = True
        self._lengths: dict[Key, Positions] = {key: np.zeros(count, np.intp) for key in fields}  # 0: absent
        for part in request.parts:
            self._take(part)
        self.has_ended = rows["terminated"] | rows["truncated"]
        self._check_labels()
        self._check_attention(config)
        self._check_place()
        self._check_presence()
        if sampler.spaces.choices:
            self._check_mask(sampler.spaces.choices)
        carried = self._read_states(states, is_needed=sampler.state_size > 0)
        self.states = carried["network"].copy()
        self._fill_in(carried, 0.0 if config.rewards.missing == "drop" else config.rewards.missing)

    def refuse(self, which: Positions | Flags, key: Key, complaint: str) -> None:
        at = which.nonzero()[0] if which.dtype == bool else which
        if len(at):
            param = ".".join(key)[:300]
            error = InvalidRequest(f"{param} {complaint}", param=param)
            self.errors |= dict.fromkeys(at[~self.is_refused[at]].tolist(), error)
            self.is_refused[at] = True

    def _take(self, part: Part) -> None:
        key, at, values = part
        if not (expected := self._fields.get(key)):
            self.refuse(at, key, self._fields.why_not(key))
        elif values is None or not expected.fits(values.shape[1:]):
            shape = "" if values is None else f", and has the shape {values.shape[1:]}"
            self.refuse(at, key, f"must be {expected.form}{shape}")
        else:
            self.refuse(at[self._lengths[key][at] > 0], key, "is given twice")
            self._lengths[key][at] = values.shape[1] if expected.shape else 1
            self._store(key, expected, at, values)

    def _store(self, key: Key, expected: Field, at: Positions, values: npt.NDArray[Any]) -> None:
        with np.errstate(invalid="ignore"):
            flat = values.reshape(len(at), -1).astype(np.float64)
            is_good = (flat >= expected.low) & (flat <= expected.high)
            if expected.is_whole:
                is_good &= flat == np.floor(flat)
                flat -= expected.low
        if not is_good.all():
            self.refuse(at[~is_good.all(1)], key, f"must be {expected.meaning}")
            flat[~is_good] = 0
        column = self.wants_attention if key[0] == "attention" else self.rows[key[0]]
        if expected.columns:
            column[at, expected.columns] = flat
        elif expected.shape:
            column[at, : values.shape[1]] = flat.reshape(values.shape)
        else:
            column[at] = flat[:, 0]

    def _has(self, *key: str) -> Flags:
        return self._lengths[key] > 0

    def _check_labels(self) -> None:
        for name, labels in (("episode_id", self._request.episode_ids), ("task", self._request.tasks)):
            if max(map(len, labels), default=0) > MAX_LABEL:
                is_long = np.array([len(label) > MAX_LABEL for label in labels])
                self.refuse(is_long, (name,), f"is longer than {MAX_LABEL} characters")

    def _check_attention(self, config: ControlConfig) -> None:
        key, asking = ("attention",), self.wants_attention.nonzero()[0]
        if config.network != "decision_transformer":
            self.refuse(asking, key, 'needs a policy with network = "decision_transformer"')
        numbers = config.layers * config.transformer.heads * (3 * config.transformer.context) ** 2
        most = max(1, min(MAX_ATTENDED, MAX_ATTENTION // numbers))
        self.refuse(asking[most:], key, f"is given for at most {most} of a request's steps")

    def _check_place(self) -> None:
        rows, is_first = self.rows, self.rows["step"] == 0
        in_episode = np.fromiter(map(bool, self._request.episode_ids), bool, len(rows))
        self.refuse(in_episode & ~self._has("step"), ("step",), "is needed with an episode_id")
        self.refuse(~in_episode & ~is_first, ("episode_id",), "is needed for a step after 0")
        if is_first.any():
            too_soon = {name: rows[name] != 0 for name in ("reward", "terminated", "truncated")}
            for name, is_given in (too_soon | {"executed_action": self._has("executed_action")}).items():
                self.refuse(is_first & is_given, (name,), "is about the action before, and step 0 has none")

    def _check_presence(self) -> None:
        for key in self._fields:
            # The critic serves only training.
            if key[0] == "observation" or (key[0] == "critic_observation" and self._request.capture):
                self.refuse(~self._has(*key), key, "is missing")
            elif key[0] == "candidates":
                self.refuse(~self._has(*key) & ~self.has_ended, key, "is missing")
            elif key[0] == "target_return":
                self.refuse(~self._has(*key) & (self.rows["step"] == 0), key, "is needed at step 0")

    def _check_mask(self, sizes: tuple[int, ...]) -> None:
        key, mask = ("action_mask",), self.rows["action_mask"]
        if (offered := self._lengths.get(("candidates",))) is not None:
            differs = self._has(*key) & (self._lengths[key] != offered) & ~self.has_ended
            self.refuse(differs, key, "must be as long as candidates")
            mask &= np.arange(sizes[0]) < offered[:, None]
        mask[self.has_ended] = True
        if not mask.all():
            has_choice = np.logical_or.reduceat(mask, np.cumsum((0, *sizes[:-1])), axis=1)
            self.refuse(has_choice.min(1) == 0, key, "allows no action")

    def _read_states(self, states: States, is_needed: bool) -> Carried:
        key, steps = ("state",), self.rows["step"]
        carried, damaged = states.read(self._request.states, self._request.episode_ids, steps.tolist())
        later = np.array([at for at in damaged if self._request.states[at][0] > FORMAT], np.intp)
        self.refuse(later, key, "is damaged, or is in a later format than this release reads: upgrade it")
        complaint = "is damaged, or was given out for another policy, episode or step"
        self.refuse(np.array(damaged, np.intp), key, complaint)
        if is_needed:
            self.refuse(~np.isfinite(carried["network"]).all(1), key, complaint)
            is_missing = (carried["format"] == 0) & (steps > 0)
            self.refuse(is_missing, key, "is missing: pass back the one from the step before")
        return carried

    def _fill_in(self, carried: Carried, silence: float) -> None:
        rows = self.rows
        rows["follows"] = carried["attempt"]
        if silence:
            rows["reward"][~self._has("reward") & (rows["step"] > 0)] = silence
        if (is_reported := self._has("executed_action")).any():
            is_as_told = (carried["format"] > 0) & (rows["executed_action"] == carried["action"]).all(1)
            rows["overridden"] = is_reported & ~is_as_told
            rows["executed_action"][is_as_told] = 0
