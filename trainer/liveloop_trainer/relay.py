"""A workflow's part in training: it joins rewards as any policy does, and hands each group to its stages.

Instances share no Redis slot, so a group crosses in steps that are each safe to repeat. It stays in the
workflow's `ready` stream until every stage has given its choices a fate, and then they get theirs.
"""

import threading
import time
from collections import deque
from collections.abc import Mapping
from itertools import islice, product, takewhile

from liveloop_core.config import WorkflowConfig
from liveloop_core.formats import encode
from liveloop_core.log.ledger import HANDED, TRAINED, Ledger, enter_fate, lifetime_ms
from liveloop_core.privacy.fence import Guards, fenced, wait_at_fence
from liveloop_core.redis.connection import entry_position
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import RENEW_SECONDS, Lease
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.versions.store import Store
from liveloop_proto.v1.ledger_pb2 import ReadyChoice, ReadyGroup
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.batching.ready import ReadyStream, consume_group
from liveloop_trainer.checks.audit import Arrivals
from liveloop_trainer.join.joiner import Joiner

_GROUPS_PER_LOOK = 128
MAX_HANDED_GROUPS = (
    1024  # or four batches; the rest waits here, where it can be skipped for all stages at once
)


class Relay:
    def __init__(
        self,
        lease: Lease,
        instance: str,
        config: WorkflowConfig,
        arrivals: Mapping[str, Arrivals],
        store: Store | None = None,
    ) -> None:
        self._lease, self._client, self._keys, self._config = lease, lease.client, lease.keys, config
        self._ledger, self._arrivals = Ledger(lease.client, instance), arrivals
        self._joiner = Joiner(lease, config, self._notice, store)
        self._ready = ReadyStream(lease.client, lease.keys, config, lease.token)
        self._handed_through, self._handed = "0", deque[str]()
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
        self._hand_over_more()
        fence = wait_at_fence(self._client, self._keys)
        groups = takewhile(lambda found: self._is_handed(found[0]), self._ready.groups(_GROUPS_PER_LOOK))
        for entry, group in islice(groups, _GROUPS_PER_LOOK):
            if not self._settle(entry, group, fence):
                break  # each stage takes its groups in order

    def _notice(self, record: Record) -> None:
        for stage in record.workflow.stages:
            if stage.instance in self._arrivals:
                self._arrivals[stage.instance].notice(stage)

    def _is_handed(self, entry: str) -> bool:
        return bool(self._handed) and entry_position(entry) <= entry_position(self._handed_through)

    def _hand_over_more(self) -> None:
        oldest = [entry_position(e.decode()) for e, _ in self._client.xrange(self._keys.ready, count=1)]
        while self._handed and not (oldest and oldest[0] <= entry_position(self._handed[0])):
            self._handed.popleft()
        if not (room := min(_GROUPS_PER_LOOK, self._most_handed - len(self._handed))):
            self._ready.thin(self._handed_through)
        fences = {name: wait_at_fence(self._client, Keys(name)) for name in self._config.trained_stages}
        for entry, group in islice(self._ready.groups(_GROUPS_PER_LOOK, f"({self._handed_through}"), room):
            if not self._hand_over(group, fences):
                break
            self._handed_through = entry
            self._handed.append(entry)

    def _hand_over(self, group: ReadyGroup, fences: Mapping[str, Guards]) -> bool:
        """Says whether it is done, which it is not if a deletion came between."""
        records = self._ledger.records(choice.entry for choice in group.choices).values()
        for name, fence in fences.items():
            own = {r.id: stage for r in records for stage in r.workflow.stages if stage.instance == name}
            choices = [choice for choice in group.choices if _took_a_chance(own, choice)]
            if not choices:
                continue
            keys, change = Keys(name), Change()
            for choice in choices:
                change.expect(keys.inference(choice.inference_id), f"{HANDED}:{choice.index}", None)
                change.add("HSET", keys.inference(choice.inference_id), f"{HANDED}:{choice.index}", 1)
            handed = ReadyGroup(unit=group.unit, choices=choices, records=own.values())
            change.add("XADD", keys.ready, "*", "group", encode(handed))
            for count in ("logged", "ready"):
                change.add("HINCRBY", keys.counts, count, len(choices))
            if not apply(self._client, keys, fenced(fence, Change(), change))[0]:
                return False
        return True

    def _settle(self, entry: str, group: ReadyGroup, fence: Guards) -> bool:
        """A choice is `trained` if any stage trained on it. Says whether every stage was done with them."""
        change, stages = Change(), map(Keys, self._config.trained_stages)
        # Then a choice that has no fate will get none: its stage could not read the group.
        is_drained = not any(self._client.xlen(keys.ready) for keys in stages)
        for choice in group.choices:
            pipeline = self._client.pipeline(transaction=False)
            for name in self._config.trained_stages:
                key = Keys(name).inference(choice.inference_id)
                pipeline.hmget(key, f"{HANDED}:{choice.index}", f"fate:{choice.index}")
            fates = [fate and fate.decode() for is_handed, fate in pipeline.execute() if is_handed]
            if not all(fates) and not is_drained:
                return False
            fate = TRAINED if TRAINED in fates else next(filter(None, fates), "invalid")
            enter_fate(change, self._keys, choice.inference_id, choice.index, fate)
        consume_group(change, self._keys, self._config, entry, group, None)
        if not self._lease.apply(*fenced(fence, change))[0]:
            return False
        pipeline = self._client.pipeline(transaction=False)
        for name, choice in product(self._config.stages, group.choices):
            pipeline.pexpire(Keys(name).inference(choice.inference_id), lifetime_ms(self._config))
        pipeline.execute()
        return True


def _took_a_chance(records: Mapping[str, Record], choice: ReadyChoice) -> bool:
    outputs = records[choice.inference_id].outputs if choice.inference_id in records else []
    return choice.index < len(outputs) and not outputs[choice.index].deterministic
