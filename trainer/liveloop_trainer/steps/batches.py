"""Batches that are measured in steps, and hold segments beside lone steps."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from liveloop_core.config import PolicyConfig, Segmentation
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.outcomes import INVALID, Outcomes
from liveloop_core.log.step_rows import as_record, credited, segment_rows
from liveloop_core.privacy.fence import Guards
from liveloop_core.privacy.lineage import Source
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.ledger_pb2 import ReadyGroup, ReadySegment
from liveloop_trainer.batching.batches import Batch, Batches
from liveloop_trainer.journal import unfinished_update
from liveloop_trainer.steps.backlog import Backlog

_ENTRIES_PER_READ = 64


@dataclass(kw_only=True)
class StepBatch(Batch):
    """Its first samples are lone steps, which are answers. The rest are segments."""

    policy: str
    credited: list[list[int]] = field(default_factory=list)  # for each segment, the attempts of its steps
    invalid_steps: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self._lone_count + sum(len(attempts) for attempts in self.credited)

    def count(self, fates: list[str]) -> Counter[str]:
        lone = self._lone_count
        counts = Counter(invalid=len(self.invalid) + len(self.invalid_steps))
        counts.update(fates[:lone])
        for attempts, fate in zip(self.credited, fates[lone:], strict=True):
            counts[fate] += len(attempts)
        return +counts  # without the zeros

    def enter_fates(
        self, change: Change, keys: Keys, config: PolicyConfig, fates: list[str], version: int | None
    ) -> None:
        lone = self._lone_count
        groups = {entry: group for entry, group in self.groups.items() if group.choices}
        Batch(groups, self.samples[:lone], self.invalid).enter_fates(
            change, keys, config, fates[:lone], version
        )
        outcomes = Outcomes()
        outcomes.settle(self.invalid_steps, INVALID)
        for attempts, fate in zip(self.credited, fates[lone:], strict=True):
            outcomes.settle(attempts, fate)
        outcomes.enter(change, keys, version)
        change.add_many("XDEL", keys.ready, [entry for entry in self.groups if entry not in groups])
        steps = sum(group.segment.steps for group in self.groups.values())
        change.add("HINCRBY", keys.counts, "ready", -steps)

    @property
    def _lone_count(self) -> int:
        return len(self.samples) - len(self.credited)

    @cached_property
    def _segments(self) -> list[ReadySegment]:
        """By a sample's group. That of a lone step is blank."""
        return [group.segment for group in self.groups.values()]

    def _source(self, sample: Sample) -> Source:
        source = super()._source(sample)
        segment = self._segments[sample.group]
        if not segment.steps:
            return source
        rows = segment_rows(segment)
        nonce = int(rows["attempt"][0]).to_bytes(8)
        first = InferenceId(self.policy, created_ms=segment.first_ms, nonce=nonce, is_step=True)
        return source._replace(
            id=str(first) if segment.first_ms else None,  # an earlier release did not note the time
            first_step=int(rows["step"][0]),
            steps=len(rows) - 1,
        )


class StepBatches(Batches):
    def __init__(
        self, lease: Lease, instance: str, config: PolicyConfig, segmentation: Segmentation, scorer: Scorer
    ) -> None:
        super().__init__(lease, instance, config, scorer)
        self._instance = instance
        self._backlog = Backlog(lease)
        self._prefers_fresh = not segmentation.whole_episodes
        self._size = max(config.train.batch_size, segmentation.length)
        self._taken = unfinished_update(lease.client, lease.keys).last_entry

    def bound(self) -> None:
        """Just over two batches are left, so that `next` still sees that it is behind."""
        super().bound()
        if self._prefers_fresh:
            with self._lock:
                self._backlog.shed(self._taken, 3 * self._size, 2 * self._size + 1)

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

    def _fill(self, chosen: dict[str, ReadyGroup], guards: Guards) -> Batch:
        lone = super()._fill(chosen, guards)
        batch = StepBatch(chosen, lone.samples, lone.invalid, lone.faults, guards, policy=self._instance)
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
