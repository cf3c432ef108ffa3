"""From segments to batches, and into the books."""

import pytest

from liveloop_core.formats import encode
from liveloop_core.log.ready import Span
from liveloop_core.redis.errors import LeaseLost
from liveloop_proto.v1.ledger_pb2 import UpdateCheckpoint
from tests.control.stepping import HINDSIGHT, StepJoin, episode, logged, lone
from tests.core.helpers import KEYS, reward
from tests.trainer.joining import AnyScorer

SMALL = {"batch_size": 4, "segment_length": 2}


@pytest.fixture
def join(redis):
    return StepJoin(redis, train=SMALL)


def pairs(names):
    """An episode of two steps for each name."""
    return [logged(*episode(name, 2)) for name in names]


def names(batch):
    return "".join(sample.answer.record.context.episode_id or "." for sample in batch.samples)


def test_one_episode_alone_is_a_batch_and_fates_are_counted_in_steps(join):
    rows = episode("a", 5, end=None)
    join.run(logged(*rows[:4]))
    assert not join.next()
    join.run(logged(*rows[4:]))
    batch = join.next()
    assert [(sample.reward, sample.group) for sample in batch.samples] == [(1.5, 0), (3.5, 1)]
    assert (batch.size, batch.count(["stale", "trained"])) == (4, {"stale": 2, "trained": 2})
    join.commit(batch, ["stale", "trained"])
    assert join.books() == {"stale": 2, "trained": 2, "waiting": 2}
    assert [join.outcome(row).fate for row in rows[1:5]] == ["stale", "trained", "trained", "waiting"]
    assert not join.ready() and not join.ledger.books().counts["ready"]


def test_a_short_batch_is_taken_after_max_wait(join):
    join.run(*pairs("a"))
    assert not join.next(after=-60)
    assert names(join.next(after=60)) == "a"


def test_a_lone_step_counts_as_one(join):
    first, second, greedy = lone(), lone(), lone(deterministic=True)
    join.run(*pairs("a"), first, greedy, reward(first, 1.0))
    assert not join.next(after=-60)
    join.run(second, reward(second, 0.0))
    batch = join.next()
    assert [sample.reward for sample in batch.samples] == [1, 0, 1.5]
    assert len({sample.group for sample in batch.samples}) == 3
    join.commit(batch, ["trained", "stale", "no_signal"])
    assert join.fates(first, second) == ["trained", "stale"]
    assert join.books() == {"trained": 1, "stale": 1, "no_signal": 2, "greedy": 1}
    assert not join.ready() and not join.ledger.books().counts["ready"]


def test_a_segment_that_cannot_be_scored_is_invalid(redis):
    class Picky(AnyScorer):
        def fault(self, answer):
            return "no" if answer.record.context.episode_id == "a" else None

    join = StepJoin(redis, Picky(), train=SMALL)
    join.run(*pairs("ab"))
    join.train()
    assert join.books() == {"invalid": 2, "trained": 2}


def test_two_batches_of_backlog_are_trained_on_in_order(join):
    join.run(*pairs("abcd"))
    assert names(join.next()) == "ab"


def test_of_a_longer_backlog_only_the_newest_batch_is_trained_on(join):
    old = episode("a", 2)
    join.run(logged(*old), *pairs("bcde"))
    join.commit(batch := join.next())
    assert (names(batch), join.books()) == ("de", {"trained": 4, "outrun": 6})
    assert join.outcome(old[0]).fate == "outrun"
    join.run(*pairs("fghij"))
    assert names(join.next()) == "ij"


def test_the_backlog_is_bounded_while_an_update_runs(join):
    join.run(*pairs("ab"))
    batch = join.next()
    for name in "cdefghijklmnopqrst":
        join.run(*pairs(name))
        join.batches.bound()
        assert join.ledger.books().counts["ready"] <= 4 * 4
    join.commit(batch)
    assert names(join.next()) == "st"
    assert join.books() == {"trained": 4, "outrun": 32, "waiting": 4}


def test_an_interrupted_update_finds_its_batch_again(join):
    join.run(*pairs("ab"))
    before = join.next()
    begun = Span(last=list(before.groups)[-1])
    join.client.hset(KEYS.checkpoint, "state", encode(UpdateCheckpoint(last_entry=begun.last)))
    join.restart()
    join.run(*pairs("cdefghijk"))
    join.batches.bound()
    assert join.books()["outrun"] and join.next(begun) == before


def test_lone_steps_are_not_skipped(join):
    waiting = lone()
    join.run(waiting, reward(waiting, 1.0))
    join.run(*pairs("abcde"))
    assert names(join.next()) == ".de"


def test_hindsight_skips_no_episode(redis):
    join = StepJoin(redis, train=SMALL, **HINDSIGHT)
    join.run(*pairs("abcdefghij"))
    join.batches.bound()
    join.train()
    assert join.books() == {"trained": 20}


def test_no_batch_is_formed_after_a_write_of_unknown_effect(join, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    join.run(*pairs("abcdefgh"))
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(join.lease, "apply", time_out)
        join.batches.bound()
    with pytest.raises(LeaseLost):
        join.next()
