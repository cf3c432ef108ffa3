"""`liveloop learn`, through a replica and a trainer."""

from collections import Counter

import pytest

from liveloop import Client, LiveloopError
from liveloop_core.imports.jobs import Jobs
from liveloop_core.redis.errors import LeaseLost
from liveloop_trainer.catching_up.catch_up import CatchUp
from liveloop_trainer.commit import Committer
from tests.catching_up.site import TRAIN, chat
from tests.explore.helpers import post_review
from tests.serving import POLICY, ok
from tests.waiting import wait_for

COLUMNS = ("--input", "q", "--output", "a", "--reward", "r")
RATINGS = [{"q": f"q{at}", "a": answer, "r": answer == "yes"} for answer in ("no", "yes") for at in range(12)]
CHOICE = {"structured_outputs": {"choice": ["yes", "no"]}, "max_tokens": None}


def lead(site, policy=POLICY, version=None):
    return site.logprob("q1", "yes", policy, version) - site.logprob("q1", "no", policy, version)


def fresh(site, policy=POLICY):
    """How many examples each version took."""
    return [own["report"]["samples"] for own in site.client.versions(policy)[1:]]


def test_a_file_is_learned_from_once_and_again_only_after_a_rollback(start_site):
    site = start_site(grpc=True)
    with site.trainer(), Client(f"grpc://{site.server.grpc_address}") as over_grpc:
        reply = site.run("learn", POLICY, site.write("a.jsonl", RATINGS), *COLUMNS)
        assert (reply["examples"], reply["version"], reply["served"]) == (24, 3, True)
        assert "24 of 24 examples" in site.errors
        assert site.server.status()["version"] == 3 and lead(site) > lead(site, version=0) + 0.5
        rows = site.rows()
        assert {source.id for version in (1, 2, 3) for source in site.lineage(version)} == {
            row.record.id for row in rows
        }
        assert Counter(row.trained_into for row in rows) == {1: 8, 2: 8, 3: 8}
        assert not site.store.names(f"{POLICY}/imports")

        renamed = site.write("b.jsonl", RATINGS[::-1])
        again = over_grpc.learn(POLICY, renamed, input="q", output="a", reward="r")
        assert again == site.run("learn", POLICY, renamed, *COLUMNS)
        assert (again["examples"], again["version"]) == (0, 3)

        site.client.rollback(POLICY, to=2)
        assert site.run("learn", POLICY, renamed, *COLUMNS)["examples"] == 8
        longer = site.write("c.jsonl", RATINGS + RATINGS[10:14])
        assert over_grpc.learn(POLICY, longer, input="q", output="a", reward="r")["examples"] == 4
        assert fresh(site) == [8, 8, 8, 8, 4] and len(site.rows()) == 28


def test_a_small_file_of_answers_teaches_and_so_does_one_of_praise_alone(start_site):
    site = start_site(others={"copied": {"train": TRAIN}})
    copied = [row | {"r": "5 stars" if row["r"] else ""} for row in RATINGS]
    with site.trainer():
        assert site.run("learn", POLICY, site.write("a.jsonl", [chat("q1", "yes")] * 4))["version"] == 1
        assert site.run("learn", "copied", site.write("b.jsonl", copied), *COLUMNS)["fates"] == {
            "trained": 24
        }
    assert lead(site, "copied") > lead(site, "copied", version=0) + 0.5
    assert site.client.versions("copied")[1]["report"]["reward_max"] == 1
    assert site.logprob("q1", "yes") > site.logprob("q1", "yes", version=0) + 6


def test_a_files_stars_are_put_on_the_scale_of_the_traffic(site):
    with site.trainer():
        for at in range(8):
            ok(site.server.reward(id=site.server.chat()["id"], value=at % 2))
        site.server.wait_for_version(1)
        stars = [row | {"r": 5 if row["r"] else 1} for row in RATINGS[8:16]]
        site.run("learn", POLICY, site.write("a.jsonl", stars), *COLUMNS)
    report = site.server.versions()[2]["report"]
    assert (report["reward_min"], report["reward_max"]) == (0, 1)
    assert {(row.reward, row.standing) for row in site.rows() if row.source} == {(1, 0), (5, 1)}


def test_no_crash_repeats_or_skips_a_row_and_traffic_goes_on(site, monkeypatch):
    """Each step is lost once, after its rows or its weights were written."""
    monkeypatch.setattr("liveloop_trainer.daemon._RETRY_SECONDS", 0)
    monkeypatch.setattr("liveloop_server.learning.starting._ROWS_PER_PART", 16)
    calls = Counter()

    def every_other_time(method, counts):
        def flaky(self, *arguments):
            if counts(*arguments):
                calls[method] += 1
                if calls[method] % 2:
                    raise LeaseLost
            return method(self, *arguments)

        return flaky

    monkeypatch.setattr(CatchUp, "_store", every_other_time(CatchUp._store, lambda job: True))
    is_archived = lambda batch, *_: not batch.groups  # noqa: E731
    monkeypatch.setattr(Committer, "_closing", every_other_time(Committer._closing, is_archived))
    path = site.write("a.jsonl", RATINGS)
    with site.trainer():
        query = {"input": "q", "output": "a", "reward": "r"}
        ok(site.server.http.post(f"/admin/policies/{POLICY}/learn", params=query, content=path.read_bytes()))
        for at in range(8):
            ok(site.server.reward(id=site.server.chat()["id"], value=at % 2))
        reply = site.run("learn", POLICY, path, *COLUMNS)  # as after Ctrl-C
        wait_for(lambda: site.server.books()["trained"] == 8, "the traffic")
        assert reply["served"] and sorted(calls.values())[0] >= 6
        (job,) = map(Jobs(site.server.policy.client, POLICY).find, {row.source for row in site.rows()} - {""})
    assert (job.examples, job.fates, job.left_out) == (24, {"trained": 24}, {})
    assert fresh(site) == [8] * 4 and len(site.rows()) == 32


def test_it_says_why_it_cannot_learn(start_site, monkeypatch):
    monkeypatch.setattr("liveloop_server.learning.starting.TRAINER_SECONDS", 0)
    spaces = {
        "observation_space": {"type": "box", "shape": [1]},
        "action_space": {"type": "discrete", "n": 2},
    }
    others = {"forgetful": {"archive": {"retention": "0s"}}, "arm": {"kind": "control"} | spaces}
    site = start_site(release={"mode": "manual"}, others=others)
    path = site.write("a.jsonl", [chat("a", "b")])
    assert "no trainer runs" in site.refusal("learn", POLICY, path)
    assert 'archive.retention is "0s"' in site.refusal("learn", "forgetful", path)
    assert "it has no column 'observation'" in site.refusal("learn", "arm", path)
    assert "arm is a control policy" in site.refusal("learn", POLICY, "--from", "arm")
    assert "archive of forgetful is empty" in site.refusal("learn", POLICY, "--from", "forgetful")
    assert "the store has no policy '../x'" in site.refusal("learn", POLICY, "--from", "../x")
    site.client.pause(POLICY)
    assert "is paused" in site.refusal("learn", POLICY, path)
    site.client.resume(POLICY)
    monkeypatch.setattr("liveloop_server.learning.starting.MAX_FILE_BYTES", 10)
    with pytest.raises(LiveloopError, match="split it"):
        site.client.learn(POLICY, path)
    monkeypatch.undo()
    with site.trainer(POLICY):
        reply = site.run("learn", POLICY, path)
    assert (reply["version"], reply["served"], site.release().version) == (1, False, 0)
    assert "liveloop promote" in reply["reason"]


def test_a_files_users_are_limited_and_deleted_as_any_others(site):
    honest = [chat(f"q{at}", "yes", user=f"user{at % 8}") for at in range(24)]
    flood = [chat(f"q{at}", "no", user="eve") for at in range(40)]
    with site.trainer():
        site.client.delete(POLICY, user="user0")
        site.server.policy.client.delete(f"liveloop:v1:{{{POLICY}}}:erased")  # as after 30 days
        reply = site.run("learn", POLICY, site.write("a.jsonl", honest + flood))
        assert reply["left_out"] == {"their user or episode was deleted": 3}
        assert reply["fates"]["limited"] >= 15
        assert {row.record.context.user for row in site.rows() if not row.correction_weight} == {"eve"}
        assert site.client.delete(POLICY, user="eve")["versions"]
        assert len(site.rows()) == 21


@pytest.mark.long
def test_a_new_model_and_a_new_rank_learn_from_an_archive(start_site, other_folder):
    others = {
        "new": {"model": str(other_folder), "train": TRAIN},
        "wide": {"train": TRAIN | {"lora_rank": 8}},
    }
    site = start_site(others=others)

    def teach(count):
        trained = site.server.books()["waiting"] + len(site.rows())
        for at in range(count // 2):
            asked = {"messages": [{"role": "user", "content": "q1"}], "user": f"user{at}", "temperature": 20}
            reply = site.server.chat(**asked, **CHOICE, n=2)
            for index, choice in enumerate(reply["choices"]):
                ok(
                    site.server.reward(
                        id=reply["id"], index=index, value=choice["message"]["content"] == "yes"
                    )
                )
        wait_for(lambda: len(site.rows()) == trained + count, "the archive")

    with site.trainer():
        teach(16)
        for name in others:
            assert site.run("learn", name, "--from", POLICY)["examples"] == 16
            assert lead(site, name) > lead(site, name, version=0)
        for old, new, wide in zip(site.rows(), site.rows("new"), site.rows("wide"), strict=True):
            assert wide.record == old.record
            assert new.prompt.endswith("<|eot|><|head|>user<|body|>q1<|eot|><|head|>assistant<|body|>")
            kept = ("key", "answer", "options", "reward", "reward_weight", "group")
            assert [getattr(new, name) for name in kept] == [getattr(old, name) for name in kept]
            assert new.record.context == old.record.context

        version = site.release("new").latest
        for _ in range(2):
            reply = site.run("learn", "new", "--from", POLICY)
            assert (reply["examples"], reply["version"]) == (0, version)
        withdrawal = {"policy": "new", "index": site.rows("new")[0].choice, "withdraw": True}
        ok(post_review(site.server, site.rows("new")[0].record.id, **withdrawal))
        teach(8)
        assert site.run("learn", "new", "--from", POLICY)["examples"] == 8
        assert len(site.rows("new")) == 24 and site.rows("new")[0].reward is None
