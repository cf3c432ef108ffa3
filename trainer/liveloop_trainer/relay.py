"""A workflow's part in training: it joins rewards as any policy does, and hands each group to its stages.

Instances share no Redis slot, so a group crosses in steps that are each safe to repeat. It stays in the
workflow's `ready` stream until every stage has given its choices a fate, and then they get theirs.
"""

import threading
import time
from collections.abc import Mapping
from itertools import product

from liveloop_core.config import WorkflowConfig
from liveloop_core.formats import decode, encode
from liveloop_core.keys import Keys
from liveloop_core.ledger import TRAINED, Ledger, enter_fate, lifetime_ms
from liveloop_core.transaction import Change, apply
from liveloop_proto.v1.ledger_pb2 import ReadyChoice, ReadyGroup
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.audit import Arrivals
from liveloop_trainer.batches import consume_group
from liveloop_trainer.join.joiner import Joiner
from liveloop_trainer.lease import RENEW_SECONDS, Lease

_GROUPS_PER_LOOK = 128
_HANDED = "handed"  # in a stage's hash of an inference, with a choice's index


class Relay:
    def __init__(
        self, lease: Lease, instance: str, config: WorkflowConfig, arrivals: Mapping[str, Arrivals]
    ) -> None:
        self._lease, self._client, self._keys, self._config = lease, lease.client, lease.keys, config
        self._ledger, self._arrivals = Ledger(lease.client, instance), arrivals
        self._joiner = Joiner(lease, config, self._notice)
        self._handed_through = "0"

    def run(self, stop: threading.Event) -> None:
        renew_at = 0.0
        while not stop.is_set():
            if time.monotonic() >= renew_at:
                renew_at = time.monotonic() + RENEW_SECONDS
                self._lease.renew()
            self.step()

    def step(self) -> None:
        self._joiner.step()
        for entry, group in self._groups(f"({self._handed_through}", "+"):
            self._hand_over(group)
            self._handed_through = entry
        for entry, group in self._groups("-", self._handed_through):
            if not self._settle(entry, group):
                break  # each stage takes its groups in order

    def _notice(self, record: Record) -> None:
        for stage in record.workflow.stages:
            if stage.instance in self._arrivals:
                self._arrivals[stage.instance].notice(stage)

    def _groups(self, start: str, end: str) -> list[tuple[str, ReadyGroup]]:
        found = self._client.xrange(self._keys.ready, start, end, _GROUPS_PER_LOOK)
        return [(entry.decode(), decode(ReadyGroup, fields[b"group"])) for entry, fields in found]

    def _hand_over(self, group: ReadyGroup) -> None:
        records = self._ledger.records(choice.entry for choice in group.choices).values()
        for name in self._config.trained_stages:
            own = {r.id: stage for r in records for stage in r.workflow.stages if stage.instance == name}
            choices = [choice for choice in group.choices if _took_a_chance(own, choice)]
            if not choices:
                continue
            keys, change = Keys(name), Change()
            for choice in choices:
                change.expect(keys.inference(choice.inference_id), f"{_HANDED}:{choice.index}", None)
                change.add("HSET", keys.inference(choice.inference_id), f"{_HANDED}:{choice.index}", 1)
            handed = ReadyGroup(unit=group.unit, choices=choices, records=own.values())
            change.add("XADD", keys.ready, "*", "group", encode(handed))
            for count in ("logged", "ready"):
                change.add("HINCRBY", keys.counts, count, len(choices))
            apply(self._client, keys, [change])

    def _settle(self, entry: str, group: ReadyGroup) -> bool:
        """A choice is `trained` if any stage trained on it. Says whether every stage was done with them."""
        change = Change()
        for choice in group.choices:
            pipeline = self._client.pipeline(transaction=False)
            for name in self._config.trained_stages:
                key = Keys(name).inference(choice.inference_id)
                pipeline.hmget(key, f"{_HANDED}:{choice.index}", f"fate:{choice.index}")
            fates = [fate and fate.decode() for is_handed, fate in pipeline.execute() if is_handed]
            if not all(fates):
                return False
            fate = TRAINED if TRAINED in fates else next(iter(fates), "invalid")
            enter_fate(change, self._keys, choice.inference_id, choice.index, fate)
        consume_group(change, self._keys, self._config, entry, group, None)
        self._lease.apply(change)
        pipeline = self._client.pipeline(transaction=False)
        for name, choice in product(self._config.stages, group.choices):
            pipeline.pexpire(Keys(name).inference(choice.inference_id), lifetime_ms(self._config))
        pipeline.execute()
        return True


def _took_a_chance(records: Mapping[str, Record], choice: ReadyChoice) -> bool:
    outputs = records[choice.inference_id].outputs if choice.inference_id in records else []
    return choice.index < len(outputs) and not outputs[choice.index].deterministic
