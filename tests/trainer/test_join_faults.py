"""The join under crashes, races, unreadable entries and trimming."""

import pytest

from liveloop_core.formats import encode
from liveloop_core.redis.connection import server_time_ms
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.keys import RECORDS_GROUP
from liveloop_proto.v1.record_pb2 import RecordBatch
from liveloop_trainer.join.closing import Closing
from tests.core.helpers import KEYS, record, reward
from tests.trainer.joining import PAST_RETENTION, PAST_WINDOW, Join, clock_ahead


@pytest.fixture
def join(redis):
    return Join(redis)


def test_entries_that_were_read_and_never_acknowledged_are_filed_once(join, redis):
    join.run()
    join.send(made := record(), greedy := record(greedy=True), reward(made, 1))
    redis.xreadgroup(RECORDS_GROUP, "holder", {KEYS.records: ">", KEYS.rewards: ">"})
    join.run()
    join.run()
    assert join.outcomes(made, greedy) == [1, "greedy"]
    assert (len(join.ready()), join.ledger.books().dropped) == (1, {"greedy": 1})


def test_a_joiner_that_lost_its_lease_files_nothing_and_loses_nothing(join, redis):
    join.send(made := record(), greedy := record(greedy=True), reward(made, 1))
    successor = Join(redis)
    with pytest.raises(LeaseLost):
        join.joiner().step()
    assert join.outcomes(made, greedy) == ["waiting", "waiting"]
    successor.run()
    assert join.outcomes(made, greedy) == [1, "greedy"]


def test_a_reward_accepted_while_its_answer_is_being_closed_still_counts(join, redis):
    join.run(made := record())
    changes = Closing(join.lease, join.config).changes(server_time_ms(redis) + PAST_WINDOW * 1000)
    assert join.send(reward(made, 1)) == ["accepted"]
    assert join.lease.apply(*changes) == [False]
    join.run()
    assert join.outcomes(made) == [1]


@pytest.mark.parametrize("fields", [{"batch": b"\xff\xff", "reward": b"\xff\xff"}, {"other": "field"}])
def test_unreadable_entries_are_counted_and_passed_over(join, redis, fields):
    redis.xadd(KEYS.records, fields)
    redis.xadd(KEYS.rewards, fields)
    join.run(made := record(), reward(made, 1))
    books = join.ledger.books()
    assert (join.outcomes(made), books.dropped, books.waiting) == ([1], {"invalid": 1}, 1)


def test_one_entry_may_carry_many_records(join, redis):
    records = [record(), record()]
    redis.xadd(KEYS.records, {"batch": encode(RecordBatch(records=records))})
    join.run(reward(records[0], 1), reward(records[1], 2))
    assert {sample.answer.record.id: sample.reward for sample in join.train(after=61)} == {
        records[0].id: 1,
        records[1].id: 2,
    }


def test_trimming_spares_what_waits_for_a_reward_or_a_batch(redis):
    join = Join(redis, capture={"retention": "1s"})
    join.run(first := record(), second := record(), after=3000)
    join.run(reward(first, 1), reward(second, 2), after=3000)
    join.run(after=PAST_RETENTION)
    assert sorted(sample.reward for sample in join.train(after=61)) == [1, 2]
    join.run(after=PAST_RETENTION)
    assert (redis.xlen(KEYS.records), redis.xlen(KEYS.rewards)) == (0, 0)


def test_finished_records_stay_for_their_retention(join):
    join.run(made := record(), after=PAST_WINDOW)
    join.run(after=PAST_RETENTION - 600)
    assert join.ledger.look_up(made.id, join.config.rewards)[1][0].fate == "no_reward"
    join.run(after=PAST_RETENTION)
    assert join.ledger.look_up(made.id, join.config.rewards) is None


@pytest.mark.parametrize("acknowledged", [False, True])
def test_trimming_spares_what_another_consumer_group_still_needs(join, redis, acknowledged):
    entries = [
        redis.xadd(KEYS.records, {"batch": encode(RecordBatch(records=[record(greedy=True)]))}, f"5-{at}")
        for at in range(4)
    ]
    redis.xgroup_create(KEYS.records, "export", "0")
    redis.xreadgroup("export", "reader", {KEYS.records: ">"}, count=2)
    redis.xack(KEYS.records, "export", *entries[: 1 + acknowledged])
    join.run()
    assert [entry for entry, _ in redis.xrange(KEYS.records)] == entries[1 + acknowledged :]


def test_a_lone_rewarded_answer_waits_for_company_but_does_not_hold_the_log_for_ever(join, redis):
    join.run(made := record(), reward(made, 1))
    assert join.train(after=PAST_WINDOW) == []
    assert len(join.train(after=PAST_RETENTION)) == 1
    assert not redis.exists(KEYS.holds)


def test_a_batch_holds_whole_groups_and_a_small_one_waits(redis):
    join = Join(redis, train={"batch_size": 4})
    for made in (record(n=3), record(n=3), record(n=2)):
        join.run(made, reward(made, 1))
    assert [sample.group for sample in join.train()] == [0, 0, 0, 1, 1, 1]
    with clock_ahead(61):
        assert len(join.batches.next().samples) == 2


def test_a_ready_answer_whose_record_was_deleted_is_invalid(join, redis):
    join.run(made := record(n=2), reward(made, 1))
    redis.xtrim(KEYS.records, maxlen=0, approximate=False)
    assert join.train(after=61) == []
    assert (join.ledger.books().dropped, join.ledger.books().waiting) == ({"invalid": 2}, 0)
