"""What becomes of a comparison in the log, with a pick and without."""

import pytest

from liveloop_core.log.comparisons import COMPARED, PICK
from liveloop_core.log.grading_consumer import GradingConsumer
from liveloop_core.log.ids import InferenceId
from tests.core.helpers import POLICY, correction, discard, pick, record, reward
from tests.trainer.joining import PAST_WINDOW, Join
from tests.trainer.sites import Site, ids_of

CONFIGS = [
    {},
    {"missing": 0},
    {"weights": {"thumb": -3.0, "sale": 1.0}},
    {"functions": {"length": {"call": "builtins:len"}}},
]


@pytest.fixture(autouse=True)
def without_blocking(monkeypatch):
    monkeypatch.setattr("liveloop_trainer.join.joiner._BLOCK_MS", None)


def comparison(**fields):
    made = record(n=2, **fields)
    made.id = str(InferenceId(POLICY, 2, is_comparison=True))
    made.assignment.arm = COMPARED
    return made


def picked(made, chosen):
    item = pick(made, chosen)
    for slot in item.slots:
        slot.name = PICK
    return item


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("rewards", CONFIGS)
def test_a_pick_is_queued_at_once_and_silence_teaches_nothing(redis, rewards, greedy):
    join = Join(redis, rewards=rewards)
    chosen = comparison(greedy=greedy)
    ignored = comparison(greedy=greedy, episode_id="e")
    join.run(chosen, ignored, picked(chosen, 1), reward("e", 1, name=next(iter(rewards.get("weights", "r")))))
    assert join.outcomes(chosen) == [0, 1]
    join.run(after=PAST_WINDOW)
    assert join.fates(ignored) == ["no_reward"] * 2
    assert {choice.inference_id for group in join.ready() for choice in group.choices} == {chosen.id}


def test_no_grader_or_teacher_reads_one(redis):
    join = Join(redis)
    consumer = GradingConsumer(join.lease)
    consumer.subscribe()
    consumer.read(1, 1)
    plain = record()
    join.send(comparison(), plain)
    assert [own.id for _, records in consumer.read(10, 1) for own in records] == [plain.id]


def test_picks_leave_one_sided_feedback_one_sided_and_supply_no_silence(redis):
    site = Site(redis, train={"batch_size": 16})
    unrated = set()
    for _ in range(4):
        made = comparison()
        answers = [record() for _ in range(4)]
        site.wave([comparison(), made, *answers], [None, None, 1, None, 1, None])
        site.send(picked(made, 0))
        unrated |= {own.id for own in answers[1::2]}
    silent = site.drain()
    assert silent and unrated.issuperset(ids_of(silent))


def test_a_pick_that_is_changed_or_taken_back_is_undone_whatever_the_others_scale(redis):
    join = Join(redis, train={"batch_size": 6, "max_wait": "1s"})
    changed, dropped = comparison(), comparison()
    stars = [record(), record()]
    join.run(*stars, *map(reward, stars, (30, 50)), changed, dropped, picked(changed, 0), picked(dropped, 0))
    assert len(join.train(after=2)) == 6
    join.run(picked(changed, 1), discard(dropped))
    advantages = {
        (own.answer.record.id, own.answer.index): own.revised.advantage for own in join.train(after=2)
    }
    assert advantages == {(changed.id, 0): -2, (changed.id, 1): 2, (dropped.id, 0): -1, (dropped.id, 1): 1}


def test_a_changed_word_is_not_counted_as_another_reward(redis):
    join = Join(redis)
    one, two = record(), record(n=2)

    def accepted_after(*items):
        assert set(join.run(*items)) == {"accepted"}
        return join.ledger.books().counts["rewards:accepted"]

    assert accepted_after(one, two, reward(one, 1), reward(one, 0), reward(one, 1), discard(one)) == 1
    assert accepted_after(reward(one, 1, name="sale"), correction(one, "a"), correction(one, "b")) == 3
    assert accepted_after(reward(two, 1, index=0), reward(two, 1, index=1), pick(two, 0), pick(two, 1)) == 5
    assert accepted_after(reward(two, 0), discard(two), reward("episode", 1), reward("episode", 0)) == 6

    def searches():
        stats = redis.info("commandstats")
        return [stats.get(f"cmdstat_{name}", {}).get("calls") for name in ("hkeys", "hgetall")]

    before = searches()
    join.send(reward("episode", 1, name="new"), reward(two, 1, index=1, name="new"))
    assert searches() == before  # which would take long in a hash with thousands of slots
