import sqlite3
from contextlib import closing

import numpy as np
import pytest

from benchmarks.faults.disk import Disk
from liveloop_core.errors import Unavailable, UnknownFormat
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.step_rows import pack
from liveloop_core.log.writer import Verdict
from liveloop_core.redis.connection import connect, unsafe_settings
from liveloop_core.redis.lease import Lease
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_server.outbox import Outbox
from liveloop_server.spool import Spool
from liveloop_trainer.join.joiner import Joiner
from tests.redis_server import RedisServer
from tests.serving import POLICY, Server, ok, publish, refusal
from tests.trainer.joining import PAST_WINDOW, clock_ahead
from tests.waiting import wait_for

_STEP = [("terminated", "?"), ("truncated", "?")]


@pytest.fixture
def own_redis(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


def records(count):
    return [(POLICY, Record(id=str(n), outputs=[Output(logprobs=[0.0] * 20)])) for n in range(count)]


def test_steps_share_a_write_until_something_that_is_waited_for_comes(redis, tmp_path, monkeypatch):
    monkeypatch.setattr("liveloop_server.outbox._GATHER_SECONDS", 3600)
    steps = [(POLICY, Record(id=f"steps{n}", control=pack(np.zeros(1, _STEP)))) for n in range(3)]
    for _, record in steps:
        record.control.episode_ids.append("episode")
    with closing(Outbox(redis, Spool(tmp_path / "spool.sqlite"))) as outbox:
        first = outbox.send(steps[:1])
        with pytest.raises(TimeoutError):
            first.result(0.05)
        outbox.send(records(1)).result(60)
        assert first.result(0) == [Verdict.ACCEPTED]
        second = outbox.send(steps[1:2])
        outbox.send([]).result(60)
        assert second.done()
        last = outbox.send(steps[2:])
    assert last.result(0) == [Verdict.ACCEPTED]


def test_serving_outlives_redis_and_the_spool_outlives_the_server(start_server, own_redis, probing_scorer):
    server = start_server(own_redis.url)
    publish(server.policy, probing_scorer)
    server.wait_for_version(1)
    own_redis.kill()
    answers = [server.chat()["id"] for _ in range(5)]
    assert {ok(server.reward(id=answer, value=at))["status"] for at, answer in enumerate(answers)} == {
        "spooled"
    }
    assert server.is_ready()
    assert "Redis" in refusal(server.http.get(f"/admin/policies/{POLICY}"), 503)["message"]
    server.close()

    server = start_server(own_redis.url)
    assert server.chat()["policy_version"] == 1
    own_redis.start()
    wait_for(lambda: server.books()["logged"] == 6, "the replay")
    assert [server.inference(answer)["reward"] for answer in answers] == list(range(5))
    assert server.status()["rewards"]["accepted"] == 5
    publish(server.policy, probing_scorer)
    server.wait_for_version(2)


def test_a_reward_counts_though_its_replica_replays_it_after_the_answer_has_closed(
    start_server, own_redis, folder, store, tmp_path
):
    answering = start_server(own_redis.url)
    with closing(Server(folder, own_redis.url, store, tmp_path / "other.sqlite")) as rating:
        own_redis.kill()
        answer = answering.chat()["id"]
        assert ok(rating.reward(id=answer, value=1))["status"] == "spooled"
    own_redis.start()
    wait_for(lambda: answering.http.get(f"/admin/inferences/{answer}").is_success, "the record's replay")
    lease = Lease(answering.policy.client, POLICY)
    lease.client.set(lease.keys.lease, lease.token)
    joiner = Joiner(lease, answering.policy.config, lambda _: None)
    with clock_ahead(PAST_WINDOW):
        wait_for(lambda: joiner.step() and answering.books()["dropped"] == {"no_reward": 1}, "the closing")
        with closing(Outbox(lease.client, Spool(tmp_path / "other.sqlite"))):
            wait_for(lambda: joiner.step() and answering.status()["backlog"]["ready"], "the reward's replay")
    assert answering.inference(answer)["reward"] == 1
    assert (answering.books()["dropped"], answering.status()["rewards"]["too_late"]) == ({}, 0)


def test_a_full_redis_shows_in_the_diagnosis(start_server, own_redis):
    server = start_server(own_redis.url)
    with connect(own_redis.url) as client:
        client.config_set("maxmemory", 1)
        answer = server.chat()["id"]
        assert ok(server.reward(id=answer, value=1))["status"] == "spooled"
        assert "maxmemory" in server.status()["diagnosis"]
        client.config_set("maxmemory", 0, "maxmemory-policy", "allkeys-lru")
        wait_for(lambda: server.status()["rewards"]["accepted"], "the replay")
        assert "noeviction" in unsafe_settings(client)[0]


def test_what_a_full_spool_loses_is_counted(own_redis, tmp_path):
    own_redis.kill()
    with connect(own_redis.url) as client:
        outbox, kept = Outbox(client, Spool(tmp_path / "spool.sqlite", max_bytes=64 << 10)), 0
        for number in range(30):
            record = Record(id=str(number), outputs=[Output(logprobs=[0.0] * 1000)])
            try:
                kept += outbox.send([(POLICY, record)]).result() == [Verdict.SPOOLED]
            except Unavailable as error:
                assert "spool" in str(error)
        own_redis.start()
        ledger = Ledger(client, POLICY)
        wait_for(lambda: ledger.books().counts["logged"] == 30, "the books")
        outbox.close()
        assert 0 < kept < 30
        assert (ledger.books().waiting, ledger.books().dropped) == (kept, {"spool_full": 30 - kept})


def test_a_replica_that_is_stopped_empties_its_spool(redis, tmp_path):
    (spool := Spool(tmp_path / "spool.sqlite")).add(records(2000))
    Outbox(redis, spool).close()
    assert Ledger(redis, POLICY).books().waiting == 2000


def test_a_spool_that_has_filled_its_disk_opens_and_is_replayed(redis, tmp_path):
    with Disk(tmp_path / "disk") as disk:
        if not disk.is_mounted:
            pytest.skip("needs the right to mount a tmpfs")
        with closing(Spool(path := disk.folder / "spool.sqlite")) as spool:
            spool.add(records(2000))
        size = path.stat().st_size
        with disk.filled(list) as top_up:
            top_up()
            with closing(Outbox(redis, Spool(path))):
                wait_for(lambda: path.stat().st_size < size / 2, "the spool to give its room back")
    assert Ledger(redis, POLICY).books().waiting == 2000


def test_a_spool_from_a_later_release_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "spool.sqlite").executescript("PRAGMA user_version = 99").connection.close()
    with pytest.raises(UnknownFormat, match="format 99"):
        Spool(tmp_path / "spool.sqlite")
