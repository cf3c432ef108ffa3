from itertools import permutations

import pytest

from liveloop_core.config import RewardsConfig
from liveloop_core.log.ledger import ChoiceState, Ledger
from liveloop_core.log.slots import Feedback
from liveloop_core.log.writer import MAX_FIELDS, Log, Verdict
from tests.core.helpers import KEYS, POLICY, discard, pick, record, reward


@pytest.fixture
def send(redis):
    return lambda *items: Log(redis).append([(POLICY, item) for item in items])


@pytest.fixture
def ledger(redis):
    return Ledger(redis, POLICY)


def feedback(redis, made, index=0):
    return Feedback.read(redis.hgetall(KEYS.inference(made.id)), index)


def test_a_repeated_record_is_one_entry(send, redis, ledger):
    made = record(n=3)
    assert send(made, made) + send(made) == [Verdict.ACCEPTED] * 3
    assert (redis.xlen(KEYS.records), ledger.books().waiting) == (1, 3)
    assert ledger.look_up(made.id, RewardsConfig()) == (made, [ChoiceState("waiting", None, {}, None)] * 3)


def test_a_repeated_reward_is_one_entry(send, redis, ledger):
    made = record()
    first = reward(made, 0.1)
    assert send(first, first, reward(made, 0.1)) == [Verdict.ACCEPTED] * 3
    assert (redis.xlen(KEYS.rewards), ledger.books().counts["rewards:accepted"]) == (1, 1)
    assert feedback(redis, made).values == {"reward": 0.1}


def test_the_last_write_wins_in_whatever_order_they_reach_redis(send, redis):
    for order in permutations(range(3)):
        made = record()
        writes = [reward(made, 1), reward(made, 0), reward(made, 1)]
        send(*(writes[at] for at in order))
        assert feedback(redis, made).values == {"reward": 1}, order


def test_a_write_for_every_choice_and_one_for_a_single_choice_overrule_each_other(send, redis):
    send(reward(made := record(n=2), 1), reward(made, 5, index=1))
    assert [feedback(redis, made, index).values["reward"] for index in (0, 1)] == [1, 5]
    send(reward(made, 1))
    assert [feedback(redis, made, index).values["reward"] for index in (0, 1)] == [1, 1]


def test_a_pick_can_be_changed_and_changed_back(send, redis):
    send(pick(made := record(n=3), 0, shown=[0, 1]), pick(made, 2))
    assert feedback(redis, made, 2) == Feedback({"reward": 1}, discarded=False)
    send(pick(made, 0, shown=[0, 1]))
    assert [feedback(redis, made, index).discarded for index in range(3)] == [False, False, True]


def test_once_closed_a_repeat_is_accepted_and_anything_new_is_refused(send, redis, ledger):
    send(reward(made := record(), 1, "a"), reward(made, 2, "b:c"))
    redis.hset(KEYS.inference(made.id), "closed", 1)
    verdicts = send(reward(made, 1, "a"), reward(made, 0, "a"), discard(made))
    assert verdicts == [Verdict.ACCEPTED, Verdict.CLOSED, Verdict.CLOSED]
    assert feedback(redis, made) == Feedback({"a": 1, "b:c": 2}, discarded=False)
    assert ledger.books().counts["rewards:too_late"] == 2


def test_past_the_window_only_a_repeat_is_accepted(send, redis):
    known, unknown = record(), record()
    send(reward(known, 1))
    late = [reward(made, value, past_window=True) for made, value in [(known, 1), (known, 0), (unknown, 1)]]
    assert send(*late) == [Verdict.ACCEPTED, Verdict.PAST_WINDOW, Verdict.PAST_WINDOW]
    assert not redis.exists(KEYS.inference(unknown.id))


def test_the_names_that_one_inference_can_be_sent_are_bounded(send, redis):
    made = record()
    redis.hset(KEYS.inference(made.id), mapping={f"slot:*:{name}": "1 1.0" for name in range(MAX_FIELDS)})
    assert send(reward(made, 1, "another")) == [Verdict.FULL]


def test_appends_carry_on_when_redis_has_forgotten_the_scripts(redis):
    log = Log(redis)
    log.append([(POLICY, record())])
    redis.script_flush()
    log.append([(POLICY, record()), ("other", record())])
    assert [Ledger(redis, name).books().waiting for name in (POLICY, "other")] == [2, 1]


def test_lost_records_are_in_the_books(redis, ledger):
    Log(redis).count_lost(POLICY, 4, "spool_full")
    books = ledger.books()
    assert (books.counts["logged"], books.dropped, books.waiting) == (4, {"spool_full": 4}, 0)


def test_a_look_up_shows_every_name_and_weighs_those_that_count(send, ledger):
    config, made = RewardsConfig(weights={"a": 2.0, "b": -1.0}), record(n=2)
    send(reward(made, 3, "a", 0), reward(made, 1, "b", 0), reward(made, 7, "other"))
    assert ledger.look_up(made.id, config) is None
    send(made)
    assert ledger.look_up(made.id, config)[1] == [
        ChoiceState("waiting", 5, {"a": 3, "b": 1, "other": 7}, None),
        ChoiceState("waiting", None, {"other": 7}, None),
    ]
