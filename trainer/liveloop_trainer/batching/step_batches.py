"""A control policy's batches, which are measured in steps, and hold segments beside lone steps."""

from dataclasses import replace
from statistics import fmean

from liveloop_core.config import ControlConfig
from liveloop_core.log.outcomes import INVALID, Outcomes
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_proto.v1.ledger_pb2 import ReadyGroup
from liveloop_trainer.batching.backlog import Backlog
from liveloop_trainer.batching.batches import Batch, Batches
from liveloop_trainer.join.step_rows import as_record, credited
from liveloop_trainer.journal import unfinished_update
from liveloop_trainer.samples import Sample

_ENTRIES_PER_READ = 64


class StepBatches(Batches):
    def __init__(self, lease: Lease, instance: str, config: ControlConfig, scorer: Scorer) -> None:
        super().__init__(lease.client, instance, config, scorer, lease.token)
        self._backlog = Backlog(lease)
        self._prefers_fresh = config.train.algorithm != "hindsight"
        self._size = max(config.train.batch_size, config.train.segment_length)
        self._taken = unfinished_update(lease.client, lease.keys).last_entry

    def bound(self) -> None:
        """Just over two batches are left, so that `next` still sees that it is behind."""
        super().bound()
        if self._prefers_fresh:
            with self._lock:
                self._backlog.shed(self._taken, 3 * self._size, 2 * self._size + 1)

    def consume(self, change: Change, batch: Batch, fates: list[str], version: int | None) -> None:
        lone = len(batch.samples) - len(batch.credited)
        groups = {entry: group for entry, group in batch.groups.items() if group.choices}
        super().consume(
            change, replace(batch, groups=groups, samples=batch.samples[:lone]), fates[:lone], version
        )
        outcomes = Outcomes()
        outcomes.settle(batch.invalid_steps, INVALID)
        for attempts, fate in zip(batch.credited, fates[lone:], strict=True):
            outcomes.settle(attempts, fate)
        outcomes.enter(change, self._keys, version)
        change.add_many("XDEL", self._keys.ready, [entry for entry in batch.groups if entry not in groups])
        steps = sum(group.segment.steps for group in batch.groups.values())
        change.add("HINCRBY", self._keys.counts, "ready", -steps)

    def _choose(self, begun: str) -> dict[str, ReadyGroup]:
        """Of more than two batches of segments, only the newest batch is kept."""
        if self._prefers_fresh and not begun:
            self._backlog.shed("", 2 * self._size, self._size)
        size, count = self._config.train.batch_size, self._backlog.count()
        if count < size and not begun:
            if not (oldest := next(self._ready.groups(1), None)):
                return {}
            if not self._has_waited(oldest[0], is_alone=count == len(oldest[1].choices) == 1):
                return {}
        groups, steps = {}, 0
        for entry, group in self._ready.groups(_ENTRIES_PER_READ):
            groups[entry] = group
            steps += len(group.choices) + group.segment.steps
            if steps >= size or entry == begun:
                break
        return groups

    def _fill(self, batch: Batch) -> Batch:
        super()._fill(batch)
        for number, group in enumerate(batch.groups.values()):
            if not group.segment.steps:
                continue
            answer = Answer(as_record(group.segment))
            if fault := self._fault(answer):
                batch.faults[answer.record.id] = fault
                batch.invalid_steps += credited(group.segment)
            else:
                batch.samples.append(Sample(answer, fmean(answer.output.rewards), number))
                batch.credited.append(credited(group.segment))
        return batch
