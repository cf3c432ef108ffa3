"""One batch of checked steps: through the networks, into the log, and back as actions and states."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from liveloop_core.gates.canary.arms import Arm
from liveloop_core.log.ids import InferenceId, StepIds
from liveloop_core.log.step_rows import Steps
from liveloop_policies.control.sampler import Acted, ControlSampler, Floats
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.control.checking import Flags, Positions
from liveloop_server.control.owners import owners
from liveloop_server.control.states import States

logger = logging.getLogger(__name__)


class Terms(NamedTuple):
    """What the steps of a batch have in common."""

    arm: Arm
    capture: bool

    @property
    def version(self) -> int:
        return self.arm.version


@dataclass
class Work:
    rows: Steps
    states: Floats
    episode_ids: list[str]
    tasks: list[str]
    wants_attention: Flags
    users: list[str]
    metadata: list[str]

    @property
    def metadata_size(self) -> int:
        return sum(map(len, self.metadata))

    def only(self, at: Positions) -> "Work":
        places = at.tolist()
        labels = (self.episode_ids, self.tasks, self.users, self.metadata)
        episode_ids, tasks, users, metadata = ([own[place] for place in places] for own in labels)
        attention = self.wants_attention[at]
        return Work(self.rows[at], self.states[at], episode_ids, tasks, attention, users, metadata)

    @classmethod
    def join(cls, works: Sequence["Work"]) -> "Work":
        if len(works) == 1:
            return works[0]
        return cls(
            np.frombuffer(bytearray().join(work.rows.tobytes() for work in works), works[0].rows.dtype),
            np.concatenate([work.states for work in works]),
            list(chain.from_iterable(work.episode_ids for work in works)),
            list(chain.from_iterable(work.tasks for work in works)),
            np.concatenate([work.wants_attention for work in works]),
            list(chain.from_iterable(work.users for work in works)),
            list(chain.from_iterable(work.metadata for work in works)),
        )


@dataclass
class Actions:
    """A step that got none has an empty id and state, and zeros."""

    ids: list[str]
    values: npt.NDArray[Any]  # in the action space's shape and type
    logprobs: Floats
    states: list[bytes]
    attention: dict[int, list[Floats]] = field(default_factory=dict)  # by position, then by layer

    def between(self, start: int, end: int) -> "Actions":
        attention = {at - start: layers for at, layers in self.attention.items() if start <= at < end}
        cut = slice(start, end)
        return Actions(self.ids[cut], self.values[cut], self.logprobs[cut], self.states[cut], attention)

    def spread(self, at: Positions, count: int) -> "Actions":
        """To these positions among `count` steps."""
        values = np.zeros((count, *self.values.shape[1:]), self.values.dtype)
        wider = Actions([""] * count, values, np.zeros(count, np.float32), [b""] * count)
        wider.fill(at, self)
        return wider

    def fill(self, at: Positions, part: "Actions") -> None:
        self.values[at], self.logprobs[at] = part.values, part.logprobs
        for place, step_id, state in zip(at.tolist(), part.ids, part.states, strict=True):
            self.ids[place], self.states[place] = step_id, state
        self.attention |= {int(at[place]): layers for place, layers in part.attention.items()}


class Acting:
    """One call at a time."""

    def __init__(
        self, policy: str, sampler: ControlSampler, states: States, log: Callable[[list[Record], int], None]
    ) -> None:
        self._policy, self._sampler, self._states, self._log = policy, sampler, states, log

    def nothing(self) -> Actions:
        none = np.zeros((0, self._sampler.spaces.action.width), np.float32)
        return Actions([], self._sampler.spaces.as_actions(none), np.zeros(0, np.float32), [])

    def __call__(self, terms: Terms, work: Work) -> Actions:
        acted, rows = self._act(work.rows, work.states, terms.version), work.rows
        outputs = (acted.states, rows["distribution"], rows["action"], rows["logprob"], rows["value"])
        if all(np.isfinite(output).all() for output in outputs):
            return self._give_out(terms, work, acted)
        is_finite = np.all(
            [np.isfinite(output.reshape(len(rows), output[0].size)).all(1) for output in outputs], 0
        )
        if not len(at := is_finite.nonzero()[0]):
            return self.nothing().spread(at, len(rows))
        finite = self._give_out(terms, work.only(at), Acted(acted.actions[at], acted.states[at], []))
        return finite.spread(at, len(rows))

    def _act(self, rows: Steps, states: Floats, version: int) -> Acted:
        """A row that makes the network fail, as a forged state can, is found by halving and left as NaN."""
        try:
            return self._sampler.act(rows, states, version)
        except Exception as error:  # a user's network can fail in any way
            if not (half := len(rows) // 2):
                logger.warning("%s@%d fails on a step: %.300s", self._policy, version, error)
                rows["logprob"] = np.nan
                return Acted(rows["action"], states, [])
        parts = [self._act(rows[cut], states[cut], version) for cut in (slice(half), slice(half, None))]
        return Acted(
            np.concatenate([p.actions for p in parts]), np.concatenate([p.states for p in parts]), []
        )

    def _give_out(self, terms: Terms, work: Work, acted: Acted) -> Actions:
        rows, values = work.rows, self._sampler.spaces.as_actions(acted.actions)
        ids = self._capture(terms, work)
        carried = np.empty(len(rows), self._states.contents)
        carried["attempt"], carried["network"] = rows["attempt"], acted.states
        carried["action"] = acted.actions if self._sampler.spaces.choices else values.reshape(len(rows), -1)
        states = self._states.write(
            carried, owners(work.episode_ids, work.users), (rows["step"] + 1).tolist()
        )
        logprobs, has_ended = rows["logprob"].copy(), rows["terminated"] | rows["truncated"]
        values[has_ended], logprobs[has_ended] = 0, 0
        for at in (has_ended | (rows["attempt"] == 0)).nonzero()[0].tolist():
            states[at] = b""
        return Actions(ids, values, logprobs, states, self._attention(terms, work))

    def _attention(self, terms: Terms, work: Work) -> dict[int, list[Floats]]:
        """In passes of its own, as it is far too large to compute for a whole batch."""
        attention = {}
        for at in work.wants_attention.nonzero()[0].tolist():
            layers = self._sampler.act(work.rows[[at]], work.states[[at]], terms.version, True).attention
            attention[at] = [layer[0] for layer in layers]
        return attention

    def _capture(self, terms: Terms, work: Work) -> list[str]:
        """Gives each step its id, and each step of an episode its attempt."""
        ids = [""] * len(work.rows)
        records: list[Record] = []
        if all(work.episode_ids):
            ids = self._name_steps(terms, work, records)
        else:
            if len(at := np.flatnonzero(list(map(bool, work.episode_ids)))):
                texts = self._name_steps(terms, in_episodes := work.only(at), records)
                work.rows["attempt"][at] = in_episodes.rows["attempt"]
                for place, text in zip(at.tolist(), texts, strict=True):
                    ids[place] = text
            ids = [text or self._name_lone(terms, work, place, records) for place, text in enumerate(ids)]
        arm = terms.arm.assignment(explore_probability=1)
        for record in records:
            record.policy = record.instance = self._policy
            record.assignment.CopyFrom(arm)
            if record.outputs and record.outputs[0].deterministic:
                record.assignment.explore_probability = 0
        if records:
            self._log(records, len(ids))
        return ids

    def _name_steps(self, terms: Terms, work: Work, records: list[Record]) -> list[str]:
        ids = StepIds(self._policy, len(work.rows), terms.capture)
        work.rows["attempt"] = ids.attempts
        if terms.capture:
            record = Record(
                id=ids.record_id, created_ms=ids.created_ms, version=terms.version, dtype="float32"
            )
            record.control.CopyFrom(self._sampler.pack(work.rows))
            record.control.episode_ids.extend(work.episode_ids)
            record.control.tasks.extend(work.tasks if any(work.tasks) else [])
            record.control.users.extend(work.users if any(work.users) else [])
            record.control.metadata.extend(work.metadata if any(work.metadata) else [])
            records.append(record)
        return ids.texts()

    def _name_lone(self, terms: Terms, work: Work, at: int, records: list[Record]) -> str:
        row = work.rows[at]
        is_greedy = bool(row["deterministic"])
        own = InferenceId(self._policy, 1, terms.capture, is_greedy, positions=self._positions(row))
        text = str(own)
        if terms.capture:
            record = self._sampler.lone_record(work.rows[at : at + 1])
            record.id, record.created_ms, record.context.task = text, own.created_ms, work.tasks[at]
            record.context.user = work.users[at]
            record.context.metadata = work.metadata[at]
            records.append(record)
        return text

    def _positions(self, row: np.void) -> int:
        """The length of its ranked list, which is short where few candidates were allowed. 0: it is none."""
        show = self._sampler.spaces.show
        return min(show, int(row["action_mask"].sum())) if show else 0
