"""The join, driven by hand through a real Redis."""

from contextlib import contextmanager

import pytest

from liveloop_core.formats import decode
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import server_time_ms
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_proto.v1.ledger_pb2 import ReadyGroup
from liveloop_trainer.batching.batches import Batches
from liveloop_trainer.join.joiner import Joiner
from tests.core.helpers import KEYS, POLICY, policy_config

PAST_WINDOW, PAST_RETENTION = 3601, 86401  # seconds, for the default config


@contextmanager
def clock_ahead(seconds):
    """The trainer reads Redis's clock as this much later, so that no test waits out a window."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("join.joiner", "batching.batches", "batching.silence"):
            patch.setattr(
                f"liveloop_trainer.{module}.server_time_ms",
                lambda *asked: server_time_ms(*asked) + int(seconds * 1000),
            )
        yield


def late(feedback):
    """As if a server had received it after the window."""
    feedback.received_us = (now_ms() + PAST_WINDOW * 1000) * 1000
    return feedback


def lesson(choice):
    """A ready choice's reward and correction, with None for one that is absent."""
    return tuple(
        getattr(choice, name) if choice.HasField(name) else None for name in ("reward", "correction")
    )


class AnyScorer:
    """Finds no fault, and needs no model."""

    def fault(self, answer):
        return None

    def corrected(self, answer, text):
        return answer, answer


class Join:
    def __init__(self, client, **sections):
        self.client, self.config = client, policy_config(**sections)
        self.ledger, self.lease = Ledger(client, POLICY), Lease(client, POLICY)
        self.batches = Batches(self.lease, POLICY, self.config, AnyScorer(), lambda _: True)
        client.set(KEYS.lease, self.lease.token)  # never lapses, however slow the machine

    def send(self, *items):
        """Returns each item's verdict."""
        return [verdict.value for verdict in Log(self.client).append([(POLICY, item) for item in items])]

    def joiner(self, on_record=lambda _: None):
        return Joiner(self.lease, self.config, on_record)

    def run(self, *items, after=0):
        """Send the items, then run a new joiner until it has nothing to do, `after` seconds from now."""
        verdicts, joiner = self.send(*items), self.joiner()
        with clock_ahead(after):
            for _ in range(100):
                joiner.step()
                if self.is_idle(after):
                    return verdicts
        raise AssertionError("the join never comes to rest")

    def outcomes(self, *records):
        """For each choice: its final reward, or why it was dropped, or "waiting"."""
        found = []
        for record in records:
            fields = self.client.hgetall(KEYS.inference(record.id))
            for index in range(len(record.outputs)):
                final, fate = fields.get(b"reward:%d" % index), fields.get(b"fate:%d" % index, b"waiting")
                found.append(float(final) if final else fate.decode())
        return found

    def fates(self, *records):
        return [
            (self.client.hget(KEYS.inference(record.id), f"fate:{index}") or b"waiting").decode()
            for record in records
            for index in range(len(record.outputs))
        ]

    def ready(self):
        return [decode(ReadyGroup, fields[b"group"]) for _, fields in self.client.xrange(KEYS.ready)]

    def train(self, after=0, fate="trained"):
        """Enter every batch that is due in the books with this fate, and return their samples."""
        samples = []
        with clock_ahead(after):
            while batch := self.batches.next():
                self.batches.consume(change := Change(), batch, [fate] * len(batch.samples), 1)
                self.lease.apply(change)
                samples += batch.samples
        return samples

    def take(self, after=0):
        """`train`, returning the ready choices that it consumed."""
        before = self.ready()
        self.train(after)
        left = self.ready()
        return [choice for group in before if group not in left for choice in group.choices]

    def is_idle(self, after):
        for stream in (KEYS.records, KEYS.rewards):
            group = next(g for g in self.client.xinfo_groups(stream) if g["name"] == b"trainer")
            unread = self.client.xrange(stream, b"(" + group["last-delivered-id"], count=1)
            if group["pending"] or unread:
                return False
        return not self.client.zcount(KEYS.due, "-inf", server_time_ms(self.client) + after * 1000)
