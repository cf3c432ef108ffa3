"""Several replicas on one Redis and one store."""

import threading
from contextlib import ExitStack

from liveloop_core.versions.replicas import Replica, Replicas
from liveloop_server.release import turns
from liveloop_server.release.turns import Turns
from tests import serving
from tests.policies.helpers import start_scorer
from tests.releases.bandit import CANARY, publish, pull, wait_for_canary
from tests.serving import POLICY, ok, refusal
from tests.waiting import wait_for


def test_full_weights_roll_through_the_fleet(start_server, folder, monkeypatch):
    fleet = [start_server(train={"lora_rank": 0}) for _ in range(3)]
    loading, may_finish = [], threading.Semaphore(0)
    for server in fleet:

        def load(*arguments, server=server, load=server.policy.sampler.load):
            loading.append(server)
            may_finish.acquire(timeout=60)
            load(*arguments)

        monkeypatch.setattr(server.policy.sampler, "load", load)
    serving.publish(fleet[0].policy, start_scorer(folder, train={"lora_rank": 0}))
    for turn in (1, 2, 3):
        wait_for(lambda turn=turn: len(loading) >= turn, "the next replica's turn")
        others = [server.chat()["policy_version"] for server in fleet if server is not loading[turn - 1]]
        assert sorted(others) == [0] * (3 - turn) + [1] * (turn - 1) and len(loading) == turn
        may_finish.release()
    wait_for(lambda: [replica["version"] for replica in fleet[0].status()["replicas"]] == [1] * 3, "them all")


def test_a_large_fleet_has_more_turns_and_a_stuck_replica_is_passed(redis, monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE_SECONDS", 0.2)
    for at in range(8):
        Replicas(redis, POLICY).beat(Replica(str(at), 0))
    with ExitStack() as stack:
        for name in "abc":
            stack.enter_context(Turns(redis, POLICY, name).taken())
        assert sorted(redis.hget(key, "holder") for key in redis.keys("*turn:*")) == [b"a", b"b"]
    assert not redis.keys("*turn:*")


def test_a_late_replica_is_ready_on_the_release_and_joins_the_trial(serve):
    first = serve(release=CANARY)
    ok(first.act("promote", version=publish(first, lean=1)))
    wait_for_canary(publish(first, lean=2), first)
    late = serve(release=CANARY)
    assert late.is_ready() and set(pull(late, 60, rewarded_at=first)) == {1, 2}


def test_a_reload_names_the_replica_that_failed(serve, monkeypatch):
    good, bad = (serve(release={"mode": "manual"}) for _ in range(2))

    def fail(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(bad.policy.sampler, "load", fail)
    message = refusal(good.act("reload", version=publish(good, lean=1)), 409)["message"]
    assert f"{bad.service.replica_id}: tiny@1 is refused: out of memory" in message
    assert good.service.replica_id not in message and set(pull(bad)) == {0}
