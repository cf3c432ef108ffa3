"""A user's edit, from the log to the `ready` stream."""

import pytest

from liveloop_core.redis.connection import server_time_ms
from liveloop_proto.v1.record_pb2 import EPISODE_END_TERMINATED as END
from liveloop_server.spool import Spool
from liveloop_trainer.join.closing import Closing
from tests.core.helpers import KEYS, POLICY, correction, discard, record, reward
from tests.trainer.joining import PAST_RETENTION, PAST_WINDOW, Join, late, lesson

either = pytest.mark.parametrize("greedy", [False, True])


@pytest.fixture
def join(redis):
    return Join(redis)


def lessons(join):
    return [lesson(choice) for group in join.ready() for choice in group.choices]


@either
@pytest.mark.parametrize("early", [False, True])
def test_a_correction_alone_closes_an_answer_and_leaves_it_no_reward(join, greedy, early):
    made = record(greedy=greedy)
    for item in [made, correction(made, "0 a\n")][:: -1 if early else 1]:
        assert join.run(item) == ["accepted"]
    again = [correction(made, "0 a\n"), correction(made, "b"), discard(made)]
    assert join.run(*map(late, again)) == ["accepted", "closed", "closed"]
    assert lessons(join) == [(None, "0 a\n")]
    assert (join.ledger.books().waiting, join.ledger.books().dropped) == (1, {})
    join.train(after=PAST_RETENTION)
    assert (join.fates(made), join.ledger.books().waiting) == (["trained"], 0)


def test_a_thumb_and_an_edit_both_count_when_sent_together(join):
    join.run(made := record())
    join.run(reward(made, -1), correction(made, "a"))
    assert lessons(join) == [(-1, "a")]


def test_a_list_is_replayed_from_the_spool_in_one_piece(tmp_path):
    made, spool = record(), Spool(tmp_path / "spool")
    items = [made, reward(made, -1), correction(made, "a"), record()]
    spool.add([(POLICY, item) for item in items])
    assert [item for _, item in spool.oldest(2).values()] == items[:3]
    spool.close()


@either
def test_until_it_has_settled_the_last_word_stands(redis, greedy):
    join = Join(redis, rewards={"settle": "10m"})
    records = revised, hidden, restored = [record(greedy=greedy) for _ in range(3)]
    join.run(*records, reward(revised, -1), *(correction(made, "a") for made in records), after=500)
    join.run(correction(revised, "b"), discard(hidden), discard(restored), correction(restored, "a"))
    assert lessons(join) == []
    join.run(after=PAST_WINDOW)
    assert set(lessons(join)) == {(-1, "b"), (None, "a")}
    assert join.fates(hidden) == ["discarded"]


def test_with_weights_a_corrected_answer_still_waits_for_its_names(redis):
    join = Join(redis, rewards={"weights": {"thumb": 2.0}})
    records = rated, _, _ = record(), record(), record(greedy=True)
    join.run(*records, *map(correction, records, "abc"))
    assert lessons(join) == []
    join.run(reward(rated, -1, "thumb"))
    join.run(after=PAST_WINDOW)
    assert set(lessons(join)) == {(-2, "a"), (None, "b"), (None, "c")}


@either
def test_silence_keeps_its_value_beside_a_correction(redis, greedy):
    join = Join(redis, rewards={"missing": -0.5})
    join.run(made := record(greedy=greedy), correction(made, "a"), after=PAST_WINDOW)
    assert lessons(join) == [(-0.5, "a")]


def test_an_undelivered_answer_learns_nothing_and_says_so(join):
    join.run(made := record(greedy=True, delivered=0))
    assert join.run(correction(made, "a")) == ["untrainable"]
    assert (join.fates(made), join.client.exists(KEYS.holds)) == (["undelivered"], 0)


def test_a_greedy_answer_is_in_no_unit_and_holds_nothing_until_it_is_corrected(join, redis):
    join.run(made := record(n=2, greedy=True))
    assert not redis.exists(KEYS.due, KEYS.holds, KEYS.unit(made.id))
    join.run(correction(made, "a", index=1), after=3500)
    join.run(after=PAST_WINDOW)  # the other choice is waited for
    assert (lessons(join), join.fates(made)) == ([(None, "a")], ["greedy", "waiting"])
    assert join.ledger.books().dropped == {"greedy": 1}


@pytest.mark.parametrize(
    "context", [{"group_id": "g", "group_size": 1}, {"episode_id": "e", "episode_end": END}]
)
def test_a_greedy_answer_can_be_corrected_after_its_group_or_episode_has_closed(join, context):
    join.run(made := record(greedy=True, **context), reward(made, -1))
    assert join.run(reward(made, 1), correction(made, "a")) == ["accepted", "accepted"]
    assert lessons(join) == [(1, "a")]


def test_a_corrected_turn_stays_with_its_episode(join):
    turns = [record(episode_id="e", step=step, greedy=step == 1) for step in range(3)]
    join.run(*turns, correction(turns[0], "a"), correction(turns[1], "b"))
    join.run(reward("e", 1))
    found = {choice.turn: lesson(choice) for choice in join.ready()[0].choices}
    assert found == {0: (1, "a"), 1: (1, "b"), 2: (1, None)}


def test_a_short_retention_keeps_a_greedy_record_for_its_window_and_no_longer(redis):
    join = Join(redis, capture={"retention": "1s"})
    join.run(made := record(greedy=True), after=3500)
    join.run(correction(made, "a"), after=3500)
    assert len(join.train(after=PAST_RETENTION)) == 1
    join.run(after=PAST_WINDOW + 120)
    assert not redis.xlen(KEYS.records)


def test_an_accepted_correction_keeps_its_record_however_far_behind_the_trainer_is(join, redis):
    join.run(made := record(greedy=True), other := record())
    join.send(*(reward(other, value) for value in range(300)), correction(made, "a"))
    assert redis.ttl(KEYS.inference(made.id)) == -1
    join.run(after=10 * PAST_RETENTION)
    assert made.id in [sample.answer.record.id for sample in join.train(after=20 * PAST_RETENTION)]


def test_a_correction_accepted_while_its_answer_is_being_closed_still_counts(join, redis):
    join.run(made := record(greedy=True, episode_id="e"))
    changes = Closing(join.lease, join.config).changes(server_time_ms(redis) + PAST_WINDOW * 1000)
    assert join.send(correction(made, "a")) == ["accepted"]
    assert join.lease.apply(*changes) == [False]
    join.run(after=PAST_WINDOW)
    assert lessons(join) == [(None, "a")]
