"""Taking a batch from the queue of closed groups, and giving its samples their fates."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev

from liveloop_core.archive.pending import queue_examples
from liveloop_core.config import PolicyConfig
from liveloop_core.log.dead_letters import add_dead_letter
from liveloop_core.log.fates import INVALID, TRAINED
from liveloop_core.log.ledger import Ledger, lifetime_ms
from liveloop_core.log.ready import ChoiceFate, ReadyQueue, Span
from liveloop_core.log.revisions import Peers, teaches_alone, trained_into
from liveloop_core.log.updates import UpdateLog
from liveloop_core.privacy.fence import WITHDRAWALS, Guards, wait_at_fence
from liveloop_core.privacy.sources import Source, source_of
from liveloop_core.redis.connection import entry_time_ms, server_time_ms
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.samples import Credit, Revised, Sample
from liveloop_proto.v1.ledger_pb2 import ReadyChoice, ReadyGroup, Silence
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.archiving.examples import examples_of, invalid_examples
from liveloop_trainer.batching.backlog import GroupBacklog
from liveloop_trainer.batching.distillable import feedback_of, teacher_of
from liveloop_trainer.batching.impressions import ImpressionDrawer
from liveloop_trainer.batching.order import Order
from liveloop_trainer.batching.overruling import overrule, overruled_among
from liveloop_trainer.batching.silence import SilenceDrawer, TooEarly
from liveloop_trainer.checks.screening import CORRECTING_ERRORS, Culprits, describe_error, fault_of
from liveloop_trainer.feedback.levels import Levels

logger = logging.getLogger(__name__)

Groups = dict[str, ReadyGroup]  # by stream entry, oldest first

_PLENTIFUL_BATCHES = 32
_ENTRIES_PER_READ = 64  # a segment can be large


@dataclass
class Batch:
    groups: Groups
    samples: list[Sample] = field(default_factory=list)  # any silent ones come last
    invalid: list[ReadyChoice] = field(default_factory=list)
    # Those of which an operator's review has left nothing to train on.
    overruled: list[ChoiceFate] = field(default_factory=list, kw_only=True)
    faults: dict[str, str] = field(default_factory=dict)  # why each invalid one is so, by id
    guards: Guards = field(default_factory=list)  # they fail once a deletion has changed the stream
    judged: dict[int, float | None] = field(default_factory=dict)  # by position: the rewards that were used
    levels: Levels | None = None  # that a fit has held them against
    allowed: dict[int, Sample | None] = field(
        default_factory=dict
    )  # by position: as the limit on users left it
    silence: Silence | None = None  # what is committed of its draw

    @property
    def queued(self) -> list[Sample]:
        """The samples that came from the queue, and get a fate in the books."""
        return [sample for sample in self.samples if not sample.is_silent]

    @property
    def size(self) -> int:
        """The inferences in those."""
        return len(self.queued)

    def count(self, fates: list[str]) -> Counter[str]:
        """Inferences by fate, given each sample's."""
        return Counter(invalid=len(self.invalid)) + Counter(
            [*fates[: self.size], *(own.fate for own in self.overruled)]
        )

    def sources(self, fates: list[str], policy: str) -> list[Source]:
        """The samples that were trained on, as a version's lineage names them."""
        pairs = zip(self.samples, fates, strict=True)
        trained = (sample.answer for sample, fate in pairs if fate == TRAINED)
        return [source_of(answer.record, answer.index, policy) for answer in trained]

    def dequeue(self, change: Change, queue: ReadyQueue, fates: list[str], version: int | None) -> None:
        """Give each sample its fate, and take the groups out of the queue."""
        settled = [
            ChoiceFate(sample.answer.record.id, sample.answer.index, fate)
            for sample, fate in zip(self.samples, fates, strict=True)
            if not sample.is_silent
        ]
        settled += [ChoiceFate(choice.inference_id, choice.index, INVALID) for choice in self.invalid]
        queue.remove_groups(change, self.groups, settled + self.overruled, version)


class Batches:
    def __init__(
        self,
        lease: Lease,
        instance: str,
        config: PolicyConfig,
        scorer: Scorer,
        is_in_head: Callable[[int], bool],
    ) -> None:
        """`is_in_head` says whether the weights in training hold a version's update."""
        self._is_in_head = is_in_head
        self._lease = lease
        self._config = config
        self._scorer = scorer
        self._ledger = Ledger(lease.client, instance)
        self._queue = ReadyQueue(lease, config)
        self._backlog = GroupBacklog(self._queue, config.train.batch_size)
        self._order = Order(config.train.batch_size)
        self._silence = SilenceDrawer(lease, config)
        self._impressions = ImpressionDrawer(lease, config) if config.train.algorithm == "clicks" else None
        self._lock = threading.Lock()  # the join's thread must not skip a group while a batch takes it
        # The batch in hand. The join's thread may call `bound` first, and must spare an interrupted one.
        self._taken: Container[str] = UpdateLog(lease).begun() or ()
        self._culprits: dict[tuple[str, int], str] = {}  # its samples that cannot be scored, and why

    def next(self, begun: Span | None = None) -> Batch | None:
        """Whole groups, from the end that `Order` says. They stay in the queue until `consume` is committed.

        `begun` is a batch whose update was interrupted, which is then formed again.
        """
        guards = wait_at_fence(self._lease.client, self._lease.keys, WITHDRAWALS)
        with self._lock:
            groups = self._choose(begun)
            while not self._take(groups):  # the join has just replaced one
                groups = self._choose(begun)
        return self._fill(groups, guards) if groups else None

    def add_silence(self, batch: Batch) -> bool:
        """Where the feedback has only one side, unrated answers are the other. Each is a group by itself.

        False if the batch must wait for them, and is back in the queue.
        """
        own = {entry: group for entry, group in batch.groups.items() if not group.records}
        rated = {sample.answer.record.id: sample.answer.record for sample in batch.samples}
        # A batch with a segment goes to the policy gradient, which needs silence that is ripe.
        impressions = None if any(group.segment.steps for group in own.values()) else self._impressions
        try:
            batch.silence = (impressions or self._silence).draw(own, rated)
        except TooEarly:
            with self._lock:
                self._take({})
                self._order.rest()
            return False
        choices = list(batch.silence.choices) if batch.silence else []
        records = self._ledger.records(choice.entry for choice in choices)
        for group in batch.groups.values():  # a workflow draws for all its stages alike
            choices += group.silent
            records |= {record.id: record for record in group.records}
        versions = {version for sample in batch.samples for version in sample.answer.versions}
        reviewed = overruled_among(self._lease, choices, records)
        for number, choice in enumerate(choices, len(batch.groups)):
            if (choice.inference_id, choice.index) in reviewed:
                continue
            # Checking thousands one by one costs more than the fit. One that breaks it is found as a culprit.
            sample = self._sample(
                choice, records.get(choice.inference_id), number, is_checked=not impressions
            )
            if not isinstance(sample, Sample):
                continue
            if not self._config.train.strict_on_policy or versions.issuperset(sample.answer.versions):
                batch.samples.append(replace(sample, is_silent=True))
        if impressions and batch.silence:
            batch.samples = impressions.timed(batch.samples, batch.groups.values(), batch.silence)
        return True

    @property
    def is_plentiful(self) -> bool:
        """Whether so much fresh feedback waits that the trainer has no time to spare."""
        return self._waiting() > _PLENTIFUL_BATCHES * self._config.train.batch_size

    def rest(self) -> None:
        """The trainer is idle, or paused."""
        with self._lock:
            self._order.rest()

    def bound(self) -> None:
        """Called on the join's thread when the queue has grown."""
        with self._lock:
            self._backlog.skip_before(self._order.outrun_before, self._taken)
            self._backlog.thin(self._taken)

    def leave_out(self, culprits: Culprits) -> None:
        """Of the batch that `next` forms again."""
        self._culprits |= culprits

    def consume(self, change: Change, batch: Batch, fates: list[str], version: int | None) -> None:
        self._culprits = {}
        # A deletion under way would void the change, and so the update, even if it took nothing of the batch.
        wait_at_fence(self._lease.client, self._lease.keys)
        change.expect_all(batch.guards)
        for name, reason in batch.faults.items():
            add_dead_letter(change, self._lease.keys, "record", name, reason)
        self._note_peers(change, batch, fates)
        self._archive(change, batch, fates, version)
        batch.dequeue(change, self._queue, fates, version)
        if batch.silence:
            self._silence.commit(change, batch.silence)

    def drop(self, batch: Batch, numbers: Container[int], fate: str) -> None:
        """Give the groups with these numbers a fate. The others stay in the queue, for the next batch."""
        groups = {
            entry: batch.groups[entry] for number, entry in enumerate(batch.groups) if number in numbers
        }
        dropped = self._fill(groups, batch.guards)
        change = Change()
        self.consume(change, dropped, [fate] * len(dropped.samples), None)
        self._lease.apply(change)
        with self._lock:
            self._order.forget_batch()

    def _archive(self, change: Change, batch: Batch, fates: list[str], version: int | None) -> None:
        keys = self._lease.keys
        queue_examples(change, keys, self._config, examples_of(batch, fates, version))
        records = self._ledger.records(choice.entry for choice in batch.invalid)
        queue_examples(change, keys, self._config, invalid_examples(batch, records))

    def _note_peers(self, change: Change, batch: Batch, fates: list[str]) -> None:
        queued = {choice.inference_id for group in batch.groups.values() for choice in group.choices}
        trained = [
            replace(sample, reward=batch.judged.get(position, sample.reward))
            for position, sample in enumerate(batch.samples)
            if fates[position] == TRAINED
        ]
        for inference_id in {own.answer.record.id for own in trained if own.is_pick and not own.revised}:
            Peers(0.5, 0.5, len(trained)).write(change, self._lease.keys, inference_id)  # of its 1 and its 0
        trained = [sample for sample in trained if not sample.is_pick]
        answers = [sample for sample in trained if sample.answer.record.id in queued]  # and no segments
        silent = [sample for sample in trained if sample.is_silent and sample.answer.record.id not in queued]
        rewards = [sample.reward for sample in (*answers, *silent) if sample.reward is not None]
        if not rewards:
            return
        peers = Peers(fmean(rewards), pstdev(rewards), len(rewards))
        if batch.levels and not peers.deviation:  # equal thumbs teach a fit, and so can be taken back
            peers = Peers(batch.levels.mean, (batch.levels.high - batch.levels.low) / 2, len(rewards))
        firsts = [sample for sample in answers if sample.reward is not None and not sample.revised]
        for inference_id in {sample.answer.record.id for sample in firsts}:
            peers.write(change, self._lease.keys, inference_id)

    def _take(self, groups: Groups) -> bool:
        """In place of any earlier batch. Says whether they are all still in the queue."""
        self._taken = set(groups)
        self._queue.put_back(set(self._queue.taken()).difference(groups))
        return self._queue.take([entry for entry, group in groups.items() if group.choices])

    def _choose(self, begun: Span | None) -> Groups:
        """Empty unless they fill a batch, or the oldest has waited long enough."""
        per_read = min(self._config.train.batch_size, _ENTRIES_PER_READ)
        interrupted = self._gather(self._queue.groups(per_read, begun))[0] if begun else {}
        if interrupted:
            return interrupted
        is_newest = self._order.takes_newest(self._waiting())
        if is_newest:
            groups, is_full = self._gather(self._queue.newest_groups(per_read))
            groups = dict(reversed(groups.items()))
            # A workflow chooses for all its stages alike, and hands over no more than a few batches.
            is_newest = not any(group.records for group in groups.values())
        if not is_newest:
            groups, is_full = self._gather(self._queue.groups(per_read))
        if not groups or not (is_full or self._has_waited(next(iter(groups)), self._is_alone(groups))):
            return {}
        size = sum(len(group.choices) or 1 for group in groups.values())
        self._order.note_batch(next(iter(groups)), size, is_newest)
        return groups

    def _waiting(self) -> int:
        """The answers that may be passed over for newer ones."""
        return self._queue.inference_count()

    def _gather(self, queued: Iterator[tuple[str, ReadyGroup]]) -> tuple[Groups, bool]:
        """The first of them, and whether those fill a batch."""
        groups: Groups = {}
        answers = 0
        episodes = 0
        for entry, group in queued:
            groups[entry] = group
            answers += len(group.choices)
            episodes += len({choice.episode for choice in group.choices})
            if answers >= self._config.train.batch_size and episodes > 1:
                return groups, True
        return groups, False

    def _is_alone(self, groups: Groups) -> bool:
        """Whether they are one episode that teaches only by comparison with others."""
        choices = [(entry, choice) for entry, group in groups.items() for choice in group.choices]
        if any(teaches_alone(choice) or choice.HasField("learned_reward") for _, choice in choices):
            return False
        return len({(entry, choice.episode) for entry, choice in choices}) < 2

    def _has_waited(self, entry: str, is_alone: bool) -> bool:
        # One episode has nothing to be compared with, but while it waits no later record can be trimmed.
        patience_ms = max(self._config.train.max_wait * 1000, lifetime_ms(self._config) if is_alone else 0)
        return self._age_ms(entry) >= patience_ms

    def _age_ms(self, entry: str) -> int:
        return server_time_ms(self._lease.client, self._lease.keys) - entry_time_ms(entry)

    def _fill(self, groups: Groups, guards: Guards) -> Batch:
        batch = Batch(groups, guards=guards)
        # A group that a workflow has handed over brings its records along.
        logged = [choice.entry for group in groups.values() if not group.records for choice in group.choices]
        records = self._ledger.records(logged)
        records |= {record.id: record for group in groups.values() for record in group.records}
        choices = [choice for group in groups.values() for choice in group.choices]
        reviewed = overruled_among(self._lease, choices, records)
        for number, group in enumerate(groups.values()):
            for choice in group.choices:
                fate = overrule(choice, reviewed.get((choice.inference_id, choice.index), []))
                if fate:
                    batch.overruled.append(ChoiceFate(choice.inference_id, choice.index, fate))
                    continue
                sample = self._sample(choice, records.get(choice.inference_id), number)
                if isinstance(sample, Sample):
                    batch.samples.append(sample)
                else:
                    batch.faults[choice.inference_id] = sample
                    batch.invalid.append(choice)
        return batch

    def _sample(
        self, choice: ReadyChoice, record: Record | None, group: int, is_checked: bool = True
    ) -> Sample | str:
        """Or why there is none."""
        if not record:
            return "its record is gone"
        answer = Answer(record, choice.index)
        fault = self._fault(answer) if is_checked else self._culprits.get((record.id, choice.index))
        if fault:
            return fault
        reward = choice.reward if choice.HasField("reward") else None
        revised = None
        if choice.HasField("learned_reward"):
            reward, revised = self._revise(choice, reward)
        feedback = feedback_of(choice, answer)
        teacher = teacher_of(choice, answer)
        has_more = reward is not None or feedback is not None or teacher is not None
        if not has_more and not choice.HasField("correction"):
            return "its written feedback, or its teacher's scores, do not fit the answer"
        try:
            pair = (
                self._scorer.corrected(answer, choice.correction) if choice.HasField("correction") else None
            )
            fault = fault_of(self._scorer, pair[0]) if pair else None
        except CORRECTING_ERRORS as error:
            fault = describe_error(error)
        if fault:
            if not has_more:
                return f"its correction cannot be scored: {fault}"
            logger.warning("the correction of %s is left out: %s", choice.inference_id, fault)
            pair = None
        is_unchanged = pair and pair[0].output == pair[1].output
        if is_unchanged and self._config.train.correction_loss == "preference":
            pair = None  # its gradient is rounding error, which Adam would scale up to a step
        credit = Credit(
            is_rated=choice.HasField("step_reward"),
            ratings_left=choice.ratings_left,
            later_ratings=choice.later_ratings,
            episode_reward=choice.episode_reward if choice.HasField("episode_reward") else None,
        )
        return Sample(
            answer,
            reward,
            group,
            choice.episode,
            choice.turn,
            choice.unfinished,
            pair,
            revised,
            credit=credit,
            position_rewards=tuple(choice.position_rewards),
            corrected_by_teacher=pair is not None and choice.corrected_by_teacher,
            feedback=feedback,
            teacher=teacher,
        )

    def _revise(self, choice: ReadyChoice, reward: float | None) -> tuple[float, Revised | None]:
        """A reward that is taken back becomes the mean that it was compared with, which teaches nothing."""
        client = self._lease.client
        keys = self._lease.keys
        first = choice.learned_reward
        peers = Peers.read(client, keys, choice.inference_id)
        if not peers or not peers.deviation:  # so its first reward taught nothing
            if reward is None:  # nor may it now, beside other rewards
                return first, Revised(first, first, peers=1, deviation=1.0, is_withdrawn=True)
            return reward, None
        if not self._is_in_head(trained_into(client, keys, choice.inference_id)):
            first = peers.mean  # a rollback has undone it already
        last = peers.mean if reward is None else reward
        return last, Revised(first, last, peers.size, peers.deviation, is_withdrawn=reward is None)

    def _fault(self, answer: Answer) -> str | None:
        return self._culprits.get((answer.record.id, answer.index)) or fault_of(self._scorer, answer)
