"""When a reward is final, and what each choice earns."""

import pytest

from liveloop_proto.v1.record_pb2 import EPISODE_END_TERMINATED as END
from liveloop_proto.v1.record_pb2 import EPISODE_END_TRUNCATED as CUT
from tests.core.helpers import KEYS, discard, pick, record, reward
from tests.trainer.joining import PAST_WINDOW, Join, late


@pytest.fixture
def join(redis):
    return Join(redis)


def compared(join):
    """Each ready group's rewards, by episode."""
    return [sorted((choice.episode, choice.reward) for choice in group.choices) for group in join.ready()]


def test_an_answer_waits_for_its_reward_and_is_final_with_it(join):
    join.run(made := record(), after=3500)
    assert join.outcomes(made) == ["waiting"]
    join.run(reward(made, -0.25))
    assert join.outcomes(made) == [-0.25]


@pytest.mark.parametrize("together", [False, True])
def test_a_reward_may_come_before_its_record(join, together):
    (join.send if together else join.run)(reward(made := record(), 2))
    join.run(made)
    assert join.outcomes(made) == [2]
    join.run(after=PAST_WINDOW)
    assert join.ledger.books().counts["rewards:orphan"] == 0


def test_a_reward_after_the_window_is_refused(join):
    join.run(made := record(), after=PAST_WINDOW)
    assert join.run(late(reward(made, 1))) == ["closed"]
    assert join.outcomes(made) == ["no_reward"]
    assert join.ledger.books().counts["rewards:too_late"] == 1


def test_an_accepted_reward_counts_however_long_the_trainer_was_away(join):
    join.run(made := record(), reward(made, 1), after=100 * PAST_WINDOW)
    assert [sample.reward for sample in join.train(after=100 * PAST_WINDOW)] == [1]


def test_after_the_window_a_reward_can_be_repeated_and_not_revised(join):
    join.run(made := record(), reward(made, 1))
    assert join.run(made, late(reward(made, 1)), late(reward(made, 0))) == ["accepted", "accepted", "closed"]
    assert compared(join) == [[(0, 1)]]


def test_a_reward_is_open_to_revision_until_it_has_settled(redis):
    join = Join(redis, rewards={"settle": "10m"})
    join.run(made := record(), reward(made, 1), after=500)
    assert join.run(reward(made, -1), after=500) == ["accepted"]
    assert join.outcomes(made) == ["waiting"]
    join.run(after=601)
    assert join.outcomes(made) == [-1]


def test_settling_never_outlasts_the_window(redis):
    join = Join(redis, rewards={"settle": "5h"})
    join.run(made := record(), reward(made, 1), after=PAST_WINDOW)
    assert join.outcomes(made) == [1]


def test_named_rewards_are_awaited_and_weighted(redis):
    join = Join(redis, rewards={"weights": {"quality": 2.0, "cost": -0.5}})
    whole, partial, misnamed = record(), record(), record()
    join.run(whole, partial, misnamed, reward(whole, 3, "quality"), reward(whole, 9, "other"))
    join.run(reward(partial, 4, "cost"), reward(misnamed, 1, "qualty"))
    assert join.outcomes(whole, partial, misnamed) == ["waiting"] * 3
    join.run(reward(whole, 4, "cost"))
    assert join.outcomes(whole, partial, misnamed) == [4, "waiting", "waiting"]
    join.run(after=PAST_WINDOW)
    assert join.outcomes(partial, misnamed) == [-2, "no_reward"]


def test_without_weights_the_names_that_arrive_in_time_add_up(join):
    join.run(made := record(), reward(made, 1, "a"), reward(made, 2, "b"))
    assert join.outcomes(made) == [3]


def test_where_silence_has_a_value_everything_waits_out_the_window(redis):
    join = Join(redis, rewards={"missing": -0.5})
    records = quick, _, hidden, slow = record(), record(), record(), record()
    join.run(*records, reward(quick, 1), discard(hidden), after=3500)
    assert join.outcomes(*records) == ["waiting"] * 4
    join.run(reward(slow, 2), after=PAST_WINDOW)
    assert join.outcomes(*records) == [1, -0.5, "discarded", 2]


def test_silence_does_not_beat_a_real_penalty_and_survivors_keep_their_own_rewards(join):
    made = record(n=4)
    join.run(made, reward(made, -1, index=1), reward(made, -3, index=3), after=PAST_WINDOW)
    assert join.outcomes(made) == ["no_reward", -1, "no_reward", -3]
    assert [(sample.answer.index, sample.reward) for sample in join.train(after=61)] == [(1, -1), (3, -3)]


def test_a_pick_compares_the_choices_that_were_shown(join):
    join.run(made := record(n=4), pick(made, 2, shown=[0, 2, 3]))
    assert join.outcomes(made) == [0, "discarded", 1, 0]
    assert compared(join) == [[(0, 0), (2, 1), (3, 0)]]


def test_of_a_discard_and_a_value_the_later_stands(join):
    first, second = record(), record()
    join.run(first, second, reward(first, 1), discard(first), discard(second), reward(second, 1))
    assert join.outcomes(first, second) == ["discarded", 1]


def test_stepless_and_undelivered_answers_are_dropped_on_arrival_whatever_their_reward(join):
    greedy, unseen, mixed = record(greedy=True), record(delivered=0), record(n=2)
    greedy.outputs[0].ClearField("logprobs")  # as a picture with no stochastic step
    mixed.outputs[0].delivered = 0
    join.run(greedy, unseen, mixed, reward(greedy, 1), reward(unseen, 1), reward(mixed, 1, index=1))
    assert join.outcomes(greedy, unseen, mixed) == ["greedy", "undelivered", "undelivered", 1]
    assert join.ledger.books().dropped == {"greedy": 1, "undelivered": 2}


@pytest.mark.parametrize("of_episode", [False, True])
def test_a_reward_whose_record_never_comes_is_an_orphan(join, redis, of_episode):
    made = record(episode_id="e" if of_episode else "")
    key = KEYS.episode("e") if of_episode else KEYS.inference(made.id)
    join.run(reward("e" if of_episode else made, 1), after=3500)
    assert join.ledger.books().counts["rewards:orphan"] == 0
    join.run(after=PAST_WINDOW)
    assert join.ledger.books().counts["rewards:orphan"] == 1
    assert redis.ttl(key) > 0
    join.run(made)
    assert join.outcomes(made) == [1]


def test_an_episode_reward_ends_it_and_reaches_every_turn(join):
    turns, other = [record(episode_id="e") for _ in range(3)], record(episode_id="other")
    join.run(*turns, other, reward(turns[1], 10))
    assert join.outcomes(*turns) == ["waiting"] * 3
    join.run(reward("e", 1))
    assert join.outcomes(*turns, other) == [11, 11, 1, "waiting"]
    assert compared(join) == [[(0, 1), (0, 11), (0, 11)]]


def test_an_episode_that_says_it_has_ended_waits_for_its_last_reward(join):
    first, last = record(episode_id="e", step=0), record(episode_id="e", step=1, episode_end=END)
    join.run(last, first, reward(first, 1))
    assert join.outcomes(first, last) == ["waiting"] * 2
    join.run(reward(last, 2))
    assert {(choice.reward, choice.step_reward) for choice in join.ready()[0].choices} == {(1, 1), (2, 2)}


def test_turns_are_numbered_in_order_and_one_that_is_dropped_leaves_a_gap(join):
    turns = [record(episode_id="e", step=step, delivered=int(step != 20)) for step in (10, 20, 30)]
    join.run(*reversed(turns), reward("e", 1))
    numbers = {choice.inference_id: choice.turn for choice in join.ready()[0].choices}
    assert numbers == {turns[0].id: 0, turns[2].id: 2}


@pytest.mark.parametrize(
    ("ending", "of_episode", "unfinished"), [(CUT, False, True), (CUT, True, False), (END, False, False)]
)
def test_a_truncated_episode_with_no_reward_of_its_own_is_unfinished(join, ending, of_episode, unfinished):
    first, last = record(episode_id="e"), record(episode_id="e", episode_end=ending)
    join.run(first, last, reward("e" if of_episode else last, 1))
    assert [choice.unfinished for choice in join.ready()[0].choices] == [unfinished] * 2


def test_an_episode_without_an_end_closes_with_the_window(join):
    turns = [record(episode_id="e") for _ in range(3)]
    join.run(*turns, reward(turns[1], -1), after=PAST_WINDOW)
    assert join.outcomes(*turns) == [-1, -1, "no_reward"]


def test_a_greedy_last_turn_earns_its_reward_and_brings_it_to_those_before(join):
    first, last = record(episode_id="e"), record(episode_id="e", episode_end=END, greedy=True)
    join.run(first, last)
    join.run(reward(last, 4))
    assert join.outcomes(first, last) == [4, 4]


def test_a_discarded_episode_drops_every_turn(join):
    turns = [record(episode_id="e") for _ in range(2)]
    join.run(*turns, reward(turns[0], 1), discard("e"))
    assert join.outcomes(*turns) == ["discarded"] * 2


def test_a_turn_that_was_slow_to_be_logged_earns_the_episode_reward_and_a_later_one_does_not(join):
    slow, prompt, later = (record(episode_id="e") for _ in range(3))
    later.created_ms += 600_000
    join.run(prompt, reward("e", 1))
    join.run(slow, later)
    assert join.outcomes(slow, prompt, later) == [1, 1, "waiting"]
    assert join.run(reward("e", 5), reward(later, 2)) == ["closed", "accepted"]
    assert join.outcomes(later) == [2]


def test_an_episode_is_whole_even_when_the_join_is_far_behind(join):
    first, last = record(episode_id="e"), record(episode_id="e")
    join.run(first, *(record(greedy=True) for _ in range(300)), last, reward(last, 1), after=PAST_WINDOW)
    assert join.outcomes(first, last) == [1, 1]


def test_an_endless_episode_is_cut_into_bounded_units(join, monkeypatch):
    monkeypatch.setattr("liveloop_trainer.join.filing.MAX_MEMBERS", 3)
    turns = [record(episode_id="e") for _ in range(7)]
    join.run(*turns)
    join.run(reward("e", 1), after=PAST_WINDOW)
    assert join.outcomes(*turns) == [1] * 7
    assert sorted(len(group.choices) for group in join.ready()) == [1, 3, 3]


def test_a_group_closes_when_it_is_full_and_rewarded(join):
    pair, single, next_round = (record(n, group_id="g", group_size=3) for n in (2, 1, 1))
    join.run(pair, reward(pair, 1), reward(pair, 2, index=1))
    join.run(single, next_round, reward(next_round, 9))
    assert join.ready() == []
    join.run(reward(single, 3))
    assert compared(join) == [[(0, 1), (1, 2), (2, 3)]]
    assert join.outcomes(next_round) == ["waiting"]


@pytest.mark.parametrize("size", [0, 5])
def test_a_group_of_unknown_size_or_never_full_closes_with_the_window(join, size):
    members = [record(group_id="g", group_size=size) for _ in range(3)]
    join.run(*members, reward(members[0], 1), reward(members[2], 3), after=3500)
    assert join.ready() == []
    join.run(after=PAST_WINDOW)
    assert join.outcomes(*members) == [1, "no_reward", 3]
    assert compared(join) == [[(0, 1), (2, 3)]]


def test_a_greedy_member_fills_its_place_in_a_group(join):
    members = [record(group_id="g", group_size=3, greedy=at == 0) for at in range(3)]
    join.run(*members, reward(members[1], 1), reward(members[2], 0))
    assert join.outcomes(*members) == ["greedy", "waiting", "waiting"]
    join.run(reward(members[0], 2))
    assert (join.outcomes(*members), join.ledger.books().dropped) == ([2, 1, 0], {})


def test_a_group_of_episodes_counts_episodes_and_not_turns(join):
    turns = [record(episode_id=name, group_id="g", group_size=2) for name in "aaba"]
    join.run(*turns[:2], reward("a", 1))
    join.run(*turns[2:])
    assert join.ready() == []
    join.run(reward("b", 5))
    assert compared(join) == [[(0, 1), (0, 1), (0, 1), (1, 5)]]


def test_the_join_says_when_it_has_more_than_one_step_can_take(join):
    join.send(*(record() for _ in range(300)))
    joiner, seen = join.joiner(), []
    for _ in range(3):
        joiner.step()
        seen.append((joiner.is_behind, joiner.is_busy))
    assert seen == [(True, True), (False, True), (False, False)]
