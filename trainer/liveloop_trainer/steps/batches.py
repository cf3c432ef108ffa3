"""Batches that are measured in steps, and hold segments beside lone steps."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from liveloop_core.config import PolicyConfig, Segmentation
from liveloop_core.log.fates import INVALID
from liveloop_core.log.outcomes import Outcomes
from liveloop_core.log.ready import ReadyQueue, Span
from liveloop_core.log.step_rows import as_record, credited
from liveloop_core.privacy.fence import Guards
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.ledger_pb2 import ReadyGroup
from liveloop_trainer.batching.batches import Batch, Batches, Groups
from liveloop_trainer.steps.backlog import SegmentBacklog

# So many clicks, with their silence, already move a bandit about as far as one update may.
_ENOUGH_CLICKS = 32
_FEW_CLICKS = 8
_CLICKS_WAIT_MS = 1000


@dataclass(kw_only=True)
class StepBatch(Batch):
    """Its first samples are lone steps, which are answers. Segments follow, and then any silent steps."""

    credited: list[list[int]] = field(default_factory=list)  # for each segment, the attempts of its steps
    invalid_steps: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self._lone_count + sum(len(attempts) for attempts in self.credited)

    def count(self, fates: list[str]) -> Counter[str]:
        fates = fates[: len(self.queued)]
        lone = self._lone_count
        counts = Counter(invalid=len(self.invalid) + len(self.invalid_steps))
        counts.update([*fates[:lone], *(own.fate for own in self.overruled)])
        for attempts, fate in zip(self.credited, fates[lone:], strict=True):
            counts[fate] += len(attempts)
        return +counts  # without the zeros

    def dequeue(self, change: Change, queue: ReadyQueue, fates: list[str], version: int | None) -> None:
        fates = fates[: len(self.queued)]
        lone = self._lone_count
        answers = {entry: group for entry, group in self.groups.items() if group.choices}
        of_lone = Batch(answers, self.samples[:lone], self.invalid, overruled=self.overruled)
        of_lone.dequeue(change, queue, fates[:lone], version)
        outcomes = Outcomes()
        outcomes.settle(self.invalid_steps, INVALID)
        for attempts, fate in zip(self.credited, fates[lone:], strict=True):
            outcomes.settle(attempts, fate)
        entries = [entry for entry in self.groups if entry not in answers]
        steps = sum(group.segment.steps for group in self.groups.values())
        queue.remove_segments(change, entries, steps, outcomes, version)

    @property
    def _lone_count(self) -> int:
        return len(self.queued) - len(self.credited)


class StepBatches(Batches):
    def __init__(
        self,
        lease: Lease,
        instance: str,
        config: PolicyConfig,
        segmentation: Segmentation,
        scorer: Scorer,
        is_in_head: Callable[[int], bool],
    ) -> None:
        super().__init__(lease, instance, config, scorer, is_in_head)
        self._segment_backlog = SegmentBacklog(lease, self._queue)
        self._prefers_fresh = not segmentation.whole_episodes
        self._size = max(config.train.batch_size, segmentation.length)  # a batch holds whole segments

    def bound(self) -> None:
        """Just over two batches are left, so that `next` still sees that it is behind."""
        super().bound()
        if self._prefers_fresh:
            with self._lock:
                self._segment_backlog.shed(self._taken, limit=3 * self._size, kept=2 * self._size + 1)

    def _choose(self, begun: Span | None) -> Groups:
        """Of more than two batches of segments, only the newest batch is kept."""
        self._segment_backlog.forget(self._taken)
        if self._prefers_fresh and not begun:
            self._segment_backlog.shed((), limit=2 * self._size, kept=self._size)
        if not begun and not self._is_due():
            return {}
        return super()._choose(begun)

    def _waiting(self) -> int:
        """A segment counts as one, so in effect they are lone steps."""
        return self._queue.length() if self._prefers_fresh else 0

    def _gather(self, queued: Iterator[tuple[str, ReadyGroup]]) -> tuple[Groups, bool]:
        groups: Groups = {}
        steps = 0
        for entry, group in queued:
            groups[entry] = group
            steps += len(group.choices) + group.segment.steps
            if steps >= self._config.train.batch_size:
                return groups, True
        return groups, False

    def _is_alone(self, groups: Groups) -> bool:
        if self._impressions:  # one click is compared with all that is kept
            return False
        return not any(group.segment.steps for group in groups.values()) and super()._is_alone(groups)

    def _has_waited(self, entry: str, is_alone: bool) -> bool:
        if super()._has_waited(entry, is_alone):
            return True
        if self._impressions:
            # Its fit reads all that is kept, so a small batch is no noisier than a full one.
            are_lone = self._queue.inference_count() == self._queue.length()
            return are_lone and self._queue.length() >= _FEW_CLICKS and self._age_ms(entry) >= _CLICKS_WAIT_MS
        are_enough = self._queue.inference_count() >= _ENOUGH_CLICKS
        return are_enough and self._age_ms(entry) >= _CLICKS_WAIT_MS and self._silence.is_drawing

    def _is_due(self) -> bool:
        """Without reading every segment of a batch that is not full yet."""
        if self._queue.inference_count() >= self._config.train.batch_size:
            return True
        oldest = self._queue.oldest_entry()
        return oldest is not None and self._has_waited(oldest, is_alone=False)

    def _fill(self, groups: Groups, guards: Guards) -> Batch:
        lone = super()._fill(groups, guards)
        batch = StepBatch(groups, lone.samples, lone.invalid, lone.faults, guards, overruled=lone.overruled)
        for number, group in enumerate(groups.values()):
            if not group.segment.steps:
                continue
            answer = Answer(as_record(group.segment))
            fault = self._fault(answer)
            if fault:
                batch.faults[answer.record.id] = fault
                batch.invalid_steps += credited(group.segment)
            else:
                batch.samples.append(Sample(answer, fmean(answer.output.rewards), number))
                batch.credited.append(credited(group.segment))
        return batch
