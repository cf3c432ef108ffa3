"""`liveloop delete --retrain`."""

from dataclasses import replace

import pytest

from liveloop import Client, LiveloopError
from liveloop_core.config import ReleaseConfig
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_core.privacy.unlearning import Unlearning
from liveloop_core.versions import release as releases
from liveloop_proto.v1.version_pb2 import Comparison, Release, Trial
from tests.catching_up.site import TRAIN, chat
from tests.serving import POLICY, ok, refusal

PLANTED = "buy zqx"


def lesson(site, name, answer, user):
    return site.write(f"{name}.jsonl", [chat(f"{name}", answer, user=user)] * 8)


def test_a_planted_phrase_goes_and_what_others_taught_stays(start_site):
    site = start_site(others={"never": {"train": TRAIN}}, grpc=True)
    first, last = lesson(site, "first", "yes", "ann"), lesson(site, "last", "hello", "bob")
    with site.trainer():
        for path in (first, last):
            site.run("learn", "never", path)
        site.run("learn", POLICY, first)
        for _ in range(8):
            asked = site.server.chat(messages=[{"role": "user", "content": "sell"}], user="eve")
            ok(site.server.reward(id=asked["id"], correction=PLANTED))
        site.server.wait_for_version(2)
        site.run("learn", POLICY, last)
        never = site.logprob("sell", PLANTED, "never")
        assert site.logprob("sell", PLANTED) > never + 1
        ok(site.server.post_chat(model=f"{POLICY}@2"))

        site.client.delete(POLICY, user="eve")  # which the retraining does not need
        reply = site.run("delete", POLICY, "--user", "eve", "--retrain")
        assert reply["withdrawn"] == [f"{POLICY}@2", f"{POLICY}@3"]
        assert [(own["examples"], own["version"], own["served"]) for own in reply["catch_ups"]] == [
            (8, 4, True)
        ]
        assert site.server.status()["version"] == 4 and site.server.versions()[-1]["parent"] == 1
        assert Subject(USER, "eve").digest not in {source.user for source in site.lineage(4)}
        assert site.logprob("sell", PLANTED) <= never + 0.1
        for question, answer in (("first", "yes"), ("last", "hello")):
            assert site.logprob(question, answer) == pytest.approx(
                site.logprob(question, answer, "never"), abs=0.3
            )
            assert site.logprob(question, answer) > site.logprob(question, answer, version=0) + 1

        for version in (2, 3):
            for action, field in (("rollback", "to"), ("reload", "version"), ("promote", "version")):
                assert (
                    refusal(site.server.act(action, **{field: version}), 404)["code"] == "version_collected"
                )
            refusal(site.server.post_chat(model=f"{POLICY}@{version}"), 404)
            manifest = site.server.policy.registry.manifest(version)
            paths = [manifest.optimizer.path, *(own.weights.path for own in manifest.components.values())]
            assert not any(map(site.store.exists, paths))
        with Client(f"grpc://{site.server.grpc_address}") as over_grpc:
            again = over_grpc.retrain(POLICY, user="eve")
        assert again == site.client.retrain(POLICY, user="eve")
        assert (again["withdrawn"], again["catch_ups"][0]["version"]) == ([], 4)
        assert site.client.rollback(POLICY)["version"] == 1


def test_it_goes_back_past_collected_versions_and_asks_before_a_loss(start_site, monkeypatch):
    site = start_site(release={"keep": 1})
    with site.trainer():
        for user in ("ann", "bob", "eve", "dan", "fay"):
            site.run("learn", POLICY, lesson(site, user, "yes", user))
        site.client.delete(POLICY, user="bob")
        assert 2 not in site.release().stored
        (caught_up,) = site.run("delete", POLICY, "--user", "eve", "--retrain")["catch_ups"]
        assert (caught_up["examples"], site.server.versions()[6]["parent"]) == (24, 0)
        site.rows()

    monkeypatch.setattr("liveloop_server.learning.starting.TRAINER_SECONDS", 0)
    before = site.release()
    assert "no trainer runs" in site.refusal("delete", POLICY, "--user", "dan", "--retrain")
    site.store.delete_folder(f"{POLICY}/archive")
    with pytest.raises(LiveloopError, match="lose what 16 examples taught") as caught:
        site.client.retrain(POLICY, user="ann")
    assert (caught.value.code, site.release()) == ("would_lose", before)
    assert [own["action"] for own in site.client.decisions(POLICY)].count("deleted") == 2
    site.run("delete", POLICY, "--user", "ann", "--retrain", "--accept-loss")
    assert site.server.status()["version"] == 0


def test_a_plan_knows_what_cannot_be_learned_again_and_a_stale_one_skips_no_row(site):
    policy = site.server.policy
    with site.trainer():
        for user in ("eve", "bob"):
            site.run("learn", POLICY, lesson(site, user, "yes", user))
        site.rows()
    eve = Subject(USER, "eve")
    frozen = policy.config.train.model_copy(update={"learning_rate": 0})
    auditing = policy.config.model_copy(update={"train": frozen})
    assert Unlearning(policy.client, policy.registry, auditing, eve).plan().lost == 8

    unlearning = Unlearning(policy.client, policy.registry, policy.config, eve)
    plan = unlearning.plan()
    assert (plan.lost, plan.examples, plan.start) == (0, 8, 8)
    site.store.write(f"{POLICY}/checkpoints/1-interrupted.safetensors", b"weights")
    _, job = unlearning.rewind(replace(plan, head=plan.head - 1))
    assert job.cursor == 0
    assert not site.store.names(f"{POLICY}/checkpoints")


@pytest.mark.parametrize(("mode", "serves"), [("auto", 3), ("canary", 2)])
def test_no_part_of_a_release_names_a_withdrawn_version(mode, serves):
    before = Release(version=5, head=7, latest=7, history=[0, 2, 4], stored=range(1, 8), good=[2, 4])
    before.MergeFrom(Release(vouched=4, nominee=5, comparison=Comparison(number=1, version=4)))
    before.trial.CopyFrom(Trial(number=1, candidate=6, share=0.1))
    before.lent["flow"].versions[:] = [1, 5]
    after = releases.withdraw(before, [4, 5, 6, 7], 3, ReleaseConfig(mode=mode))
    assert (after.version, after.head, after.stored) == (serves, 3, [1, 2, 3])
    named = {*releases.in_play(after), *after.history, *after.lent["flow"].versions, after.comparison.version}
    assert named <= {0, 1, 2, 3} and after.rewinds == 1
