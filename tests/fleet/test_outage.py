"""A Redis that stalls, fills up, is down, or is restored from a backup."""

import json
import shutil
import signal
from contextlib import closing

import pytest

from benchmarks.faults.run import Run
from liveloop import Client
from liveloop_core.redis.connection import connect
from liveloop_core.versions.store import Store
from liveloop_server.spool import Spool
from tests.control.arena import BOX
from tests.control.live import training
from tests.redis_fleets import Standalone
from tests.redis_server import RedisServer
from tests.serving import HELLO, POLICY, Server, ok
from tests.waiting import wait_for

CONTROL = {"kind": "control", "observation_space": BOX, "action_space": {"type": "discrete", "n": 2}}


@pytest.fixture
def own_redis(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


def act(server, policy=POLICY, count=1):
    steps = [{"observation": [0.1 * at] * BOX["shape"][0]} for at in range(count)]
    reply = ok(server.http.post(f"/v1/policies/{policy}/act", json={"steps": steps}))
    return [step["id"] for step in reply["steps"]]


def test_an_answer_is_on_the_disk_when_its_reply_ends_though_redis_stalls(
    start_server, own_redis, tmp_path, monkeypatch
):
    server = start_server(own_redis.url, grpc=True, others={"steps": CONTROL})
    with Client(f"grpc://{server.grpc_address}") as rpc, closing(Spool(tmp_path / "spool.sqlite")) as spool:
        requests = [
            lambda: server.chat()["id"],
            lambda: json.loads(server.post_chat(stream=True).text.split("\n")[0][6:])["id"],
            lambda: rpc.chat(POLICY, HELLO, max_tokens=4).id,
            lambda: act(server, "steps")[0],
        ]
        monkeypatch.setattr("liveloop_server.outbox._DISK_SECONDS", 60)  # for a busy machine
        own_redis.process.send_signal(signal.SIGSTOP)
        for request in requests:
            assert request() in [record.id for _, record in spool.oldest(10).values()]
        own_redis.process.send_signal(signal.SIGCONT)
        wait_for(lambda: not spool.oldest(1), "the replay")
    assert server.books()["logged"] == 3


def test_a_trainer_that_starts_beside_a_full_redis_makes_room(start_server, own_redis):
    brief = {"rewards": {"window": "1s"}, "capture": {"retention": "1s"}}
    server = start_server(own_redis.url, **CONTROL, **brief)
    with connect(own_redis.url) as client:
        for _ in range(10):
            act(server, count=200)
        wait_for(lambda: server.books()["logged"] == 2000, "the log")
        client.config_set("maxmemory", client.info("memory")["used_memory"] - 500_000)
        act(server)
        assert server.books()["logged"] == 2000
        server.policy.replicas.leave(server.service.replica_id)
        wait_for(lambda: server.status()["replicas"], "a heartbeat")
        with training(server):
            wait_for(lambda: server.books()["logged"] == 2001, "the replay")


def test_a_backup_taken_during_a_pause_is_trained_on_from(start_server, own_redis, tmp_path):
    def teach(server, ids, version):
        ok(server.http.post("/v1/rewards", json=[{"id": id_, "value": at} for at, id_ in enumerate(ids)]))
        server.wait_for_version(version)

    settings = CONTROL | {"train": {"batch_size": 8, "passes": 1, "minibatches": 1}}
    server, restored = start_server(own_redis.url, **settings), Standalone(tmp_path / "restored")
    (node,) = restored.nodes
    with training(server), connect(own_redis.url) as client:
        teach(server, act(server, count=8), 1)
        waiting = act(server, count=8)
        ok(server.act("pause"))
        shutil.copytree(tmp_path / "store", tmp_path / "copy")
        client.save()
        shutil.copy(tmp_path / "redis" / "dump.rdb", node.folder)
        ok(server.act("resume"))
        teach(server, act(server, count=8), 2)

    node.settings.append("appendonly no")  # or the snapshot is not read
    store, spool = Store(str(tmp_path / "copy")), tmp_path / "empty.sqlite"
    with restored, closing(Server(None, restored.url(), store, spool, **settings)) as server:
        node.admin.config_set("appendonly", "yes")
        assert (server.status()["version"], server.books()["waiting"]) == (1, 8)
        ok(server.act("resume"))
        with training(server):
            teach(server, waiting, 2)
        assert server.books() == {"logged": 16, "waiting": 0, "trained": 16, "dropped": {}}


@pytest.mark.long
def test_with_redis_down_for_a_minute_requests_are_answered_and_the_spools_replayed(tmp_path):
    with Run(tmp_path, seed=0) as run:
        run.strike(["lose_redis_for_a_minute"])
        run.settle()
        assert run.judge("steps", run.observe("steps")) == {}
    assert run.traffic.receipts("spooled") > 500
