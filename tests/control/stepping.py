"""Steps as a server logs them, and their join, driven by hand through a real Redis."""

from itertools import count

import numpy as np

from liveloop_core.config import ControlConfig
from liveloop_core.log import step_rows
from liveloop_core.log.ids import InferenceId, StepIds
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.outcomes import find_outcome
from liveloop_core.log.step_rows import as_record
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_policies.control import steps
from liveloop_policies.control.spaces import Spaces
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.steps.batches import StepBatches
from liveloop_trainer.steps.joiner import StepJoiner
from tests.core.helpers import KEYS, POLICY
from tests.trainer.joining import AnyScorer, Join, clock_ahead

SPACES = {
    "observation_space": {"type": "box", "shape": [4]},
    "action_space": {"type": "discrete", "n": 2},
}
HINDSIGHT = {"network": "decision_transformer"}

_attempts, _clock = count(1), count(1_767_225_600_000)


def control_config(**sections):
    return ControlConfig.model_validate({"kind": "control"} | SPACES | sections)


ROW = steps.row_type(Spaces(control_config()), 0)


def step(name, number, after=None, **columns):
    """One try at a step, served later than all before it. Its reward is its number."""
    follows = after["attempt"] if after else 0
    usual = {"step": number, "attempt": next(_attempts), "follows": follows, "reward": number}
    return usual | {"episode_id": name, "created_ms": next(_clock)} | columns


def episode(name, actions, end="terminated", linked=True, versions=None, **columns):
    """With `end=None`, the last of the rows is an action that has no reward yet."""
    rows = []
    for number in range(actions + 1):
        version = {"version": versions[min(number, len(versions) - 1)]} if versions else {}
        rows.append(step(name, number, rows[-1] if rows and linked else None, **version, **columns))
    if end:
        rows[-1][end] = True
    return rows


def again(row, **columns):
    return row | {"attempt": next(_attempts), "created_ms": next(_clock)} | columns


def as_array(rows):
    array = np.zeros(len(rows), ROW)
    for name in {name for row in rows for name in row} & set(ROW.names):
        array[name] = [row.get(name, 0) for row in rows]
    return array


def logged(*rows):
    """The record of one batch of steps."""
    record = Record(id=StepIds(POLICY, len(rows)).record_id, control=step_rows.pack(as_array(rows)))
    record.created_ms = max(row["created_ms"] for row in rows)
    record.control.episode_ids.extend(row["episode_id"] for row in rows)
    record.control.tasks.extend(row.get("task", "") for row in rows)
    if any("user" in row for row in rows):
        record.control.users.extend(row.get("user", "") for row in rows)
        record.control.metadata.extend(row.get("metadata", "") for row in rows)
    return record


def singly(rows):
    return [logged(row) for row in rows]


def lone(**columns):
    record = steps.lone_record(as_array([step("", 0, **columns)]))
    record.id = str(InferenceId(POLICY))
    return record


def column(record, name):
    return step_rows.unpack(record.control)[name].tolist()


class StepJoin(Join):
    def __init__(self, client, scorer=None, **sections):
        self.client, self.config, self.scorer = client, control_config(**sections), scorer or AnyScorer()
        self.ledger, self.lease = Ledger(client, POLICY), Lease(client, POLICY)
        client.set(KEYS.lease, self.lease.token)
        self.restart()

    def restart(self):
        self.batches = StepBatches(
            self.lease, POLICY, self.config, self.config.segmentation, self.scorer, lambda _: True
        )

    def joiner(self, on_record=lambda _: None):
        return StepJoiner(self.lease, self.config, self.config.segmentation, on_record)

    def segments(self):
        return [as_record(group.segment) for group in self.ready() if group.segment.steps]

    def spans(self):
        """The steps of the rows of each segment that is ready."""
        return [column(record, "step") for record in self.segments()]

    def books(self):
        books = self.ledger.books()
        counts = {"waiting": books.waiting, "trained": books.counts["trained"]} | books.dropped
        return {fate: number for fate, number in counts.items() if number}

    def outcome(self, row):
        return find_outcome(self.client, KEYS, row["attempt"], 0, row.get("deterministic", False))

    def commit(self, batch, fates=None):
        self.batches.consume(change := Change(), batch, fates or ["trained"] * len(batch.samples), 1)
        self.lease.apply(change)

    def next(self, begun=None, after=0):
        with clock_ahead(after):
            return self.batches.next(begun)

    def is_idle(self, after):
        seconds, _ = self.client.time()
        has_expired = self.client.zcount(KEYS.silent, "-inf", (seconds + after) * 1000)
        return super().is_idle(after) and not has_expired
