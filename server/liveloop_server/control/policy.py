"""A control policy as a replica serves it. A step's path: check, version, batch, networks, log."""

import asyncio
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from liveloop_core.config import ControlConfig
from liveloop_core.errors import InvalidRequest, Unavailable
from liveloop_core.gates.canary.arms import unit_of
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.watchdog import HUNG, Watchdog
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.control.acting import Acting, Actions, Terms, Work
from liveloop_server.control.backlog import Backlog
from liveloop_server.control.batcher import Batcher
from liveloop_server.control.checking import ActRequest, Checked, Flags, Positions
from liveloop_server.control.fields import Fields
from liveloop_server.control.labels import check_metadata
from liveloop_server.control.states import States
from liveloop_server.exploration import is_logged
from liveloop_server.policy import Policy, Surroundings
from liveloop_server.tracing import note_actions
from liveloop_server.versions import Use

MAX_STEPS = 4096  # in a request, and in a batch
MAX_BATCH_BYTES = 8 << 20
_LIGHT_WORK = 20_000_000  # steps times parameters: a few milliseconds
_PIXEL_WORK = 100  # the convolutions' multiplications for a byte, in the actor and the critic
_FEW_RECORDS = 64
_INPUTS = ("observation", "critic_observation", "candidates", "executed_action", "reward", "target_return")


@dataclass(frozen=True)
class ActReply:
    version: int  # the live one, or the one that was named
    versions: list[int]  # of each step; empty unless any differs from that
    actions: Actions
    has_ended: Flags
    errors: dict[int, InvalidRequest]  # by position
    backlog: dict[str, int] | None


class ControlPolicy(Policy):
    config: ControlConfig
    sampler: ControlSampler

    def __init__(
        self, name: str, config: ControlConfig, sampler: ControlSampler, around: Surroundings
    ) -> None:
        super().__init__(name, config, sampler, around)
        self.fields, self._states = (
            Fields(config, sampler.spaces, sampler.first_spaces),
            States(name, sampler),
        )
        step_bytes = sampler.row_type.itemsize + self._states.contents.itemsize
        self.max_steps = max(1, min(MAX_STEPS, MAX_BATCH_BYTES // step_bytes, config.max_queue))
        self._backlog = Backlog(self.queries)
        self._acting = Acting(name, sampler, self._states, self._log)
        self._batcher = Batcher(self._run, self._abandon, self.max_steps, config.max_queue)
        self._watchdog = Watchdog(name, is_on_cpu=True)

    @property
    def is_ready(self) -> bool:
        return super().is_ready and not self.is_hung

    @property
    def is_hung(self) -> bool:
        return self._watchdog.is_hung

    def close(self) -> None:
        self._watchdog.close()
        super().close()

    def require_room(self, count: int) -> None:
        """Before the steps are read."""
        if count > self.max_steps:
            message = f"a request to {self.name} holds at most {self.max_steps} steps, not {count}"
            raise InvalidRequest(message, param="steps", code="too_many_steps")

    async def act(self, request: ActRequest, fixed_version: int | None) -> ActReply:
        if self.is_hung:
            raise Unavailable(HUNG)
        if not request.episode_ids:  # a simulator that waits for the trainer asks so
            async with self.versions.use(fixed_version) as use:
                return ActReply(
                    use.version, [], self._acting.nothing(), np.zeros(0, bool), {}, self._behind()
                )
        checked = Checked(request, self.config, self.sampler, self.fields, self._states)
        work = Work(
            checked.rows,
            checked.states,
            request.episode_ids,
            request.tasks,
            checked.wants_attention,
            request.users,
            check_metadata(request.metadata, checked),
        )
        kept = (~checked.is_refused).nonzero()[0]
        async with self.versions.use(fixed_version) as use:
            parts = self._divide(request, kept, use)
            actions = await self._submit(work, parts)
        versions = np.full(len(checked.rows), use.version)
        for terms, at in parts.items():
            versions[at] = terms.version
        note_actions(actions.ids, versions, request.episode_ids)
        if request.capture and not all(request.episode_ids):  # only a lone step is rewarded by its id
            try:
                await self._outbox.secure()
            except asyncio.CancelledError:
                self._abandon(actions)
                raise
        if not all(actions.ids):
            _blame_overflows(checked, actions)
        return ActReply(
            use.version,
            versions.tolist() if (versions != use.version).any() else [],
            actions,
            checked.has_ended & ~checked.is_refused,
            checked.errors,
            self._behind(),
        )

    def _abandon(self, actions: Actions) -> None:
        """They are logged, and their caller has gone."""
        self.note_unread(actions.ids)

    def _behind(self) -> dict[str, int] | None:
        steps = self._backlog.steps()
        return None if steps is None else {"steps": steps, "batch_size": self.config.train.batch_size}

    def _divide(self, request: ActRequest, kept: Positions, use: Use) -> dict[Terms, Positions]:
        """A request holds steps of many users and episodes. Each has its own arm, and is logged or not."""
        is_split = bool(use.split.versions) and not use.is_fixed
        if not is_split and self.config.capture.rate == 1:
            return {Terms(use.arm, request.capture): kept} if len(kept) else {}
        parts: dict[Terms, list[int]] = {}
        for at in kept.tolist():
            episode_id = request.episode_ids[at]
            unit = unit_of(request.users[at], episode_id, self.config.release.canary.sticky)
            arm = use.split.assign(unit, use.version, episode_id) if is_split else use.arm
            capture = request.capture and is_logged(self.name, self.config, episode_id)
            parts.setdefault(Terms(arm, capture), []).append(at)
        return {terms: np.array(positions) for terms, positions in parts.items()}

    async def _submit(self, work: Work, parts: dict[Terms, Positions]) -> Actions:
        count = len(work.rows)
        if [len(at) for at in parts.values()] == [count]:
            return await self._batcher.submit(next(iter(parts)), work, count, work.metadata_size)
        self._batcher.require_room(sum(map(len, parts.values())))
        works = {terms: work.only(at) for terms, at in parts.items()}
        answers = await asyncio.gather(
            *(
                self._batcher.submit(terms, own, len(own.rows), own.metadata_size)
                for terms, own in works.items()
            )
        )
        actions = self._acting.nothing().spread(np.zeros(0, np.intp), count)
        for at, answer in zip(parts.values(), answers, strict=True):
            actions.fill(at, answer)
        return actions

    async def _run(self, terms: Terms, works: list[Work]) -> list[Actions]:
        whole = Work.join(works)
        # For a small network the hand-over to a thread would cost more than the work.
        step_work = self.sampler.parameter_count + _PIXEL_WORK * self.sampler.spaces.picture_bytes
        is_light = len(whole.rows) * step_work <= _LIGHT_WORK
        is_light &= whole.episode_ids.count("") <= _FEW_RECORDS
        # Of other networks, the weights do not tell how long a step takes.
        if is_light and self.config.network in ("mlp", "lstm", "gru"):
            actions = self._act_watched(terms, whole)
        else:
            actions = await asyncio.to_thread(self._act_watched, terms, whole)
        ends = accumulate((len(work.rows) for work in works), initial=0)
        return [actions.between(start, end) for start, end in pairwise(ends)]

    def _act_watched(self, terms: Terms, work: Work) -> Actions:
        with self._watchdog.step():
            return self._acting(terms, work)

    def _log(self, records: list[Record], steps: int) -> None:
        self._outbox.send([(self.name, record) for record in records])
        self._backlog.note(steps, len(records))


def _blame_overflows(checked: Checked, actions: Actions) -> None:
    """On the input with the largest number."""
    for at, step_id in enumerate(actions.ids):
        if not step_id and at not in checked.errors:
            inputs = {name: checked.rows[name][at] for name in _INPUTS} | {"state": checked.states[at]}
            largest = max(inputs, key=lambda name: np.nanmax(np.abs(inputs[name], dtype=float), initial=0))
            checked.refuse(np.array([at]), (largest,), "makes the network give numbers that are not finite")
