"""A workflow's part in training: it joins rewards as any policy does, and hands each group to its stages.

Instances share no Redis slot, so a group crosses in steps that are each safe to repeat. It stays in the
workflow's queue until every stage has given its choices a fate, and then they get theirs.
"""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from liveloop_core.config import PolicyConfig
from liveloop_core.log.fates import INVALID, TRAINED
from liveloop_core.log.handover import StageLogs
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.ready import ChoiceFate, ReadyQueue, Span
from liveloop_core.privacy.fence import Guards, fenced, wait_at_fence
from liveloop_core.redis.connection import entry_position, entry_time_ms, server_time_ms
from liveloop_core.redis.lease import RENEW_SECONDS, Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.store import Store
from liveloop_policies.contents import Contents
from liveloop_proto.v1.ledger_pb2 import ReadyChoice, ReadyGroup, Silence
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.archiving.archiver import Archiver
from liveloop_trainer.batching.backlog import GroupBacklog
from liveloop_trainer.batching.order import Order
from liveloop_trainer.batching.silence import SilenceDrawer, TooEarly
from liveloop_trainer.checks.audit import Arrivals
from liveloop_trainer.join.joiner import Joiner

# The rest waits here, where the newest are chosen, or any skipped, for all stages at once.
_HANDED_BATCHES = 4
_GROUPS_PER_READ = 128


class Relay:
    def __init__(
        self,
        lease: Lease,
        instance: str,
        config: PolicyConfig,
        arrivals: Mapping[str, Arrivals],
        batch_size: int,
        store: Store,
    ) -> None:
        """`batch_size` is the largest of the stages'."""
        self._lease = lease
        self._arrivals = arrivals
        self._ledger = Ledger(lease.client, instance)
        self._joiner = Joiner(lease, config, self._notice, store)
        self._archiver = Archiver(lease, store, config, Contents())
        self._queue = ReadyQueue(lease, config)
        self._backlog = GroupBacklog(self._queue, config.train.batch_size)
        self._stages = StageLogs(lease.client, config)
        self._order = Order(batch_size)
        self._batch_size = batch_size
        self._handed: dict[str, int] = {}  # the choices in each entry that the stages have, in that order
        self._taken = self._queue.taken()  # entries that are to be handed over, or may be with some stages
        self._max_wait_ms = config.train.max_wait * 1000
        self._silence = SilenceDrawer(lease, config)
        self._drawn = self._silence.interrupted()  # for the groups that were chosen last

    def run(self, stop: threading.Event) -> None:
        self._archiver.backfill()
        ended = threading.Event()
        renew_at = 0.0
        with ThreadPoolExecutor(1, f"{self._lease.instance}-archiver") as pool:
            archiving = pool.submit(self._archiver.run, ended)
            try:
                while not stop.is_set() and not archiving.done():
                    if time.monotonic() >= renew_at:
                        renew_at = time.monotonic() + RENEW_SECONDS
                        self._lease.renew()
                    self.step()
            finally:
                ended.set()
        archiving.result()

    def step(self) -> None:
        self._joiner.step()
        self._hand_over_more()
        self._settle_handed()
        taken = {*self._handed, *self._taken}
        self._backlog.skip_before(self._order.outrun_before, taken)
        self._backlog.thin(taken)

    def _notice(self, record: Record) -> None:
        for stage in record.workflow.stages:
            if stage.instance in self._arrivals:
                self._arrivals[stage.instance].notice(stage)

    def _hand_over_more(self) -> None:
        fences = self._stages.wait_at_fences()
        if not self._hand_over_taken(fences):
            return
        most = _HANDED_BATCHES * self._batch_size
        while sum(self._handed.values()) < most or len(self._handed) < _HANDED_BATCHES:
            groups = self._choose()
            try:
                self._draw_silence(groups)
            except TooEarly:
                self._order.rest()
                return
            entries = list(groups)
            self._queue.take(entries)
            self._taken += entries
            if not entries or not self._hand_over_taken(fences):
                return

    def _choose(self) -> dict[str, ReadyGroup]:
        """Up to a batch, by entry, oldest first."""
        is_newest = self._order.takes_newest(self._queue.inference_count() - sum(self._handed.values()))
        read = self._queue.newest_groups if is_newest else self._queue.groups
        groups = {}
        size = 0
        for entry, group in read(_GROUPS_PER_READ):
            if entry not in self._handed:
                groups[entry] = group
                size += len(group.choices)
            if size >= self._batch_size:
                break
        entries = sorted(groups, key=entry_position)
        if not entries or (size < self._batch_size and self._awaits_batch(entries[0])):
            self._order.rest()
            return {}
        self._order.note_batch(entries[0], size, is_newest)
        return {entry: groups[entry] for entry in entries}

    def _awaits_batch(self, oldest: str) -> bool:
        """Silent answers are drawn in proportion to a batch, which one group at a time would not give."""
        waited_ms = server_time_ms(self._lease.client, self._lease.keys) - entry_time_ms(oldest)
        return waited_ms < self._max_wait_ms and self._silence.is_one_sided

    def _draw_silence(self, groups: Mapping[str, ReadyGroup]) -> None:
        if groups:
            logged = [choice.entry for group in groups.values() for choice in group.choices]
            self._drawn = self._silence.draw(groups, self._ledger.records(logged)) or Silence()

    def _silent_with(self, entry: str) -> list[ReadyChoice]:
        """They are shared out among the groups, since a stage may cut its batches elsewhere."""
        entries = list(self._drawn.entries)
        return self._drawn.choices[entries.index(entry) :: len(entries)] if entry in entries else []

    def _hand_over_taken(self, fences: Mapping[str, Guards]) -> bool:
        """Says whether it is done, which it is not if a deletion came between."""
        while self._taken:
            entry = self._taken[0]
            group = self._group_at(entry)
            if group and not self._hand_over(group, self._silent_with(entry), fences):
                return False
            self._handed[entry] = len(group.choices) if group else 0
            self._taken.pop(0)
        if not self._handed.keys().isdisjoint(self._drawn.entries):
            change = Change()
            self._silence.commit(change, self._drawn)
            self._lease.apply(change)
            self._drawn = Silence()
        return True

    def _group_at(self, entry: str) -> ReadyGroup | None:
        return dict(self._queue.groups(1, Span(entry, entry))).get(entry)

    def _hand_over(self, group: ReadyGroup, silent: list[ReadyChoice], fences: Mapping[str, Guards]) -> bool:
        records = self._ledger.records(choice.entry for choice in (*group.choices, *silent)).values()
        for name, fence in fences.items():
            own = {r.id: stage for r in records for stage in r.workflow.stages if stage.instance == name}
            choices = [choice for choice in group.choices if _was_sampled(own, choice)]
            if not choices:
                continue
            unrated = [choice for choice in self._stages.undeleted(name, silent) if _was_sampled(own, choice)]
            named = dict.fromkeys(choice.inference_id for choice in (*choices, *unrated))
            handed = ReadyGroup(
                unit=group.unit,
                choices=choices,
                records=[own[inference_id] for inference_id in named],
                revision=group.revision,
                silent=unrated,
            )
            if not self._stages.hand_over(name, handed, fence):
                return False
        return True

    def _settle_handed(self) -> None:
        fence = wait_at_fence(self._lease.client, self._lease.keys)
        for entry in list(self._handed):
            group = self._group_at(entry)
            if group is None:  # a deletion has taken it
                self._queue.put_back([entry])
            elif not self._settle(entry, group, fence):
                # A stage takes its groups in order, but drops those of a limited user out of turn.
                if len(self._handed) <= self._stages.longest_queue():
                    break
                continue
            del self._handed[entry]

    def _settle(self, entry: str, group: ReadyGroup, fence: Guards) -> bool:
        """A choice is `trained` if any stage trained on it. Says whether every stage was done with them."""
        # Then a choice that has no fate will get none: its stage could not read the group.
        is_drained = not self._stages.longest_queue()
        fates = []
        for choice in group.choices:
            by_stage = self._stages.fates_of(choice)
            if not all(by_stage) and not is_drained:
                return False
            fate = TRAINED if TRAINED in by_stage else next(filter(None, by_stage), INVALID)
            fates.append(ChoiceFate(choice.inference_id, choice.index, fate))
        change = Change()
        self._queue.archive_handed(change, group, fates)
        self._queue.remove_groups(change, {entry: group}, fates, version=None)
        if not all(self._lease.apply(*fenced(fence, change))):
            return False
        self._stages.release(group)
        return True


def _was_sampled(records: Mapping[str, Record], choice: ReadyChoice) -> bool:
    """Whether the stage that these records are of left anything to chance in this choice."""
    outputs = records[choice.inference_id].outputs if choice.inference_id in records else []
    return choice.index < len(outputs) and not outputs[choice.index].deterministic
