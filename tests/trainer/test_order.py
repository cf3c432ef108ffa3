"""Which groups a trainer takes when it is behind."""

from itertools import count

import pytest

from liveloop_core.formats import encode
from liveloop_core.log.updates import UpdateLog
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import UpdateCheckpoint
from liveloop_trainer.batching import order
from tests.core.helpers import KEYS, record, reward
from tests.privacy.helpers import books
from tests.trainer.joining import PAST_RETENTION, Join


class Site(Join):
    """Its rewards count up, so that they name the answers in the order of their feedback."""

    def __init__(self, client):
        super().__init__(client, train={"batch_size": 2})
        self._numbers = count()

    def rate(self, how_many, records=()):
        # Those that close in the same millisecond are queued by id.
        records = records or sorted((record() for _ in range(how_many)), key=lambda made: made.id)
        self.run(*records, *(reward(made, next(self._numbers)) for made in records))
        self.batches.bound()

    def update(self):
        batch = self.batches.next()
        self.batches.consume(change := Change(), batch, ["trained"] * len(batch.samples), 1)
        self.lease.apply(change)
        return [sample.reward for sample in batch.samples]


@pytest.fixture
def site(redis, monkeypatch):
    monkeypatch.setattr(order, "PLENTY", 16)
    return Site(redis)


def test_a_trainer_that_keeps_up_takes_the_oldest(site):
    site.rate(4)
    assert [site.update(), site.update()] == [[0, 1], [2, 3]]


def test_a_pause_loses_nothing_and_ends_on_its_later_feedback(site):
    site.rate(60)
    assert [sample.reward for sample in site.train()] == [58, 59, 56, 57, *range(56)]
    site.batches.bound()
    assert books(site) == {"trained": 60}


def test_a_trickle_goes_ahead_of_a_backlog(site):
    site.rate(20)
    assert [site.update() for _ in range(3)] == [[18, 19], [16, 17], [0, 1]]
    site.rate(2)
    assert [site.update(), site.update()] == [[20, 21], [2, 3]]


@pytest.mark.parametrize(("rate", "patience"), [(3, 8), (8, 5)], ids=["enough trained on", "enough come"])
def test_under_a_flood_it_takes_the_newest_and_then_skips_what_it_passed_over(site, rate, patience):
    site.rate(8)
    for flood in range(1, 11):
        site.rate(rate)
        assert ("outrun" in books(site)) == (flood > patience)
        assert site.update() == [rate * flood + 6, rate * flood + 7]
    site.batches.bound()
    assert min(sample.reward for sample in site.train(after=PAST_RETENTION + 1)) > rate * 7 + 7
    assert books(site) == {"trained": 20 + 3 * (rate - 2), "outrun": 8 + 7 * (rate - 2)}


def test_slow_feedback_is_as_new_as_quick(site):
    site.run(*(slow := [record(), record()]))
    site.rate(10)
    site.rate(2, slow)
    site.update()
    assert site.fates(*slow) == ["trained"] * 2


def test_an_interrupted_batch_of_the_newest_is_formed_again(site, redis):
    site.rate(10)
    batch = site.batches.next()
    first, last = batch.groups
    redis.hset(KEYS.checkpoint, "state", encode(UpdateCheckpoint(first_entry=first, last_entry=last)))
    restarted = Site(redis)
    restarted.rate(10)
    assert restarted.batches.next(UpdateLog(restarted.lease).begun()) == batch
