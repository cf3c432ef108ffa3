"""What surrounds learning, for outputs that are the stock pipeline's and have no log-probabilities."""

import json
import logging
from pathlib import Path

import pytest

from liveloop import LiveloopError
from liveloop_core.archive.reviews import Reviews
from liveloop_core.config import DiffusionTrainConfig
from liveloop_core.log.files import has_its_files
from liveloop_core.redis.keys import Keys
from tests.catching_up.site import Site
from tests.diffusion.pipelines import PROMPT, as_file, table
from tests.diffusion.test_workflows import film, settled
from tests.serving import POLICY, ok
from tests.waiting import wait_for

TRAIN = {
    "batch_size": 4,
    "replay": 1,
    "lora_rank": 2,
    "micro_batch_steps": 8,
    "gradient_checkpointing": False,
}


@pytest.fixture(autouse=True)
def no_complaints(caplog):
    yield
    said = caplog.get_records("call")
    assert not [r.message for r in said if r.name.startswith("liveloop") and r.levelno >= logging.WARNING]


@pytest.fixture
def open_site(start_server, pipeline_of, capsys, tmp_path):
    sites = []

    def open_site(kind="flux", train=None, others=None, **settings):
        own = table(pipeline_of(kind), "nft", train=TRAIN | (train or {}), **settings)
        sites.append(Site(start_server(grpc=True, others=others, **own), capsys, tmp_path))
        return sites[-1]

    yield open_site
    for site in sites:
        site.client.close()


def pick(site, n=4, **options):
    made = site.client.generate_images(POLICY, PROMPT, n=n, **options)
    assert site.client.pick(made.id, 1).status == "accepted"
    return made


def served(site, version):
    wait_for(lambda: site.client.status(POLICY)["version"] == version, f"version {version}")
    return settled(site.client)


def copies(site, policy=POLICY):
    return {file.name for file in Path(site.store.name, policy).glob("archive-pictures/*/*")}


def test_a_pick_is_trained_on_shown_exported_reviewed_and_deleted(open_site, client_of, redis, tmp_path):
    site = open_site()
    client = site.client
    failed = {"outcome": "audited", "passed": False, "parity_error": 1.0, "time_ms": 1}
    redis.hset(Keys(POLICY).reports, "audit", json.dumps(failed))  # from the days of stochastic steps
    with site.trainer():
        made = pick(site, user="ada")
        status = served(site, 1)
        assert status["diagnosis"].startswith("Training: 4 answers") and status["last_audit"] is None
        assert status["last_update"]["parity_error"] is None
        assert "audit_passed{" not in site.server.http.get("/metrics").text
        logged = client.inference(made.id)
        assert client_of(site.server, "grpc").inference(made.id)["choices"] == logged["choices"]
        for choice in logged["choices"]:
            assert (choice["fate"], choice["logprobs"], choice["steps"]) == ("trained", [], [])
            assert choice["noise_levels"][0] == 1 and len(choice["noise_levels"]) == 4
        assert [own["id"] for own in client.lineage(POLICY, 1)["inferences"]] == [made.id] * 4
        site.run("log", POLICY, tmp_path / "log.jsonl")
        exported = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
        assert [(own["reward"], own["logprobs"]) for own in exported] == [(0, []), (1, []), (0, []), (0, [])]

        rows = site.rows()
        site.store.delete_folder(f"{POLICY}/samples")
        assert len(rows) == 4 and all(has_its_files(site.store, row.record) for row in rows) and copies(site)
        client.review(made.id, index=0, value=1)
        served(site, 2)
        wait_for(lambda: client.inference(made.id)["choices"][0]["trained_into"] == 2, "the review's fate")
        # Beside the two losers, the mean that stands for a withdrawn winner would be a winner again.
        client.review(made.id, index=1, withdraw=True)
        wait_for(lambda: not Reviews(redis, POLICY).waiting(1), "the withdrawal")
        assert client.status(POLICY)["latest_version"] == 2
        assert ok(site.server.act("delete", user="ada"))["deleted"] == 4
    assert not copies(site)


@pytest.mark.long
def test_kept_pictures_are_replayed_once_their_samples_are_gone(open_site, monkeypatch):
    monkeypatch.setattr("liveloop_policies.diffusion.tensors._CACHE_BYTES", 0)
    site = open_site(train={"replay": 4})
    with site.trainer():
        old = pick(site, size="48x48")  # so that each latent is a file
        served(site, 1)
        site.rows()
        site.store.delete_folder(f"{POLICY}/samples")
        site.client.review(old.id, index=3, value=1)  # which teaches only beside the three others
        wait_for(lambda: site.client.inference(old.id)["choices"][3]["fate"] != "waiting", "the review")
    assert site.client.inference(old.id)["choices"][3]["trained_into"] == 2


@pytest.mark.long
def test_a_pick_between_two_versions_is_trained_on(open_site):
    site = open_site("klein", train={"max_wait": "0s"})
    client = site.client
    with site.trainer():
        made = pick(site)
        served(site, 1)
        reply = client.compare(POLICY, inference_id=made.id)
        assert (
            reply["answers"][0]["media"]
            == client.generate_images(
                f"{POLICY}@0", PROMPT, seed=reply["seed"], metadata={"capture": False}
            ).images[0]
        )
        assert reply["unpickable"] is None and client.pick(reply["id"], 0).status == "accepted"
        served(site, 2)
        assert [choice["fate"] for choice in client.inference(reply["id"])["choices"]] == ["trained"] * 2
        edited = client.edit_images(POLICY, as_file(), "blue sky")
        with pytest.raises(LiveloopError, match="came with a picture"):
            client.compare(POLICY, inference_id=edited.id)
        assert client.compare(POLICY, inference_id=edited.id, input_reference=as_file())["id"]
        changes = client.changes(POLICY)["inferences"]
        assert [own["prompt"] for own in changes] == [PROMPT] and changes[0]["change"] > 0


@pytest.mark.long
def test_without_a_learning_rate_nothing_is_wrong(open_site):
    site = open_site(train={"learning_rate": 0})
    with site.trainer():
        pick(site)
        status = settled(site.client)
    assert (status["inferences"]["dropped"], status["last_audit"]) == ({"audit_only": 4}, None)
    assert "so the trainer reports, and changes nothing" in status["diagnosis"]
    assert f"learning_rate = {DiffusionTrainConfig().learning_rate}" in status["diagnosis"]


@pytest.mark.long
def test_a_graders_rewards_and_extra_samples_teach(open_site, tmp_path):
    (tmp_path / "grade.py").write_text("def size(answer):\n    return sum(answer['media'].encode())\n")
    site = open_site(rewards={"functions": {"size": {"call": f"{tmp_path}/grade.py:size"}}, "group_size": 4})
    with site.trainer():
        site.client.generate_images(POLICY, PROMPT)
        assert served(site, 1)["inferences"]["trained"] == 4


@pytest.mark.long
def test_silence_is_the_other_side_of_thumbs_up(open_site):
    site = open_site(rewards={"window": "10m"})
    with site.trainer():
        for at in range(64):
            made = site.client.generate_images(POLICY, PROMPT, steps=1, user=f"user {at}")
            if at % 4 == 3:
                site.client.reward(made.id, 1)
        wait_for(lambda: site.client.status(POLICY)["version"], "a version")
    assert any(row.is_silent and has_its_files(site.store, row.record) for row in site.rows())


@pytest.mark.long
def test_a_workflow_is_unlearned_and_copied_once_its_samples_are_gone(
    start_server, pipeline_of, capsys, tmp_path
):
    stages = {"still": table(pipeline_of("flux"), "nft"), "motion": table(pipeline_of("wan"), "nft")}
    others = stages | {"copy": table(pipeline_of("flux"), "nft", train=TRAIN)}
    server = start_server(others=others, kind="workflow", stages=list(stages), train=TRAIN)
    site = Site(server, capsys, tmp_path)
    with site.client as client, site.trainer():
        for user in ("ann", "eve", "bob"):
            job = film(client, n=4, user=user)
            client.pick(job.id, 2)
            settled(client)
        assert [len(site.rows(name)) for name in (POLICY, *stages)] == [12] * 3
        assert copies(site, "still") and copies(site, "motion") and not copies(site)
        site.store.delete_folder(f"{POLICY}/samples")

        reply = site.run("delete", POLICY, "--user", "eve", "--retrain")
        assert [(own["fates"], own["version"]) for own in reply["catch_ups"]] == [({"trained": 4}, 4)] * 2
        for name in stages:
            rows = site.rows(name)
            assert len(rows) == 8 and all(has_its_files(site.store, row.record) for row in rows)
            assert len({source.user for source in site.lineage(4, name)}) == 2
        assert site.run("learn", "copy", "--from", "still")["fates"] == {"trained": 8}
        assert copies(site, "copy") == copies(site, "still")
        ok(server.act("delete", user="ann"))
        assert len(site.rows("copy")) == 4 and copies(site, "copy") == copies(site, "still")


@pytest.mark.long
def test_samples_outlast_their_lifetime_while_their_answers_wait(open_site):
    site = open_site(capture={"retention": "0.5s"}, rewards={"window": "2s"}, archive={"retention": "1h"})
    samples = site.server.policy._samples
    pick(site)
    samples._lifetime_ms = 0
    samples._begin()
    samples.sweep()
    with site.trainer():
        served(site, 1)
        rows = site.rows()
        wait_for(lambda: not site.store.names(f"{POLICY}/samples"), "the sweep")
    assert len(rows) == 4 and all(has_its_files(site.store, row.record) for row in rows)


@pytest.mark.long
def test_a_comparison_repeats_the_guidance_that_qwen_image_logs_under_another_name(open_site):
    site = open_site("qwen-image")
    with site.trainer():
        made = pick(site, guidance_scale=2.5, seed=1)
        served(site, 1)
    reply = site.client.compare(POLICY, inference_id=made.id)
    assert site.client.inference(reply["id"])["sampling"]["true_cfg_scale"] == 2.5
