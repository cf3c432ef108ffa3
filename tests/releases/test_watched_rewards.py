"""What the watch reads from a real log."""

import pytest

from liveloop_core.gates.decline import answers
from liveloop_core.gates.decline.answers import Answers
from liveloop_core.gates.decline.samples import group_of
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import server_time_ms
from tests.core.helpers import KEYS, POLICY, discard, policy_config, record, reward

HOUR_MS = 3_600_000


def served(arm="live", **options):
    made = record(**options)
    made.assignment.arm = arm
    return made


class Reader:
    def __init__(self, redis, **rewards):
        self._redis = redis
        self._answers = Answers(redis, POLICY, policy_config(rewards=rewards), since_ms=0)

    def after(self, *items, later_ms=0):
        Log(self._redis).append([(POLICY, item) for item in items])
        now_ms = server_time_ms(self._redis, KEYS) + later_ms
        found = self._answers.read(now_ms)
        while self._answers.is_behind:
            found += self._answers.read(now_ms)
        return found

    def rewards_after(self, *items, later_ms=0):
        return [seen.reward for seen in self.after(*items, later_ms=later_ms)]


def test_a_request_counts_once_and_waits_for_no_other(redis):
    reader = Reader(redis)
    rated = served(n=4, user="ada")
    assert reader.after(served(), rated) == []
    (seen,) = reader.after(reward(rated, 1, index=0), reward(rated, 0, index=1))
    assert (seen.reward, seen.group) == (0.5, group_of("ada"))
    assert reader.after(reward(rated, 1, index=2)) == []


def test_a_thumb_that_changes_while_it_settles_counts_as_its_last_word(redis):
    reader = Reader(redis, settle="1m")
    made = served()
    assert reader.after(made, reward(made, 0)) == reader.after(reward(made, 1)) == []
    assert reader.rewards_after(later_ms=61_000) == [1]


def test_other_arms_do_not_count(redis):
    records = [served(arm) for arm in ("canary", "holdback", "fixed", "extra", "earlier")]
    assert Reader(redis).rewards_after(*records, *(reward(own, at) for at, own in enumerate(records))) == [4]


def test_every_weighted_name_is_waited_for(redis):
    reader = Reader(redis, weights={"thumb": 1.0, "cost": -0.5})
    made = served()
    assert reader.after(made, reward(made, 1, "thumb")) == []
    assert reader.rewards_after(reward(made, 4, "cost")) == [-1]


def test_an_episode_counts_once_with_all_its_rewards(redis):
    reader = Reader(redis)
    task, chat = ([served(episode_id=name, step=step) for step in range(2)] for name in ("task", "chat"))
    assert reader.after(*task, *chat, reward(task[0], 1), reward(chat[0], 1), reward(chat[1], 2)) == []
    assert reader.rewards_after(reward("task", 10)) == [11]
    assert reader.rewards_after(later_ms=301_000) == [1.5]
    assert reader.after(reward("chat", 5), later_ms=HOUR_MS) == []


def dialogues(*ratings_of_each):
    """Each turn's record and its rating, if it has one."""
    for number, ratings in enumerate(ratings_of_each):
        for step, rating in enumerate(ratings):
            turn = served(episode_id=f"episode-{number}", step=step)
            yield turn
            if rating is not None:
                yield reward(turn, rating)


def outcomes(redis, *ratings_of_each, **rewards):
    reader = Reader(redis, **rewards)
    reader.after(*dialogues(*ratings_of_each), later_ms=HOUR_MS)
    return reader.rewards_after(later_ms=2 * HOUR_MS)


def test_a_longer_chat_does_not_look_better(redis):
    assert outcomes(redis, [1, 1, 1, 1], [1], [1, 0, None, 0, 1]) == [1, 1, 0.5]


def test_nor_does_it_where_only_thumbs_up_are_sent(redis):
    assert outcomes(redis, [1, None, 1, None], [1], [None, None], missing=0) == [0.5, 1, 0]


@pytest.mark.parametrize("cost", [None, 0, -1 / 128])
@pytest.mark.parametrize("missing", ["drop", -1])
def test_an_agents_result_is_not_thinned_out_by_its_steps(redis, cost, missing):
    found = outcomes(redis, [cost, 1], [*[cost] * 70, 1], missing=missing)
    assert found == [1 + (cost or 0), 1 + 63 * (cost or 0)]


def test_a_turns_changed_thumb_counts_as_its_last_word(redis):
    reader = Reader(redis)
    turn = served(episode_id="chat", step=0)
    assert reader.after(turn, reward(turn, 0)) == reader.after(reward(turn, 1)) == []
    assert reader.rewards_after(later_ms=HOUR_MS) == [1]


def test_silence_counts_after_the_window_and_only_for_what_was_seen(redis):
    reader = Reader(redis, missing=-1)
    liked, unshown, cut_short = served(), served(), served()
    cut_short.outputs[0].finish_reason = "cancelled"
    assert reader.after(liked, served(), unshown, cut_short, reward(liked, 1), discard(unshown)) == []
    assert reader.rewards_after(later_ms=HOUR_MS) == [1, -1]


def test_a_flood_is_sampled(redis, monkeypatch):
    monkeypatch.setattr(answers, "ENTRIES_PER_SECOND", 0)
    monkeypatch.setattr(answers, "_ENTRIES_AT_ONCE", 100)
    records = [served() for _ in range(1000)]
    found = Reader(redis).after(*records, *(reward(own, 1) for own in records))
    assert 100 <= len(found) < 300
