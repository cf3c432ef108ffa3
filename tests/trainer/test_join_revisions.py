"""Feedback that changes, or comes out of a spool, after its answer has closed."""

import pytest

from liveloop_core.redis.connection import server_time_ms
from liveloop_core.redis.transaction import Change
from liveloop_trainer.join.closing import Closing
from tests.core.helpers import KEYS, correction, discard, pick, record, reward
from tests.learning.planning import Planner, planned
from tests.privacy.helpers import Admin, books
from tests.trainer.joining import PAST_RETENTION, PAST_WINDOW, Join, clock_ahead, late, lesson


@pytest.fixture
def join(redis):
    return Join(redis, train={"batch_size": 2})


def queued(join):
    """Each ready choice's reward, its correction, and the reward that it was trained with before."""
    choices = [choice for group in join.ready() for choice in group.choices]
    return [(*lesson(own), own.learned_reward if own.HasField("learned_reward") else None) for own in choices]


def trained_up(join, **context):
    """An answer that was thumbed up and trained on, beside one that was thumbed down."""
    made, other = record(**context), record()
    join.run(made, other, reward(made, 1), reward(other, 0))
    assert len(join.train()) == 2
    return made


def shown(join, made):
    (state,) = join.ledger.look_up(made.id, join.config.rewards)[1]
    return state.fate, state.reward, state.correction


def test_an_answer_that_is_still_queued_is_replaced_there(join):
    join.run(made := record(), reward(made, 1))
    assert join.run(reward(made, 0)) == join.run(correction(made, "a")) == ["accepted"]
    assert (queued(join), books(join)) == ([(0, "a", None)], {"waiting": 1, "ready": 1})
    join.run(discard(made))
    assert (queued(join), books(join), join.client.exists(KEYS.holds)) == ([], {"discarded": 1}, 0)


def test_an_answer_that_was_trained_on_is_queued_again_with_only_what_is_new(join):
    made = trained_up(join)
    join.send(reward(made, 0))
    assert shown(join, made) == ("trained", 0, None)
    join.run()
    assert (queued(join), books(join)) == ([(0, None, 1)], {"trained": 1, "waiting": 1, "ready": 1})
    (sample,) = join.train(after=61)  # it needs no other to be compared with
    assert (sample.revised.advantage, sample.revised.peers) == (-2, 2)
    join.run(reward(made, 0), correction(made, "a"))
    assert queued(join) == [(None, "a", None)]
    join.train(after=61)
    join.run(reward(made, 0), correction(made, "a"))
    assert (shown(join, made), books(join)) == (("trained", 0, "a"), {"trained": 2})


def test_a_thumb_that_is_changed_back_in_time_teaches_nothing_more(join):
    made = trained_up(join)
    join.run(reward(made, 0))
    join.run(reward(made, 1))
    assert (shown(join, made), books(join)) == (("trained", 1, None), {"trained": 2})


def test_a_discard_takes_a_reward_back(join):
    made = trained_up(join)
    join.run(discard(made))
    (sample,) = join.train(after=61)
    assert (sample.revised.advantage, shown(join, made)) == (-1, ("trained", None, None))


def test_another_name_adds_to_the_reward(join):
    join.run(reward(trained_up(join), -3, "report"))
    assert queued(join) == [(-2, None, 1)]


def test_a_changed_pick_queues_the_two_choices_that_it_changes(join):
    join.run(made := record(n=3), pick(made, 0))
    join.train()
    join.run(pick(made, 2))
    assert (queued(join), join.fates(made)) == (
        [(0, None, 1), (1, None, 0)],
        ["waiting", "trained", "waiting"],
    )


def test_rewards_that_were_all_equal_come_again_together(join):
    members = [record(group_id="g", group_size=2) for _ in range(2)]
    join.run(*members, *(reward(member, 1) for member in members))
    join.train(fate="no_signal")
    join.run(reward(members[1], 0))
    assert (queued(join), books(join)) == ([(1, None, None), (0, None, None)], {"waiting": 2, "ready": 2})


def test_an_episode_and_its_turns_can_be_rated_again_and_take_in_no_later_turn(join):
    turns = [record(episode_id="e", step=step) for step in range(2)]
    join.run(*turns, reward("e", 1))
    join.train(after=PAST_RETENTION + 1)
    join.run(reward("e", 3))
    assert queued(join) == [(3, None, 1)] * 2
    later = record(episode_id="e")
    later.created_ms += 600_000
    join.run(later, reward(turns[0], -1))
    assert join.outcomes(*turns, later) == [2, 3, "waiting"]
    assert books(join) == {"waiting": 3, "ready": 2}


def test_a_word_that_comes_during_an_update_waits_for_its_commit_across_a_restart(join, redis):
    made, other = record(), record()
    join.run(made, other, reward(made, 1), reward(other, 0))
    batch = join.batches.next()
    join.run(reward(made, 0))
    restarted = Join(redis, train={"batch_size": 2})
    assert restarted.batches.next() == batch
    restarted.train()
    restarted.run(after=1)
    assert (queued(join), books(join)) == ([(0, None, 1)], {"trained": 1, "waiting": 1, "ready": 1})


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_replacement_is_void_if_a_batch_takes_the_group_first(join, redis, is_committed):
    made, other = record(), record()
    join.run(made, other, reward(made, 1), reward(other, 0))
    join.send(reward(made, 0))
    with clock_ahead(-3600):  # the word is filed, and nothing is due
        join.joiner().step()
    changes = Closing(join.lease, join.config).changes(server_time_ms(redis))
    batch = join.batches.next()
    if is_committed:
        join.batches.consume(change := Change(), batch, ["trained"] * 2, 1)
        join.lease.apply(change)
    assert join.lease.apply(*changes) == [False]


def test_flipping_a_thumb_buys_three_more_updates_at_most_and_the_last_word_counts(join):
    made = trained_up(join)
    updates = []
    for flip in range(9):
        assert join.run(reward(made, flip % 2)) == ["accepted"]
        updates += join.train(after=61)
    assert (len(updates), shown(join, made)) == (2, ("trained", 0, None))
    join.run(after=PAST_WINDOW)
    updates += join.train(after=PAST_WINDOW)
    assert [sample.reward for sample in updates] == [0, 1, 0]
    assert join.run(late(reward(made, 1))) == ["closed"] and books(join) == {"trained": 2}


@pytest.mark.parametrize("context", [{}, {"group_id": "g", "group_size": 1}])
def test_a_short_retention_keeps_a_trained_record_for_its_window_and_no_longer(redis, context):
    join = Join(redis, capture={"retention": "1s"}, train={"batch_size": 2})
    made = trained_up(join, **context)
    join.run(after=3500)
    join.run(reward(made, 0), after=3500)
    join.run(after=PAST_RETENTION)
    assert [sample.reward for sample in join.train(after=PAST_RETENTION)] == [0]
    join.run(after=PAST_RETENTION)
    assert not redis.xlen(KEYS.records) and not redis.exists(KEYS.holds, KEYS.due)


@pytest.mark.parametrize("is_filed", [False, True])
def test_a_deletion_reaches_a_revision(join, redis, store, is_filed):
    made = trained_up(join, user="lovelace", group_id="of-lovelace", group_size=1)
    (join.run if is_filed else join.send)(reward(made, 0), correction(made, "by lovelace"))
    Admin(join, store).delete("lovelace")
    assert join.run(reward(made, 5)) == ["closed"]
    assert books(join) == ({"trained": 1, "deleted": 1} if is_filed else {"trained": 2})
    hashes = [redis.hgetall(key) for key in redis.scan_iter(_type="hash")]
    assert "lovelace" not in str([hashes, redis.keys(), redis.xrange(KEYS.rewards), join.ready()])


@pytest.mark.parametrize("retention", ["1d", "1s"])
@pytest.mark.parametrize("of_episode", [False, True])
def test_a_spooled_reward_counts_though_the_window_closed_during_the_outage(redis, retention, of_episode):
    join = Join(redis, capture={"retention": retention})
    made = record(episode_id="e" if of_episode else "")
    spooled = reward("e" if of_episode else made, 1)
    join.run(made, after=3 * PAST_WINDOW)
    assert books(join) == {"no_reward": 1}
    assert join.run(spooled, after=3 * PAST_WINDOW + 60) == ["accepted"]
    assert [sample.reward for sample in join.train(after=PAST_RETENTION + 1)] == [1]
    assert books(join) == {"trained": 1} and not join.ledger.books().counts["rewards:too_late"]


def test_a_spooled_reward_undoes_the_value_that_silence_was_given(redis):
    join = Join(redis, rewards={"missing": 0}, train={"batch_size": 2})
    made, other = record(), record()
    spooled = reward(made, 1)
    join.run(made, other, reward(other, 1), after=PAST_WINDOW)
    join.train()
    join.run(spooled, after=PAST_WINDOW)
    assert [sample.revised.advantage for sample in join.train(after=61)] == [2]


def test_a_reward_that_was_spooled_for_longer_than_its_record_was_kept_is_too_late(join):
    spooled = reward(made := record(), 1)
    join.run(made, after=PAST_WINDOW)
    join.run(after=PAST_RETENTION)
    join.run(spooled, after=PAST_RETENTION)
    counts = join.ledger.books().counts
    assert (books(join), counts["rewards:accepted"], counts["rewards:too_late"]) == ({"no_reward": 1}, 0, 1)
    assert join.client.ttl(KEYS.inference(made.id)) > 0 and not join.client.exists(KEYS.holds)


def advantage_of_revision(join, sent, word):
    """`sent` is a batch's rewards, and `word` makes what the last answer is told once that is trained on."""
    planner, records = Planner(), [record() for _ in sent]
    join.run(*records, *(reward(made, own) for made, own in zip(records, sent, strict=True)))
    batch = join.batches.next()
    judged = planner.plan(batch.samples).review.samples
    batch.judged = {at: sample.reward for at, sample in enumerate(judged)}
    join.batches.consume(change := Change(), batch, ["trained"] * len(sent), 1)
    join.lease.apply(change)
    join.run(word(records[-1]))
    return planner.plan(join.train(after=61)).advantages.item()


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [(100, 1, 0), (1e12, 1, 0), (1e12, 0, -2), (1e12, None, -1), (0, 100, 2), (1, 1e12, 0)],
)
def test_a_wild_reward_counts_for_no_more_in_a_revision_than_in_a_batch(redis, first, last, expected):
    def word(made):
        return discard(made) if last is None else reward(made, last)

    found = advantage_of_revision(Join(redis, train={"batch_size": 8}), [0, 1, 0, 1, 0, 1, 0, first], word)
    assert found == pytest.approx(expected, abs=0.55)


def test_a_discard_never_teaches_the_reward_that_it_takes_back(join):
    made, other = record(), record()
    join.run(made, other, reward(made, 0), reward(other, 0), correction(other, "a"))
    join.train()  # the edit makes it an update, though the thumbs taught nothing
    join.run(discard(made))
    join.run(later := record(), reward(later, 1))
    assert planned(join.train()).advantages[0] == 0


@pytest.mark.parametrize(
    ("discount", "expected"), [(1, [-2, -2, -2]), (0.5, [-0.5, -1, -2]), (0, [0, 0, -2])]
)
def test_a_changed_thumb_fades_over_the_unrated_turns_before_it(redis, discount, expected):
    join = Join(redis, train={"batch_size": 6})
    turns = {name: [record(episode_id=name, step=step) for step in range(3)] for name in "ab"}
    join.run(
        *turns["a"], *turns["b"], reward(turns["a"][-1], 1), reward(turns["b"][-1], 0), after=PAST_WINDOW
    )
    join.train()
    join.run(reward(turns["a"][-1], 0), after=PAST_WINDOW)
    samples = sorted(join.train(after=PAST_WINDOW), key=lambda sample: sample.turn)
    assert planned(samples, discount=discount).advantages.tolist() == pytest.approx(expected)
