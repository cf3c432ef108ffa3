"""From a caller's steps to rows for the sampler, and an error for each step that cannot be one."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from liveloop_core.config import ControlConfig
from liveloop_core.errors import InvalidRequest
from liveloop_policies.control.sampler import ControlSampler
from liveloop_server.control.fields import MAX_LABEL, Field, Fields, Key
from liveloop_server.control.owners import owners
from liveloop_server.control.states import FORMAT, Carried, States
from liveloop_server.control.values import Flags, Part, Positions, stored

__all__ = ["ActRequest", "Checked", "Flags", "Positions"]

MAX_ATTENDED = 16  # steps of a request
MAX_ATTENTION = 1 << 22  # numbers in a reply, unless one step has more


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
        self._lengths: dict[Key, Positions] = defaultdict(lambda: np.zeros(count, np.intp))  # 0: absent
        for part in request.parts:
            self._take(part)
        self.has_ended = rows["terminated"] | rows["truncated"]
        self._check_labels()
        self._check_attention(config)
        self._check_place()
        self._check_presence()
        self._offered = self._count_candidates()
        self._mark_absent_numbers()
        if sampler.spaces.show:
            self._check_shown()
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
        key = self._fields.renamed.get(part.key, part.key)
        expected = self._fields.find(key)
        part = part._replace(key=key)
        at = part.at
        values = part.values
        if values is not None and values.shape[1:2] == (self._fields.tuples.get(key),):
            for place in range(values.shape[1]):  # a Tuple whose parts are alike comes as one array
                own = part.in_place(place)
                if len(own.at):
                    self._take(own)
        elif not expected:
            self.refuse(at, *self._fields.why_not(key))
        elif values is None or not expected.fits(values.shape[1:]):
            shape = "" if values is None else f", and has the shape {values.shape[1:]}"
            self.refuse(at, key, f"must be {expected.form}{shape}")
        else:
            self.refuse(at[self._lengths[key][at] > 0], key, "is given twice")
            self._lengths[key][at] = values.shape[1] if expected.may_be_shorter else 1
            if values.size:
                self._store(part, expected)

    def _store(self, part: Part, expected: Field) -> None:
        key, at = part.key, part.at
        values, is_good = stored(part, expected)
        if not is_good.all():
            self.refuse(at[~is_good], key, f"must be {expected.meaning}")
        if expected.first_length:
            left_out = (0, expected.shape[-1] - values.shape[-1])
            values = np.pad(values, [*[(0, 0)] * (values.ndim - 1), left_out], constant_values=np.nan)
        column = self.wants_attention if key[0] == "attention" else self.rows[expected.column or key[0]]
        if not expected.shape and not expected.columns:
            column[at] = values
            return
        start = expected.columns.start if expected.columns else 0
        if key[0] == "candidates":
            values = values.reshape(*values.shape[:2], -1)
            column[at, : values.shape[1], start : start + values.shape[2]] = values
        else:
            values = values.reshape(len(at), -1)
            column[at, start : start + values.shape[1]] = values

    def _has(self, *key: str) -> Flags:
        return self._lengths[key] > 0

    def _has_any(self, name: str) -> Flags:
        found = np.zeros(len(self.rows), bool)
        for key in self._fields.under(name):
            found |= self._has(*key)
        return found

    def _check_labels(self) -> None:
        request = self._request
        named = {"episode_id": request.episode_ids, "task": request.tasks, "user": request.users}
        for name, labels in named.items():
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
            too_soon = {name: rows[name] != 0 for name in ("reward", "terminated", "truncated", "fallback")}
            for name, is_given in (too_soon | {"executed_action": self._has_any("executed_action")}).items():
                self.refuse(is_first & is_given, (name,), "is about the action before, and step 0 has none")

    def _check_presence(self) -> None:
        needed = {
            "observation": True,
            "critic_observation": self._request.capture,  # the critic serves only training
            "candidates": ~self.has_ended,
            "executed_action": self._has_any("executed_action"),  # all of its parts, or none
        }
        if self._fields.under("candidates"):
            self.refuse(~self._has_any("candidates") & ~self.has_ended, ("candidates",), "is missing")
        for name, is_needed in needed.items():
            for key in self._fields.under(name):
                if not self._fields[key].is_optional:
                    self.refuse(~self._has(*key) & is_needed, key, "is missing")
        key = ("target_return",)
        if key in self._fields:
            self.refuse(~self._has(*key) & (self.rows["step"] == 0), key, "is needed at step 0")

    def _count_candidates(self) -> Positions:
        keys = self._fields.under("candidates")
        offered = np.zeros(len(self.rows), np.intp)
        for key in keys:
            offered = np.maximum(offered, self._lengths[key])
        for key in keys:
            is_short = self._has(*key) & (self._lengths[key] < offered)
            self.refuse(is_short, key, "must have a value or null for each candidate")
        return offered

    def _mark_absent_numbers(self) -> None:
        for key, expected in self._fields.items():
            if not expected.is_optional or expected.kind == "category":
                continue
            column = self.rows[key[0]][..., expected.columns]
            is_absent = ~self._has(*key)
            if key[0] == "candidates":
                is_absent = is_absent[:, None] & (np.arange(column.shape[1]) < self._offered[:, None])
            column[is_absent] = np.nan

    def _check_shown(self) -> None:
        places = np.sort(self.rows["executed_action"], 1)  # 0 is an empty place
        repeats = (places[:, 1:] == places[:, :-1]) & (places[:, 1:] > 0)
        self.refuse(repeats.any(1), ("executed_action",), "names a candidate twice")

    def _check_mask(self, sizes: tuple[int, ...]) -> None:
        key, mask = ("action_mask",), self.rows["action_mask"]
        offered = self._offered
        if self._fields.under("candidates"):
            differs = self._has(*key) & (self._lengths[key] != offered) & ~self.has_ended
            self.refuse(differs, key, "must be as long as candidates")
            mask &= np.arange(sizes[0]) < offered[:, None]
        mask[self.has_ended] = True
        if not mask.all():
            has_choice = np.logical_or.reduceat(mask, np.cumsum((0, *sizes[:-1])), axis=1)
            self.refuse(has_choice.min(1) == 0, key, "allows no action")

    def _read_states(self, states: States, is_needed: bool) -> Carried:
        key, steps = ("state",), self.rows["step"]
        names = owners(self._request.episode_ids, self._request.users)
        carried, damaged = states.read(self._request.states, names, steps.tolist())
        later = np.array([at for at in damaged if self._request.states[at][0] > FORMAT], np.intp)
        self.refuse(later, key, "is damaged, or is in a later format than this release reads: upgrade it")
        complaint = "is damaged, or was given out for another policy, episode, user or step"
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
        is_reported = self._has_any("executed_action")
        is_fallback = rows["fallback"]
        if is_reported.any() or is_fallback.any():
            is_as_told = (carried["format"] > 0) & (rows["executed_action"] == carried["action"]).all(1)
            rows["overridden"] = (is_reported & ~is_as_told) | is_fallback
            rows["executed_action"][~rows["overridden"]] = 0
            is_unknown = is_fallback & ~is_reported
            rows["executed_action"][is_unknown] = carried["action"][is_unknown]
