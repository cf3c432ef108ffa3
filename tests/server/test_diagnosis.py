"""Each sentence, from books that the real log and join have kept."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from liveloop_core.gates.decline.samples import Observation
from liveloop_core.gates.decline.watch import Watch
from liveloop_core.log.ledger import Books
from liveloop_core.log.writer import Log
from liveloop_core.versions.replicas import Replica
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.monitoring.diagnosis import Evidence, diagnose
from tests.core.helpers import KEYS, POLICY, discard, policy_config, record, reward
from tests.trainer.joining import PAST_WINDOW, Join


@pytest.fixture
def join(redis):
    return Join(redis)


def sentence(join, **changes):
    books, running = join.ledger.books(), join.ledger.trainer_is_running()
    evidence = Evidence(join.config, books, join.ledger.since_mark(books), Release(), [], running, None, None)
    return diagnose(replace(evidence, **changes))


def no_signal(low, high):
    return {"outcome": "no_signal", "reward_min": low, "reward_max": high}


def test_from_no_traffic_to_training(join):
    assert sentence(join) == "No requests have been logged yet."
    join.run(first := record(), second := record())
    assert sentence(join).startswith("No rewards have arrived yet")
    join.run(reward(first, 1), reward(second, 0))
    assert sentence(join) == "Waiting for a batch: 2 of 32 rewarded answers are ready."
    join.train(after=61)
    release = Release(version=1, head=1)
    assert sentence(join, release=release) == (
        "Training: 2 answers trained on, and version 1 is live. No change in the reward is shown so far."
    )


def test_stale_traffic_is_put_down_to_a_release_that_is_behind(join):
    books = Books(Counter({"logged": 10, "dropped:stale": 8, "trained": 2}))
    assert "set `train.learning_rate = " in sentence(join, books=books, recent=books)
    behind = sentence(join, books=books, recent=books, release=Release(version=2, head=9))
    assert behind.startswith("80% of the traffic is stale, as the trainer is at version 9 while 2 is served")


def test_no_trainer_comes_before_everything_else(join, redis):
    join.run(record(greedy=True))
    redis.delete(KEYS.lease)
    assert sentence(join).startswith("No trainer is running")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"replicas": [Replica("r1", 1, 2, "bad checksum")], "release": Release(version=2)},
            "Replica r1 refused version 2: bad checksum.",
        ),
        ({"replicas": [Replica("r1", 0, 2, "bad checksum")]}, "No rewards have arrived"),
        ({"audit": {"passed": False, "parity_error": 0.314}}, "log-probabilities differ by 0.31,"),
        ({"audit": {"passed": False, "parity_error": None}}, "log-probabilities are not all finite"),
        (
            {"last_update": {"outcome": "rejected", "reason": "too far"}},
            "The last update was rejected: too far.",
        ),
        ({"last_update": no_signal(1.0, 1.0)}, "Every reward is 1: nothing to compare so far. Unrated"),
        ({"last_update": no_signal(0.3, 0.1 + 0.2)}, "Every reward is 0.3:"),
        ({"last_update": no_signal(0.0, 1.0)}, "The answers within each group get the same reward"),
        ({"last_update": no_signal(None, None)}, "No rewards have arrived"),
        ({"release": Release(version=1, head=3, pinned=True)}, "Serving is pinned to version 1"),
        (
            {"release": Release(version=1, head=3), "config": policy_config(release={"mode": "manual"})},
            "Version 3 waits for `liveloop promote POLICY 3`",
        ),
        ({"release": Release(version=1, head=3)}, "No rewards have arrived"),
    ],
)
def test_reports_replicas_and_the_release(join, changes, expected):
    join.run(record())
    assert expected in sentence(join, **changes)


def test_a_learning_rate_of_zero(redis):
    assert sentence(Join(redis, train={"learning_rate": 0})).startswith("train.learning_rate is 0")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"delivered": 0}, "92% of answers never reach"),
    ],
)
def test_traffic_that_teaches_nothing(join, options, expected):
    join.run(*(record(**options) for _ in range(23)), record(), record())
    assert sentence(join).startswith(expected)


@pytest.mark.parametrize("count", [1, 50])
def test_greedy_requests_are_not_blamed_while_they_await_feedback(join, count):
    join.run(*(record(greedy=True) for _ in range(count)), record(), record())
    assert sentence(join).startswith("No rewards have arrived")


def test_traffic_that_was_put_right_is_no_longer_blamed(join):
    join.run(*(record(n=100, delivered=0) for _ in range(20)))
    assert "never reach" in sentence(join)
    join.run(*(record(n=100) for _ in range(5)))
    assert sentence(join).startswith("No rewards have arrived")


def test_a_repeated_seed(join):
    join.run(*(record(noise_id=7) for _ in range(9)), record(noise_id=8))
    assert sentence(join).startswith("80% of requests repeat a prompt with the same seed")


def test_late_rewards(join):
    join.run(made := record(), after=PAST_WINDOW)
    late = reward(made, 1)
    late.past_window = True  # as a server finds from the id
    join.run(late)
    assert sentence(join).startswith("Most rewards arrive after the window of 1h")


def test_orphans(join):
    join.run(record(episode_id="chat-1"), reward("chat_1", 1), after=PAST_WINDOW)
    assert sentence(join).startswith("Most rewards name an episode or inference that was never logged")


def test_silence_and_discards(join):
    join.run(record(), after=PAST_WINDOW)
    assert sentence(join).startswith("100% of answers get no reward within the window")
    join.run(made := record(n=3), discard(made))
    assert sentence(join).startswith("75% of answers are discarded")


def test_rewards_under_a_name_that_does_not_count(redis):
    join = Join(redis, rewards={"weights": {"quality": 1.0}})
    join.run(made := record(), reward(made, 1))
    assert sentence(join).startswith("Rewards have arrived, and wait for other names")
    join.run(after=PAST_WINDOW)
    assert sentence(join).startswith("100% of answers get no reward named 'quality'")


def test_silence_with_a_value(redis):
    join = Join(redis, rewards={"missing": 0})
    join.run(made := record(), reward(made, 1))
    assert sentence(join).startswith("Silence has a value")
    assert sentence(join, last_update=no_signal(0, 0)).endswith(
        "post them to /v1/rewards with the id of an answer."
    )


def test_silence_with_a_value_and_no_rewards_has_a_cure(redis):
    join = Join(redis, rewards={"missing": 0})
    join.run(record())
    assert sentence(join).startswith("No rewards have arrived yet: post them to /v1/rewards")
    assert sentence(join).endswith('to learn sooner, set `rewards.window = "10m"`.')


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("stale", "too far from the current policy"),
        ("no_signal", "all rewards are equal"),
        ("invalid", "cannot be read or scored"),
        ("spool_full", "the spool was full"),
    ],
)
def test_the_reason_for_most_drops(join, redis, reason, expected):
    Log(redis).count_lost(POLICY, 3, reason)
    assert expected in sentence(join)
    outweighed = Books(join.ledger.books().counts + Counter(logged=3, trained=3))
    assert sentence(join, books=outweighed, recent=outweighed).startswith("Training")


def with_books(join, counts, **changes):
    books = Books(Counter({"logged": 1000} | counts))
    return sentence(join, books=books, recent=books, **changes)


@pytest.mark.parametrize(
    ("means", "start", "claim"),
    [
        ((0.25, 0.5, 0.75), "Learning", "has risen from 0.2"),
        ((0.75, 0.5, 0.25), "Training", "has fallen from 0.7"),
        ((0.25, 0.75, 0.4), "Training", "has fallen from 0.7"),
        ((0.5, 0.5, 0.5), "Training", "No change in the reward is shown"),  # as with shuffled thumbs
    ],
)
def test_learning_is_claimed_only_where_the_reward_has_risen(join, means, start, claim):
    chance = random.Random(0)
    watch = Watch()
    for mean in means:
        for _ in range(400):
            watch.observe(Observation(float(chance.random() < mean), 0, 0, 0), 0)
    shown = {"trend": watch.trend.describe(), "rests_for": 0, "last_rollback": None, "comparison": None}
    text = with_books(join, {"trained": 1000}, watch=shown)
    assert text.startswith(start) and claim in text


def test_greedy_requests_whose_feedback_trains_are_not_said_to_teach_nothing(join):
    text = with_books(join, {"trained": 100, "dropped:greedy": 900})
    assert text.startswith("Training: 100 answers") and "nothing" not in text
    assert "greedy" not in text


def test_unrated_answers_are_no_fault_where_they_are_the_other_side(join):
    update = {"outcome": "published", "silent": 64}
    text = with_books(join, {"trained": 100, "dropped:no_reward": 900}, last_update=update)
    assert text.startswith("Training: 100 answers") and "unrated answers are the other" in text


def test_a_batch_that_was_all_right_brings_no_advice(join):
    text = with_books(join, {"trained": 900, "dropped:no_signal": 32}, last_update=no_signal(1.0, 1.0))
    assert text == "Every reward of the last batch was 1, so it had nothing to teach."


@pytest.mark.parametrize(
    "counts", [{"ready": 21_280, "dropped:stale": 900}, {"dropped:outrun": 300, "dropped:stale": 600}]
)
def test_a_trainer_that_is_behind_is_named_and_the_learning_rate_is_not(join, counts):
    text = with_books(join, {"trained": 100} | counts)
    assert "The trainer is behind" in text and "learning_rate" not in text


def test_a_fate_that_has_no_advice_is_named(join):
    text = with_books(join, {"trained": 100, "dropped:unheard_of": 900})
    assert text.startswith("Training") and "90% of the recent traffic is left out as `unheard_of`" in text
