"""Deletion at every point of a record's way through the join."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from liveloop_core.log.events import read_events
from liveloop_core.privacy import fence
from liveloop_core.redis.connection import connect
from liveloop_core.redis.keys import RECORDS_GROUP
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_trainer.join.filing import Filing
from tests.control.stepping import HINDSIGHT, StepJoin, column, episode, logged, singly
from tests.core.helpers import KEYS, POLICY, correction, record, reward
from tests.privacy.helpers import Admin, books, places_of
from tests.redis_fleets import Standalone
from tests.trainer.joining import PAST_RETENTION, PAST_WINDOW, Join

ADA, CHAT, EDIT = "ada@example.com", "chat-of-ada", "my address is 1 Elm Street"
SECRET = [12345.678, 0, 0, 0]
SECRET_BYTES = np.float32(SECRET[0]).tobytes()


@pytest.fixture
def join(redis):
    return Join(redis, train={"batch_size": 2})


@pytest.fixture
def admin(join, store):
    return Admin(join, store)


def later():
    """Than a deletion that has just been made."""
    time.sleep(0.002)


@pytest.mark.parametrize("named", [{"user": ADA}, {"episode_id": CHAT}], ids=str)
@pytest.mark.parametrize("stage", ["unread", "read", "open", "ready", "trained"])
def test_nothing_is_left_wherever_the_records_were(join, admin, redis, tmp_path, stage, named):
    join.run()
    first, last = record(n=2, user=ADA, episode_id=CHAT), record(user=ADA, episode_id=CHAT)
    other = record(n=2, user="bob")
    join.send(first, other, last, correction(first, EDIT, index=1), reward(last, 1))
    if stage == "read":
        redis.xreadgroup(RECORDS_GROUP, "holder", {KEYS.records: ">", KEYS.rewards: ">"})
    elif stage != "unread":
        join.run(*[reward(CHAT, 1)] * (stage != "open"))
    if stage == "trained":
        join.train(after=PAST_RETENTION)
    assert all(places_of(redis, tmp_path, secret) for secret in (ADA, CHAT, EDIT))
    versions = [f"{POLICY}@1"] * (stage == "trained")
    assert admin.delete(**named) == {"policy": POLICY, "deleted": 3, "versions": versions}
    assert places_of(redis, tmp_path, ADA, CHAT, EDIT) == []
    assert join.ledger.look_up(first.id, join.config.rewards) is None
    assert join.run(first, correction(last, EDIT), reward(other, 1)) == ["accepted", "closed", "accepted"]
    assert {sample.answer.record.id for sample in join.train()} == {other.id}
    assert books(join) == ({"trained": 5} if versions else {"trained": 2, "deleted": 3})
    assert not redis.exists(KEYS.holds, KEYS.due) and places_of(redis, tmp_path, ADA, CHAT, EDIT) == []
    assert admin.delete(**named)["deleted"] == 0


@pytest.mark.parametrize("is_ready", [False, True])
def test_the_rest_of_a_group_is_still_trained_on(join, admin, is_ready):
    made = [record(user=user, group_id="g", group_size=3) for user in (ADA, "bob", "eve")]
    rewards = [reward(each, at) for at, each in enumerate(made)]
    join.run(*made, *rewards[: 3 if is_ready else 1])
    assert admin.delete(ADA)["deleted"] == 1
    join.run(*rewards[1:], after=PAST_WINDOW)
    assert [(sample.reward, sample.group) for sample in join.train()] == [(1, 0), (2, 0)]
    assert books(join) == {"trained": 2, "deleted": 1}


def test_a_batch_in_hand_cannot_be_committed_once_one_of_its_users_is_deleted(join, admin):
    made = [record(user=user) for user in (ADA, "bob")]
    join.run(*made, *(reward(each, 1) for each in made), record(user="eve"))
    batch = join.batches.next()
    admin.delete("eve")
    assert admin.registry.release().rewinds == 0  # nothing of hers was ready
    admin.delete(ADA)
    join.batches.consume(change := Change(), batch, ["no_signal"] * 2, None)
    assert join.lease.apply(change) == [False] and admin.registry.release().rewinds == 1
    assert books(join) == {"waiting": 1, "ready": 1, "deleted": 2}


def test_a_deletion_between_the_joins_read_and_its_write_stands(join, admin, redis, tmp_path, monkeypatch):
    add_rewards = Filing.add_rewards

    def delete_meanwhile(filing, rewards):
        monkeypatch.undo()
        admin.delete(ADA)
        add_rewards(filing, rewards)

    monkeypatch.setattr(Filing, "add_rewards", delete_meanwhile)
    join.run(record(user=ADA), record(user=ADA, greedy=True), record(greedy=True))
    assert books(join) == {"deleted": 2, "greedy": 1} and places_of(redis, tmp_path, ADA) == []


def test_a_deletion_that_died_holding_its_lock_delays_the_join_only_until_that_lapses(
    join, redis, monkeypatch
):
    monkeypatch.setattr(fence.DELETION, "lapse_ms", 50)
    (lock := fence.DeletionLock(redis, POLICY).held()).__enter__()
    join.run(made := record(), reward(made, 1))
    assert join.outcomes(made) == [1] and not redis.exists(KEYS.erasing)
    lock.__exit__(None, None, None)


def test_what_comes_late_from_a_spool_is_dropped_and_what_is_new_is_not(join, admin, redis, tmp_path):
    spooled, turn, its_reward = record(user=ADA), record(episode_id=CHAT), reward(CHAT, 1)
    join.run(correction(spooled, EDIT))
    admin.delete(ADA), admin.delete(episode_id=CHAT), later()
    extra = record(user=ADA, group_id=spooled.id)
    extra.assignment.arm = "extra"
    join.send(spooled, turn, extra, reward(spooled, 1))
    assert join.ledger.look_up(spooled.id, join.config.rewards) is None
    join.run()
    join.run(its_reward)
    assert books(join) == {"deleted": 3} and places_of(redis, tmp_path, ADA, CHAT, EDIT) == []
    join.run(fresh := record(user=ADA), reward(fresh, 1))
    assert join.outcomes(fresh) == [1]


def test_the_audit_log_says_what_was_done_and_not_to_whom(join, admin, redis):
    join.send(record(n=2, user=ADA))
    admin.delete(ADA)
    (entry,) = read_events(redis, KEYS.decisions, 10)
    assert (entry["action"], entry["by"], entry["evidence"]) == (
        "deleted",
        "admin",
        {"deleted": 2, "versions": []},
    )
    assert "ada" not in json.dumps(entry)


def test_the_books_balance_while_deletions_race_the_join_and_the_batches(join, admin, redis, tmp_path):
    chance, stop = random.Random(0), threading.Event()
    users = [f"user-{number}." for number in range(12)]

    def train():
        joiner = join.joiner()
        while not stop.is_set():
            joiner.step()
            if batch := join.batches.next():
                join.batches.consume(change := Change(), batch, ["no_signal"] * len(batch.samples), None)
                join.lease.apply(change)

    with ThreadPoolExecutor(3) as pool:
        trainer, deletions, sent = pool.submit(train), [], 0
        try:
            while users:
                for _ in range(10):
                    group = {"group_id": f"g{sent // 6}", "group_size": 6}
                    join.send(made := record(n=2, user=chance.choice(users), **group), reward(made, 1))
                    sent += 2
                deletions.append(pool.submit(admin.delete, users.pop()))
            assert sum(deletion.result()["deleted"] for deletion in deletions) == sent
        finally:
            stop.set()
        trainer.result()
    join.run(after=PAST_WINDOW)
    found = books(join)
    assert found.keys() <= {"deleted", "no_signal"} and sum(found.values()) == sent
    assert places_of(redis, tmp_path, "user-") == [] and not redis.exists(KEYS.holds)


def test_the_join_and_a_deletion_work_in_a_full_redis(store, tmp_path):
    """7.0 refuses more than later versions do."""
    with Standalone(tmp_path / "full", program="redis-7.0") as fleet, connect(fleet.url()) as client:
        admin = Admin(join := Join(client), store)
        join.send(record(user=ADA), made := record(), reward(made, 1))
        fleet.nodes[0].admin.config_set("maxmemory", 1)
        join.joiner().step()
        assert admin.delete(ADA)["deleted"] == 1 and join.outcomes(made) == [1]


@pytest.mark.parametrize("is_joined", [False, True])
def test_an_episodes_steps_go_and_those_logged_beside_them_stay(redis, store, tmp_path, is_joined):
    admin = Admin(join := StepJoin(redis, train={"segment_length": 4}), store)
    own, other = (
        episode(CHAT, 6, end=None, observation=SECRET, task="hers"),
        episode("other", 6, observation=[0] * 4),
    )
    records = [logged(*pair) for pair in zip(own, other, strict=True)]
    (join.run if is_joined else join.send)(*records)
    assert places_of(redis, tmp_path, SECRET_BYTES)
    assert admin.delete(episode_id=CHAT)["deleted"] == 7
    assert places_of(redis, tmp_path, CHAT, SECRET_BYTES, "hers") == []
    join.run(*records)  # as a spool repeats them
    assert join.spans() == [[0, 1, 2, 3, 4], [4, 5, 6]]
    assert books(join) == {"waiting": 6, "ready": 6, "deleted": 7}
    kept, _ = join.ledger.look_up(records[2].id, join.config.rewards)
    assert (list(kept.control.episode_ids), column(kept, "attempt")) == (
        ["", "other"],
        [0, other[2]["attempt"]],
    )
    assert admin.delete(episode_id="other")["deleted"] == 6
    assert books(join) == {"deleted": 13} and not redis.xlen(KEYS.records)


def test_a_long_episodes_shelf_goes_after_its_records_have_expired(redis, store, tmp_path):
    admin = Admin(join := StepJoin(redis, **HINDSIGHT), store)
    join.run(logged(*episode(CHAT, 200, end=None, observation=SECRET)))
    join.run(after=300)
    assert redis.exists(KEYS.shelf(CHAT)) and not redis.xlen(KEYS.records)
    assert admin.delete(episode_id=CHAT)["deleted"] == 201
    assert books(join) == {"deleted": 201} and places_of(redis, tmp_path, CHAT, SECRET_BYTES) == []


def test_late_steps_are_dropped_from_among_those_of_others(redis, store, tmp_path):
    admin = Admin(join := StepJoin(redis), store)
    own, other = (episode(name, 3, created_ms=now_ms()) for name in (CHAT, "other"))
    admin.delete(episode_id=CHAT)
    join.run(logged(*own[:2], *other), *singly(own[2:]))
    assert books(join) == {"waiting": 3, "ready": 3, "deleted": 3} and places_of(redis, tmp_path, CHAT) == []


def test_segments_that_were_deleted_are_not_skipped_as_well(redis, store):
    admin = Admin(join := StepJoin(redis, train={"segment_length": 2, "batch_size": 2}), store)
    join.run(*(logged(*episode(f"e{number}", 2)) for number in range(5)))
    join.batches.bound()
    admin.delete(episode_id="e3")
    join.run(*(logged(*episode(f"f{number}", 2)) for number in range(3)))
    join.batches.bound()
    assert books(join) == {"waiting": 6, "ready": 6, "deleted": 2, "outrun": 8}


def test_a_record_that_waits_does_not_keep_those_after_it_past_their_retention(redis):
    join = Join(redis, capture={"retention": "1s"})
    join.run(waiting := record(), reward(waiting, 1), settled := record(greedy=True), unsettled := record())
    assert 0 < redis.pttl(KEYS.inference(settled.id)) <= PAST_WINDOW * 1000
    redis.delete(KEYS.inference(settled.id))  # as it expires
    join.run(after=60)
    kept = [made for made in (waiting, unsettled) if join.ledger.look_up(made.id, join.config.rewards)]
    assert redis.xlen(KEYS.records) == len(kept) == 2
