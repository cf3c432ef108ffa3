"""A greedy answer is `greedy` until it gets feedback, and from then on like any other."""

import pytest

from liveloop_proto.v1.record_pb2 import Column
from tests.core.helpers import KEYS, record, reward
from tests.trainer.joining import PAST_RETENTION, PAST_WINDOW, Join


@pytest.fixture
def join(redis):
    return Join(redis)


@pytest.mark.parametrize("order", ["together", "reward first", "record first"])
def test_its_reward_makes_a_sample_and_the_books_balance(join, order):
    made = record(greedy=True)
    items = [made, reward(made, 1)]
    reads = {"together": [items], "reward first": [items[1:], items[:1]], "record first": [[made], items[1:]]}
    for read in reads[order]:
        assert set(join.run(*read)) == {"accepted"}
    assert (join.ledger.books().waiting, join.ledger.books().dropped) == (1, {})
    (sample,) = join.train(after=PAST_RETENTION)
    assert (sample.reward, sample.answer.output.deterministic) == (1, True)
    assert join.ledger.books().inferences == {"logged": 1, "waiting": 0, "trained": 1, "dropped": {}}


def test_a_changed_thumb_is_trained_on_again(join):
    first, second = record(greedy=True), record(greedy=True)
    join.run(first, second, reward(first, 1), reward(second, 0))
    join.train(after=PAST_WINDOW)
    join.run(reward(first, 0))
    (sample,) = join.train(after=PAST_WINDOW)
    assert (sample.revised.first, sample.revised.last) == (1, 0)
    assert join.ledger.books().inferences == {"logged": 2, "waiting": 0, "trained": 2, "dropped": {}}


def test_an_accepted_reward_keeps_its_record_however_far_behind_the_trainer_is(join, redis):
    join.run(made := record(greedy=True), other := record())
    join.send(*(reward(other, value) for value in range(300)), reward(made, 1))
    assert redis.ttl(KEYS.inference(made.id)) == -1
    join.run(after=10 * PAST_RETENTION)
    assert made.id in [sample.answer.record.id for sample in join.train(after=20 * PAST_RETENTION)]


def test_silence_that_has_a_value_covers_it(redis):
    join = Join(redis, rewards={"missing": -1})
    join.run(made := record(greedy=True))
    assert join.outcomes(made) == ["waiting"]
    join.run(after=PAST_WINDOW)
    assert (join.outcomes(made), join.ledger.books().dropped) == ([-1], {})


def test_it_is_counted_once_if_silence_gets_a_value_while_it_awaits_feedback(join, redis):
    join.run(made := record(greedy=True))
    later = Join(redis, rewards={"missing": -1})
    later.run(reward(made, 1), after=PAST_WINDOW)
    assert (later.outcomes(made), later.ledger.books().dropped) == ([1], {})


@pytest.mark.parametrize(("choices", "outcome"), [(3, 1), (0, "greedy")])
def test_a_discrete_action_teaches_and_a_gaussians_mean_does_not(join, choices, outcome):
    made = record(greedy=True)
    made.control.columns.append(Column(name="action_mask", dtype="|b1", shape=[choices]))
    join.run(made, reward(made, 1))
    assert join.outcomes(made) == [outcome]
