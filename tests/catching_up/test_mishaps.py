"""What happens to a catch-up on its way: deletions, a pause, a kill."""

import json
import subprocess
from collections import Counter
from dataclasses import replace

import pytest

from liveloop import LiveloopError
from liveloop_core.archive.examples import Example
from liveloop_core.imports.jobs import Job, Jobs
from liveloop_core.imports.staging import read_part, remove_abandoned
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_core.redis.lease import Lease
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.catching_up.batches import ArchiveBatches
from tests.archive.helpers import open_archive
from tests.catching_up.site import TRAIN, chat, exchange
from tests.processes import LIVELOOP, Up
from tests.serving import POLICY, ok
from tests.trainer.running import held_update
from tests.waiting import wait_for

CHATS = [chat(f"q{at}", "yes", user=("ann", "bob", "eve")[at % 3]) for at in range(12)]


def queue(site, rows):
    body = site.write("a.jsonl", rows).read_bytes()
    return ok(site.server.http.post(f"/admin/policies/{POLICY}/learn", content=body))


def test_a_deletion_reaches_a_file_that_waits_and_an_update_under_way(site, monkeypatch):
    redis = site.server.policy.client
    stand_in = Lease(redis, POLICY)
    assert stand_in.acquire()
    queue(site, CHATS)
    site.client.pause(POLICY)
    with pytest.raises(LiveloopError, match=r"is paused .* stays queued"):
        site.client.learn(POLICY, site.write("again.jsonl", CHATS))
    stand_in.give_up()

    site.client.delete(POLICY, user="eve")
    (job,) = Jobs(redis, POLICY).queued()
    monkeypatch.setattr("liveloop_core.imports.staging._ABANDONED_MS", -1)
    site.store.write(f"{POLICY}/imports/1-left/0.parquet", b"")
    remove_abandoned(site.store, POLICY, [job.staged])
    assert len(site.store.names(f"{POLICY}/imports")) == 1
    assert {row.record.context.user for row in read_part(site.store, job.staged, 0)} == {"ann", "bob"}

    with site.trainer(), held_update() as reached:
        site.client.resume(POLICY)
        wait_for(reached.is_set, "the update")
        site.client.delete(POLICY, user="bob")
    with site.trainer():
        site.server.wait_for_version(1)
    assert {source.user for source in site.lineage(1)} == {Subject(USER, "ann").digest}


def test_silent_rows_stay_with_the_feedback_that_they_are_compared_with(site, probing_scorer, redis):
    policy = site.server.policy
    record = policy.sampler.composer.free_text(*exchange("a", "b"))
    rows = []
    for at in range(48):
        own = Record(id=f"r{at}", language=record.language, outputs=record.outputs)
        is_silent = at % 16 >= 8
        rows.append(
            Example(record=own, reward=float(not is_silent), is_silent=is_silent, group=at, source="o")
        )
    archive = open_archive(redis, site.store)
    archive.add(rows)
    batches = ArchiveBatches(Lease(redis, POLICY), policy.registry, archive, policy.config, probing_scorer)
    job = Job(id="a", source="o", state="learning", end=48)
    for _ in range(3):
        batch = batches.next(job)
        assert [sample.is_silent for sample in batch.samples] == [False] * 8 + [True] * 8
        job = replace(job, cursor=batch.job.cursor)
    assert batch.job.state == "ended"


@pytest.mark.long
def test_the_command_outlives_a_killed_trainer_and_each_row_counts_once(tmp_path, folder):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(chat(f"q{at}", "yes")) + "\n" for at in range(400)))
    with Up(tmp_path, folder, train=TRAIN) as up:
        words = ["learn", POLICY, "a.jsonl", "--json", "--url", up.url]
        with subprocess.Popen([*LIVELOOP, *words], cwd=tmp_path, stdout=subprocess.PIPE) as command:
            wait_for(lambda: up.status()["latest_version"] > 2, "some versions")
            up.child("train").kill()
            assert up.status()["latest_version"] < 50
            reply = json.loads(command.communicate(timeout=240)[0])
        assert (reply["examples"], reply["version"], reply["served"]) == (400, 50, True)
        assert Counter(version["report"]["samples"] for version in up.versions()[1:]) == {8: 50}
