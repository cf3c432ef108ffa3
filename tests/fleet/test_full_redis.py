"""A small Redis that fills up frees memory by itself, long before the retention ends."""

from contextlib import closing

import pytest

from liveloop_core.redis.connection import connect
from liveloop_core.redis.errors import OutOfMemoryError
from liveloop_core.redis.keys import GRADERS_GROUP, Keys
from liveloop_core.redis.memory import MemoryGauge, Pressure, borrowing_memory
from liveloop_core.units import now_ms
from liveloop_server.outbox import Outbox
from liveloop_server.spool import Spool
from liveloop_trainer.join import room
from tests.control.live import training
from tests.core.helpers import KEYS, POLICY, correction, record, reward
from tests.privacy.helpers import books
from tests.redis_fleets import Standalone
from tests.server.test_diagnosis import sentence
from tests.serving import ok
from tests.trainer.joining import Join, clock_ahead
from tests.waiting import wait_for

ROOM = 2_000_000  # bytes
WIDTH = 1000  # numbers in an observation, which makes a record of 4 KB


@pytest.fixture(scope="module", params=["valkey", pytest.param("redis-7.0", marks=pytest.mark.long)])
def fleet(request, tmp_path_factory):
    with Standalone(tmp_path_factory.mktemp("small"), request.param) as fleet:
        fleet.nodes[0].admin.config_set("latency-tracking", "no")  # its tables would take most of the room
        yield fleet


@pytest.fixture
def small(fleet, monkeypatch):
    monkeypatch.setattr(room, "_LOOK_SECONDS", 0)
    admin = fleet.nodes[0].admin
    admin.flushall()
    admin.config_set("maxmemory", admin.info()["used_memory"] + ROOM)
    with connect(fleet.url()) as client:
        yield client


def large(**options):
    made = record(**options)
    made.transcript = "x" * 8000
    return made


def fill(join, make=lambda: [large()]):
    """Returns the records that it took."""
    taken = []
    with pytest.raises(OutOfMemoryError):
        while True:
            items = make()
            join.send(*items)
            taken.append(items[0])
    return taken


def look(join, times=8, after=0):
    joiner = join.joiner()
    joiner.is_busy = True
    with clock_ahead(after):
        for _ in range(times):
            joiner.step()
            joiner.is_busy = True  # or the next read would wait


def is_kept(join, made):
    return join.ledger.look_up(made.id, join.config.rewards) is not None


def test_finished_records_go_oldest_first_and_what_waits_stays(small):
    join = Join(small, train={"batch_size": 64})
    join.run(waiting := large(), queued := large(), corrected := large(greedy=True), reward(queued, 1))
    small.xgroup_create(KEYS.records, GRADERS_GROUP, 0)  # which cannot write its grades, and so falls behind
    join.send(correction(corrected, "an edit"))
    first, *_, last = fill(join, lambda: [large(greedy=True)])
    look(join)
    assert [is_kept(join, made) for made in (waiting, queued, corrected, first, last)] == [1, 1, 1, 0, 1]
    verdicts = join.run(large(), reward(waiting, 0), correction(first, "late"), correction(last, "in time"))
    assert verdicts == ["accepted", "accepted", "shed", "accepted"]
    assert len(join.train(after=7200)) == 4


def test_a_refusal_is_no_reason_to_shed_once_the_limit_is_raised(small, fleet):
    admin, gauge = fleet.nodes[0].admin, MemoryGauge(small, KEYS)
    limit = admin.config_get("maxmemory")["maxmemory"]
    admin.config_set("maxmemory", 1)
    gauge.read()
    with pytest.raises(OutOfMemoryError):
        small.set(KEYS.returns, "x")
    admin.config_set("maxmemory", limit)
    assert gauge.read() == Pressure()


def test_a_changed_thumb_is_either_refused_or_trained_on(small, fleet):
    join = Join(small, train={"batch_size": 2})
    pairs = [[large(group_id=name, group_size=2) for _ in range(2)] for name in ("shed", "revised")]
    join.run(*(item for pair in pairs for at, made in enumerate(pair) for item in (made, reward(made, at))))
    assert len(join.train()) == 4
    (gone, _), (changed, beside) = pairs
    joiner = join.joiner()
    assert join.send(reward(changed, 1)) == ["accepted"]
    fill(join)
    joiner._room.step(now_ms(), [])  # before the join has read the thumb
    assert [is_kept(join, made) for made in (gone, changed, beside)] == [False, True, True]
    fleet.nodes[0].admin.config_set("maxmemory", 0)
    assert join.run(reward(gone, 1), reward(beside, 0)) == ["shed", "shed"]
    assert [choice.inference_id for group in join.ready() for choice in group.choices] == [changed.id]


def test_the_oldest_windows_end_early_once_nothing_else_is_left(small):
    join = Join(small, rewards={"missing": 0})  # under which all wait out the window
    join.send(liked := large(), reward(liked, 1))
    oldest, *_, newest = fill(join)
    limit = small.config_get("maxmemory")["maxmemory"]
    assert small.info()["used_memory"] > 0.9 * int(limit)

    def has_room(after):
        look(join, after=after)
        try:
            return join.send(*(large() for _ in range(8)))
        except OutOfMemoryError:
            return False

    assert not has_room(after=0) and is_kept(join, oldest)  # none has had its 10 s
    wait_for(lambda: has_room(after=11), "room", 10)
    assert not is_kept(join, oldest) and join.outcomes(liked, newest) == [1, "waiting"]
    assert [choice.inference_id for group in join.ready() for choice in group.choices] == [liked.id]
    assert books(join)["no_reward"] > 8


def test_a_small_log_is_not_given_up_for_what_others_keep_there(small):
    join = Join(small)
    join.run(*(made := [record(greedy=True) for _ in range(64)]))
    look(join)
    while small.info()["maxmemory"] - small.info()["used_memory"] > 0.06 * ROOM:
        small.rpush("liveloop:another-application", "x" * 8000)
    look(join)
    assert all(is_kept(join, each) for each in made)


def test_the_status_says_that_records_go_early(small):
    join = Join(small)
    fill(join, lambda: [large(greedy=True)])
    assert "Redis" not in sentence(join)
    look(join)
    assert "Redis is nearly full, so the oldest records go early" in sentence(join)


def test_a_deletions_copy_costs_no_policy_its_log(small):
    join = Join(small)
    first, *_ = fill(join, lambda: [large(greedy=True)])
    with borrowing_memory(small, Keys("another")):
        look(join)
        assert is_kept(join, first)
    wait_for(lambda: look(join) or not is_kept(join, first), "room")


def test_a_spool_is_replayed_in_parts_that_fit(small, tmp_path, monkeypatch):
    monkeypatch.setattr("liveloop_server.outbox._REPLAY_SECONDS", 0.01)
    join, spool = Join(small), Spool(tmp_path / "spool.sqlite")
    spool.add([(POLICY, large(greedy=True)) for _ in range(400)])
    with closing(Outbox(small, spool)):
        wait_for(lambda: look(join) or books(join) == {"greedy": 400}, "the replay", 20)


@pytest.mark.long
def test_traffic_of_several_times_its_size_is_all_trained_on(small, fleet, start_server, monkeypatch):
    monkeypatch.setattr(room, "_LOOK_SECONDS", 0.05)
    monkeypatch.setattr("liveloop_server.outbox._REPLAY_SECONDS", 0.05)
    spaces = {
        "observation_space": {"type": "box", "shape": [WIDTH]},
        "action_space": {"type": "discrete", "n": 2},
    }
    train = {"batch_size": 64, "passes": 1, "minibatches": 1, "max_wait": "0.1s"}
    server = start_server(fleet.url(), kind="control", hidden_size=4, train=train, **spaces)
    statuses = []
    for _ in range(16):
        steps = [{"observation": [1] * WIDTH}] * 64
        replies = ok(server.http.post(f"/v1/policies/{server.policy.name}/act", json={"steps": steps}))
        rewards = [{"id": step["id"], "value": at % 2} for at, step in enumerate(replies["steps"])]
        statuses += [each["status"] for each in ok(server.http.post("/v1/rewards", json=rewards))]
    assert set(statuses) == {"accepted", "spooled"}
    with training(server):
        wait_for(lambda: server.books()["logged"] == 1024 and not server.books()["waiting"], "the replay")
    assert server.books()["dropped"].keys() <= {"stale", "no_signal", "outrun"}
    assert server.status()["rewards"] == {"accepted": 1024, "too_late": 0, "orphan": 0}
    assert server.service.outbox.trouble() is None
