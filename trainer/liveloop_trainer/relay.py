"""A workflow's part in training: it joins rewards as any policy does, and hands each group to its stages.

Instances share no Redis slot, so a group crosses in steps that are each safe to repeat. It stays in the
workflow's queue until every stage has given its choices a fate, and then they get theirs.
"""

import threading
import time
from collections import deque
from collections.abc import Mapping
from itertools import islice

from liveloop_core.config import PolicyConfig
from liveloop_core.log.handover import StageLogs
from liveloop_core.log.ledger import TRAINED, Ledger
from liveloop_core.log.outcomes import INVALID
from liveloop_core.log.ready import ChoiceFate, ReadyQueue
from liveloop_core.privacy.fence import Guards, fenced, wait_at_fence
from liveloop_core.redis.connection import entry_position
from liveloop_core.redis.lease import RENEW_SECONDS, Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.store import Store
from liveloop_proto.v1.ledger_pb2 import ReadyChoice, ReadyGroup
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.batching.backlog import GroupBacklog
from liveloop_trainer.checks.audit import Arrivals
from liveloop_trainer.join.joiner import Joiner

# Or four batches. The rest waits here, where it can be skipped for all stages at once.
MAX_HANDED_GROUPS = 1024
_GROUPS_PER_LOOK = 128


class Relay:
    def __init__(
        self,
        lease: Lease,
        instance: str,
        config: PolicyConfig,
        arrivals: Mapping[str, Arrivals],
        store: Store | None = None,
    ) -> None:
        self._lease = lease
        self._arrivals = arrivals
        self._ledger = Ledger(lease.client, instance)
        self._joiner = Joiner(lease, config, self._notice, store)
        self._queue = ReadyQueue(lease, config)
        self._backlog = GroupBacklog(self._queue, config.train.batch_size)
        self._stages = StageLogs(lease.client, config)
        self._handed = deque[str]()  # entries that are with the stages, oldest first
        self._handed_through = "0"
        self._most_handed = max(MAX_HANDED_GROUPS, 4 * config.train.batch_size)

    def run(self, stop: threading.Event) -> None:
        renew_at = 0.0
        while not stop.is_set():
            if time.monotonic() >= renew_at:
                renew_at = time.monotonic() + RENEW_SECONDS
                self._lease.renew()
            self.step()

    def step(self) -> None:
        self._joiner.step()
        self._forget_settled()
        self._hand_over_more()
        self._settle_oldest()

    def _notice(self, record: Record) -> None:
        for stage in record.workflow.stages:
            if stage.instance in self._arrivals:
                self._arrivals[stage.instance].notice(stage)

    def _forget_settled(self) -> None:
        oldest = self._queue.oldest_entry()
        while self._handed and (oldest is None or entry_position(self._handed[0]) < entry_position(oldest)):
            self._handed.popleft()

    def _hand_over_more(self) -> None:
        room = min(_GROUPS_PER_LOOK, self._most_handed - len(self._handed))
        if not room:
            self._backlog.thin(self._handed_through)
        fences = self._stages.wait_at_fences()
        for entry, group in islice(self._queue.groups(_GROUPS_PER_LOOK, after=self._handed_through), room):
            if not self._hand_over(group, fences):
                break
            self._handed_through = entry
            self._handed.append(entry)

    def _hand_over(self, group: ReadyGroup, fences: Mapping[str, Guards]) -> bool:
        """Says whether it is done, which it is not if a deletion came between."""
        records = self._ledger.records(choice.entry for choice in group.choices).values()
        for name, fence in fences.items():
            own = {r.id: stage for r in records for stage in r.workflow.stages if stage.instance == name}
            choices = [choice for choice in group.choices if _was_sampled(own, choice)]
            if not choices:
                continue
            handed = ReadyGroup(unit=group.unit, choices=choices, records=own.values())
            if not self._stages.hand_over(name, handed, fence):
                return False
        return True

    def _settle_oldest(self) -> None:
        fence = wait_at_fence(self._lease.client, self._lease.keys)
        for entry, group in islice(self._queue.groups(_GROUPS_PER_LOOK), _GROUPS_PER_LOOK):
            is_handed = self._handed and entry_position(entry) <= entry_position(self._handed_through)
            if not is_handed or not self._settle(entry, group, fence):
                break  # each stage takes its groups in order

    def _settle(self, entry: str, group: ReadyGroup, fence: Guards) -> bool:
        """A choice is `trained` if any stage trained on it. Says whether every stage was done with them."""
        # Then a choice that has no fate will get none: its stage could not read the group.
        is_drained = self._stages.are_drained()
        fates = []
        for choice in group.choices:
            by_stage = self._stages.fates_of(choice)
            if not all(by_stage) and not is_drained:
                return False
            fate = TRAINED if TRAINED in by_stage else next(filter(None, by_stage), INVALID)
            fates.append(ChoiceFate(choice.inference_id, choice.index, fate))
        change = Change()
        self._queue.remove_groups(change, {entry: group}, fates, version=None)
        if not all(self._lease.apply(*fenced(fence, change))):
            return False
        self._stages.release(group)
        return True


def _was_sampled(records: Mapping[str, Record], choice: ReadyChoice) -> bool:
    """Whether the stage that these records are of left anything to chance in this choice."""
    outputs = records[choice.inference_id].outputs if choice.inference_id in records else []
    return choice.index < len(outputs) and not outputs[choice.index].deterministic
