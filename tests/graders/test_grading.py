"""Graders beside the join: what each answer ends up with."""

import pytest

from liveloop_core.graders.grading import last_failures, ungraded_requests
from liveloop_core.redis.errors import LeaseLost
from liveloop_proto.v1.record_pb2 import EPISODE_END_TERMINATED
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.monitoring.diagnosis import Evidence, diagnose
from liveloop_trainer.graders.consumer import grading
from tests.core.helpers import KEYS, POLICY, discard, record, reward
from tests.graders.helpers import answered, function, judge_saying, verdict
from tests.trainer.joining import PAST_RETENTION, PAST_WINDOW, Join
from tests.waiting import wait_for

ONE = {"functions": {"f": function()}}


def graders(join):
    return grading(join.lease, POLICY, join.config.rewards)


def grade(join, *records):
    join.send(*records)
    with graders(join):
        wait_for(lambda: not ungraded_requests(join.client, POLICY), "the graders")
    join.run()
    return join.outcomes(*records)


def diagnosis(join):
    books, failures = join.ledger.books(), last_failures(join.config.rewards, join.ledger.reports())
    return diagnose(Evidence(join.config, books, books, Release(), [], True, None, None, None, failures))


def test_two_graders_add_up_and_a_failure_drops_only_its_own_answer_at_once(redis):
    with judge_saying(verdict("Score: 5")) as (judge, _):
        join = Join(redis, rewards=ONE | {"judges": {"j": judge}})
        found = grade(join, answered("[-1, None, b'bad', 2][answer['index']]", n=4))
    assert found == [-0.5, 0.5, "ungraded", 2.5]
    assert diagnosis(join).endswith(
        "The reward function 'f' failed on 1 of 4 recent answers, last with: it returned bytes, "
        "which is neither a number, feedback, both nor None. Mend that, and restart the trainer."
    )


def test_a_full_redis_does_not_run_up_the_judges_bill(redis):
    def refusals():
        return redis.info("errorstats").get("errorstat_OOM", {"count": 0})["count"]

    with judge_saying(verdict("Score: 5")) as (judge, requests):
        join, before = Join(redis, rewards={"judges": {"j": judge}}), refusals()
        join.send(made := answered())
        redis.config_set("maxmemory", 1)
        with graders(join):
            try:
                wait_for(lambda: refusals() >= before + 3, "some tries")
            finally:
                redis.config_set("maxmemory", 0)
            wait_for(lambda: not ungraded_requests(redis, POLICY), "the graders")
    join.run()
    assert join.outcomes(made) == [0.5] and len(requests) == 1


def test_no_opinion_is_silence_and_a_failure_is_not(redis):
    assert grade(Join(redis, rewards=ONE), answered("None")) == ["no_reward"]
    join = Join(redis, rewards=ONE | {"missing": 0.25})
    grade(join, silent := answered("None"), failed := answered("1 / 0"))
    join.run(after=PAST_WINDOW)
    assert join.outcomes(silent, failed) == [0.25, "ungraded"]


def test_beside_users_rewards(redis):
    join = Join(redis, rewards=ONE | {"weights": {"f": 2, "reward": 1}})
    liked, ignored, hidden, failed = records = [*(answered() for _ in range(3)), answered("1 / 0")]
    join.send(discard(hidden))
    assert grade(join, *records) == ["waiting", "waiting", "discarded", "ungraded"]
    join.run(reward(liked, 5), reward(failed, 5), never_graded := answered(), reward(never_graded, 5))
    assert join.outcomes(liked, never_graded) == [7, "waiting"]
    join.run(after=PAST_WINDOW)
    assert join.outcomes(ignored, failed, never_graded) == [2, "ungraded", "ungraded"]


def test_a_failed_turn_takes_the_earlier_turns_with_it(redis):
    def episode(name, *deeds):
        turns = [answered(deed, episode_id=name) for deed in deeds]
        turns[-1].context.episode_end = EPISODE_END_TERMINATED
        return turns

    found = grade(Join(redis, rewards=ONE), *episode("a", "None", "1", "2"), *episode("b", "1", "1 / 0", "2"))
    assert found == [1, 1, 2, "ungraded", "ungraded", 2]


def test_an_episode_waits_for_the_grades_of_all_its_turns(redis):
    join = Join(redis, rewards=ONE)
    first, last = answered(episode_id="a"), answered(episode_id="a", episode_end=EPISODE_END_TERMINATED)
    join.run(first, last, reward(last, 2, "f"))
    assert join.outcomes(first, last) == ["waiting"] * 2
    grade(join)
    assert join.outcomes(first, last) == [1, 2]


def test_a_greedy_answer_is_graded(redis):
    join = Join(redis, rewards=ONE)
    assert grade(join, answered(greedy=True), record(greedy=True)) == [1, "greedy"]


def test_what_cannot_be_graded_fairly_is_not(redis):
    join, cut_short = Join(redis, rewards=ONE), answered()
    cut_short.outputs[0].finish_reason = "cancelled"
    redis.xadd(KEYS.records, {"batch": b"\xff"})
    stepless = answered(greedy=True)
    stepless.outputs[0].ClearField("logprobs")
    assert grade(join, stepless, cut_short, record()) == ["greedy", "no_reward", "ungraded"]
    assert "give the servers the same config" in diagnosis(join)


def test_graders_that_are_behind_say_so(redis):
    join = Join(redis, rewards=ONE | {"window": 0.5})
    assert grade(join, answered("time.sleep(600)")) == ["ungraded"]
    assert "raise its concurrency" in diagnosis(join)


def test_a_restart_loses_none_and_counts_none_twice(redis, tmp_path, monkeypatch):
    join = Join(redis, rewards=ONE)
    records = [answered(f"wait_for_file({str(tmp_path / 'go')!r})") for _ in range(5)]
    join.send(*records)
    with graders(join):
        wait_for(lambda: redis.xpending(KEYS.records, "graders")["pending"], "the first to be read")
    (tmp_path / "go").touch()

    def lose_lease(*_):
        raise LeaseLost

    with monkeypatch.context() as patch:  # so that rewards are written, and never acknowledged
        patch.setattr(join.lease, "apply", lose_lease)
        with graders(join):
            wait_for(lambda: redis.xlen(KEYS.rewards), "a reward")
    grade(join)
    assert join.outcomes(*records) == [1] * 5
    assert redis.xlen(KEYS.rewards) == join.ledger.books().counts["rewards:accepted"] == 5


@pytest.mark.parametrize(("rewards", "kept"), [(ONE, 1), ({}, 0)])
def test_records_are_kept_for_graders_only_while_the_config_has_some(redis, rewards, kept):
    grade(Join(redis, rewards=ONE))
    join = Join(redis, rewards=rewards)
    if not rewards:
        grade(join)
    join.run(answered())
    for waited in (0, 121, 121):  # a record outlasts its closing by two minutes
        join.run(after=PAST_RETENTION + waited)
    assert redis.xlen(KEYS.records) == kept
