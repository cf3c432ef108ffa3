"""The `ready` stream: taking a batch from it, and entering that batch in the books."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field

from liveloop_core.config import PolicyConfig
from liveloop_core.log.dead_letters import set_aside
from liveloop_core.log.ledger import Ledger, enter_fate, lifetime_ms
from liveloop_core.privacy.fence import WITHDRAWALS, Guards, wait_at_fence
from liveloop_core.redis.connection import Redis, entry_time_ms, server_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_proto.v1.ledger_pb2 import ReadyChoice, ReadyGroup
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.batching.ready import ReadyStream, consume_group
from liveloop_trainer.checks.screening import SCORING_ERRORS, fault_of, find_culprits
from liveloop_trainer.samples import Sample

logger = logging.getLogger(__name__)


@dataclass
class Batch:
    groups: dict[str, ReadyGroup]  # by stream entry
    samples: list[Sample] = field(default_factory=list)
    invalid: list[ReadyChoice] = field(default_factory=list)
    # Segments are the last samples. Each stands for these steps, which are named by their attempts.
    credited: list[list[int]] = field(default_factory=list)
    invalid_steps: list[int] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # why records or segments are invalid, by id
    guards: Guards = field(default_factory=list)  # they fail once a deletion has changed the stream

    @property
    def size(self) -> int:
        """The inferences in its samples."""
        return len(self.samples) + sum(len(attempts) - 1 for attempts in self.credited)

    def count(self, fates: list[str]) -> Counter[str]:
        """Inferences by fate, given each sample's."""
        counts = Counter(invalid=len(self.invalid) + len(self.invalid_steps))
        sizes = [1] * (len(self.samples) - len(self.credited)) + list(map(len, self.credited))
        for fate, size in zip(fates, sizes, strict=True):
            counts[fate] += size
        return +counts


class Batches:
    def __init__(
        self, client: Redis, instance: str, config: PolicyConfig, scorer: Scorer, lease: str = ""
    ) -> None:
        self._client, self._config, self._scorer = client, config, scorer
        self._keys, self._ledger = Keys(instance), Ledger(client, instance)
        self._ready = ReadyStream(client, self._keys, config, lease)
        self._lock, self._taken = threading.Lock(), ""  # the end of the batch in hand
        self._culprits: dict[tuple[str, int], str] = {}  # of that batch

    def next(self, begun: str = "") -> Batch | None:
        """The oldest ready groups, whole. They stay in the stream until `consume` is committed.

        `begun` is the last entry of a batch whose update was interrupted, which is then formed again.
        """
        guards = wait_at_fence(self._client, self._keys, WITHDRAWALS)
        with self._lock:
            self._taken = begun
            if not (groups := self._choose(begun)):
                return None
            self._taken = next(reversed(groups))
        return self._fill(Batch(groups, guards=guards))

    def bound(self) -> None:
        """Called on the join's thread when the stream has grown."""
        with self._lock:
            self._ready.thin(self._taken)

    def screen(self, batch: Batch) -> bool:
        """After a failed update. Says whether some answers are to blame, which `next` then leaves out."""
        culprits = find_culprits(self._scorer, batch.samples)
        self._culprits |= culprits
        return bool(culprits)

    def _choose(self, begun: str) -> dict[str, ReadyGroup]:
        train = self._config.train
        groups: dict[str, ReadyGroup] = {}
        answers, episodes, is_corrected = 0, 0, False
        for entry, group in self._ready.groups(train.batch_size):
            groups[entry] = group
            answers += len(group.choices)
            episodes += len({choice.episode for choice in group.choices})
            is_corrected |= any(choice.HasField("correction") for choice in group.choices)
            if (answers >= train.batch_size and episodes > 1) or entry == begun:
                return groups
        is_alone = episodes < 2 and not is_corrected
        return groups if groups and self._has_waited(next(iter(groups)), is_alone) else {}

    def consume(self, change: Change, batch: Batch, fates: list[str], version: int | None) -> None:
        keys, self._culprits = self._keys, {}
        wait_at_fence(self._client, keys)
        change.guards += batch.guards
        for name, reason in batch.faults.items():
            set_aside(change, keys, "record", name, reason)
        for sample, fate in zip(batch.samples, fates, strict=True):
            enter_fate(change, keys, sample.answer.record.id, sample.answer.index, fate)
        for choice in batch.invalid:
            enter_fate(change, keys, choice.inference_id, choice.index, "invalid")
        for entry, group in batch.groups.items():
            consume_group(change, keys, self._config, entry, group, version)

    def _has_waited(self, entry: str, is_alone: bool) -> bool:
        # One episode has nothing to be compared with, but while it waits no later record can be trimmed.
        patience_ms = max(self._config.train.max_wait * 1000, lifetime_ms(self._config) if is_alone else 0)
        return server_time_ms(self._client, self._keys) - entry_time_ms(entry) >= patience_ms

    def _fill(self, batch: Batch) -> Batch:
        groups = batch.groups.values()
        records = self._ledger.records(
            c.entry for group in groups if not group.records for c in group.choices
        )
        records |= {record.id: record for group in groups for record in group.records}
        for number, group in enumerate(groups):
            for choice in group.choices:
                sample = self._sample(choice, records.get(choice.inference_id), number)
                if isinstance(sample, Sample):
                    batch.samples.append(sample)
                else:
                    batch.faults[choice.inference_id] = sample
                    batch.invalid.append(choice)
        return batch

    def _sample(self, choice: ReadyChoice, record: Record | None, group: int) -> Sample | str:
        """Or why there is none."""
        if not record:
            return "its record is gone"
        if fault := self._fault(answer := Answer(record, choice.index)):
            return fault
        reward = choice.reward if choice.HasField("reward") else None
        try:
            pair = (
                self._scorer.corrected(answer, choice.correction) if choice.HasField("correction") else None
            )
            fault = fault_of(self._scorer, pair[0]) if pair else None
        except SCORING_ERRORS as error:
            fault = repr(error)
        if fault:
            if reward is None:
                return f"its correction cannot be scored: {fault}"
            logger.warning("the correction of %s is left out: %s", choice.inference_id, fault)
            pair = None
        is_unchanged = pair and pair[0].output.language == pair[1].output.language
        if is_unchanged and self._config.train.correction_loss == "preference":
            pair = None  # its gradient is rounding error, which Adam would scale up to a step
        return Sample(answer, reward, group, choice.episode, choice.turn, choice.unfinished, pair)

    def _fault(self, answer: Answer) -> str | None:
        return self._culprits.get((answer.record.id, answer.index)) or fault_of(self._scorer, answer)
