"""Workflows through a real server, Redis and the trainer."""

import random
import threading
from contextlib import suppress

import pytest
import torch

from liveloop import LiveloopError
from liveloop_core.config import DiffusionTrainConfig, parse_config
from liveloop_core.errors import ConfigError
from liveloop_core.formats import decode
from liveloop_core.log.ready import ChoiceFate, ReadyQueue
from liveloop_core.log.writer import Log
from liveloop_core.privacy.deletion import erase_copies
from liveloop_core.privacy.withdrawal import Withdrawal
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.registry import Registry
from liveloop_policies.diffusion.scorer import DiffusionScorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import read_weights
from liveloop_proto.v1.ledger_pb2 import ReadyGroup
from liveloop_server.media.making import Making
from liveloop_trainer.batching.batches import Batches
from liveloop_trainer.relay import Relay
from tests.archive.helpers import rows_in
from tests.core.helpers import record, reward
from tests.diffusion.pipelines import PROMPT, as_file, played, table, training
from tests.server.silence import MISSING, after_the_window
from tests.serving import POLICY
from tests.trainer.joining import AnyScorer, clock_ahead
from tests.trainer.sites import Site, ids_of
from tests.waiting import wait_for

STAGES = ("still", "motion")
BY_DEFAULT = {"algorithm": DiffusionTrainConfig().algorithm, "replay": 0}


@pytest.fixture
def serve_workflow(serve_workflow):
    """With as few passes of the denoisers as leave a stochastic step."""

    def start(still=None, motion=None, **settings):
        still = {"steps": 2} | (still or {})
        motion = {"steps": 2, "guidance_scale": 1.0} | (motion or {})
        settings["train"] = {"gradient_checkpointing": False} | settings.get("train", {})
        return serve_workflow(still, motion, **settings)

    return start


def workflow_config():
    """For a relay, which loads no model."""
    tables = {name: {"kind": "diffusion", "model": "unused"} for name in STAGES}
    train = {"algorithm": "flow_grpo", "batch_size": 4}
    tables[POLICY] = {"kind": "workflow", "stages": list(STAGES), "train": train}
    return parse_config({"policies": tables}).policies[POLICY]


def film(client, model=POLICY, **options):
    job = client.create_video(model, PROMPT, seed=random.randrange(2**31), **options)
    done = client.video(job.id, wait=True)
    assert done.status == "completed"
    return done


def settled(client, policy=POLICY):
    wait_for(lambda: not client.status(policy)["inferences"]["waiting"], "the books to settle")
    return client.status(policy)


def teach(client, **options):
    """One batch, and then the versions that it made."""
    job = film(client, n=4, **options)
    client.pick(job.id, 2)
    latest = {name: stage["latest_version"] for name, stage in settled(client)["stages"].items()}
    wait_for(lambda: served(client) == latest, "the new versions")
    return job


def served(client):
    return {name: stage["version"] for name, stage in client.status(POLICY)["stages"].items()}


@pytest.mark.parametrize("guidance", [pytest.param(1.0, marks=pytest.mark.long), 4.0])
def test_both_stages_are_logged_and_replay_exactly(serve_workflow, client_of, store, guidance):
    sde = {"explore": {"rule": "sde"}}
    server = serve_workflow(sde | {"arguments": {"true_cfg_scale": guidance}}, sde)
    client = client_of(server, "grpc")
    with training(server):
        teach(client, guidance_scale=guidance)
    job = film(client, n=3, guidance_scale=guidance, steps=4)
    assert job.stage_versions == {"still": 1, "motion": 1}
    assert played(client.video_content(job.id, index=2)).shape == (5, 16, 16, 3)
    shown = server.inference(job.id)
    assert [(stage["policy"], len(stage["choices"][2]["logprobs"])) for stage in shown["stages"]] == [
        (name, 3) for name in STAGES
    ]
    assert client.inference(job.id) == shown
    record, _ = server.policy.ledger.look_up(job.id, server.policy.config.rewards)
    for stage in record.workflow.stages:
        policy, answers = server.policy.stages[stage.instance], [Answer(stage, at) for at in range(3)]
        assert len(answers[0].output.diffusion.steps[0].calls) == 1 + (guidance > 1)
        scorer = DiffusionScorer(policy.config, store)
        scorer.load(read_weights(store, policy.registry.manifest(1)))
        for batch in (1, 2, 9):
            scorer.micro_batch_limit = batch
            logged = torch.tensor([logprob for answer in answers for logprob in answer.behaviour])
            print(gap := (scorer.score(answers).logprobs - logged).expm1().abs().max().item())
            assert gap < 1e-5


def test_one_reward_trains_both_transformers_and_ships_nothing_else(serve_workflow, client_of, store):
    server = serve_workflow(motion={"train": {"learning_rate": 2e-4}})
    client = client_of(server)
    with training(server):
        job = teach(client)
        status = client.status(POLICY)
    assert status["inferences"] == {"logged": 4, "waiting": 0, "trained": 4, "dropped": {}}
    assert status["diagnosis"].startswith("Training") and status["last_update"]["parity_error"] < 1e-5
    assert {name for name, version in status["components"].items() if version} == {
        f"{name}.transformer" for name in STAGES
    }
    assert status["components"]["still.text_encoder"] == status["components"]["motion.text_encoder"] == 0
    for name, rate in zip(STAGES, (1e-3, 2e-4), strict=True):
        report, manifest = (
            status["stages"][name]["last_update"],
            server.policy.stages[name].registry.manifest(1),
        )
        assert (report["learning_rate"], report["clip_fraction"], report["samples"]) == (rate, 0, 4)
        assert report["grad_norms"][0] > 0 and report["ratio_mean"] == pytest.approx(1, abs=1e-5)
        assert manifest.instance == name and len(store.names(f"{name}/weights")) == 1
        assert manifest.components["transformer"].weights.path.startswith(f"{name}/weights/")
    assert [stage["choices"][0]["trained_into"] for stage in client.inference(job.id)["stages"]] == [1, 1]
    assert client.versions(POLICY)[-1]["stage_versions"] == {"still": 1, "motion": 1}
    assert client.versions(POLICY) == client_of(server, "grpc").versions(POLICY)


def test_by_default_both_stages_learn_from_what_the_stock_pipelines_made(serve_workflow, client_of):
    server = serve_workflow(train=BY_DEFAULT)
    client = client_of(server)

    def clip(model, seed, **options):
        job = client.video(client.create_video(model, PROMPT, seed=seed, **options).id, wait=True)
        return client.video_content(job.id)

    # Each stage has a seed of its own, or the second would start from the first's noise.
    unseen = {"metadata": {"capture": False}}
    picture = client.generate_images("still", PROMPT, seed=7, **unseen).images[0]
    assert clip(POLICY, 7) == clip("motion", 1_000_007, input_reference=picture, **unseen)

    with training(server):
        job = film(client, n=4)
        client.pick(job.id, 2)
        wait_for(lambda: served(client) == {"still": 1, "motion": 1}, "an update of each stage")
    for stage in client.inference(job.id)["stages"]:
        assert [choice["trained_into"] for choice in stage["choices"]] == [1] * 4
        assert not any(choice.get("logprobs") for choice in stage["choices"])
        assert client.versions(stage["policy"])[1]["report"]["kl"] > 0


def test_a_constant_reward_leaves_both_models_as_they_were(serve_workflow, client_of, store):
    server = serve_workflow()
    client = client_of(server)
    with training(server):
        for _ in range(2):
            client.reward(film(client, n=2).id, 0.5)
        status = settled(client)
    assert (
        status["inferences"]["dropped"] == {"no_signal": 4} and "Every reward is 0.5" in status["diagnosis"]
    )
    assert status["latest_version"] == 0 and not any(store.names(f"{name}/weights") for name in STAGES)


def test_a_frozen_stage_takes_no_chances_here_but_learns_alone(serve_workflow, client_of):
    server = serve_workflow(frozen=["still"], train=BY_DEFAULT)
    client = client_of(server)
    with training(server):
        still, motion = client.inference(teach(client).id)["stages"]
        assert served(client) == {"still": 0, "motion": 1}
        for value in range(4):  # lone requests, which have only the batch to be compared with
            client.reward(client.generate_images("still", PROMPT, seed=value).id, value)
        wait_for(lambda: served(client) == {"still": 1, "motion": 1}, "the workflow to follow")
    assert (still["choices"][0]["fate"], motion["choices"][0]["fate"]) == ("greedy", "trained")


def test_a_stage_learns_from_its_own_traffic_and_a_workflows_in_one_batch(serve_workflow, client_of):
    server = serve_workflow(frozen=["still"])
    client = client_of(server)
    with training(server):
        client.pick(film(client, n=2).id, 0)
        client.pick(film(client, "motion", n=2, input_reference=as_file()).id, 1)
        assert settled(client)["inferences"]["trained"] == 2
    assert [version["report"]["samples"] for version in client.versions("motion")[1:]] == [4]


def test_a_request_keeps_its_versions_through_a_swap(serve_workflow, client_of, monkeypatch):
    server = serve_workflow(train={"lora_rank": 0, "learning_rate": 1e-4})
    client, go_on, make = client_of(server), threading.Event(), Making._run_stage

    def make_after_a_pause(work, at, images):
        assert not (at and work.order.seed == 1) or go_on.wait(60)
        return make(work, at, images)

    before = client.video(client.create_video(POLICY, PROMPT, n=2, seed=1).id, wait=True)
    monkeypatch.setattr(Making, "_run_stage", make_after_a_pause)
    during = client.create_video(POLICY, PROMPT, n=2, seed=1)
    with training(server):
        client.pick(film(client, n=4).id, 0)
        wait_for(lambda: served(client) == {"still": 1, "motion": 1}, "the swap")
    go_on.set()
    assert client.video(during.id, wait=True).stage_versions == {"still": 0, "motion": 0}
    after = client.video(client.create_video(POLICY, PROMPT, n=2, seed=1).id, wait=True)
    old, same, new = (client.video_content(job.id, index=1) for job in (before, during, after))
    assert old == same != new
    assert client.versions("still")[1]["components"]["transformer"] == 1


@pytest.mark.long
def test_one_stage_goes_back_alone_and_the_workflow_as_a_whole(serve_workflow, client_of):
    server = serve_workflow()
    client = client_of(server, "grpc")
    with training(server):
        teach(client)
        first = client.status(POLICY)["version"]
        teach(client)
        reply = client_of(server).rollback(POLICY, stage="motion")
        assert (job := film(client, metadata={"capture": False})).policy_version == reply["version"]
        assert job.stage_versions == {"still": 2, "motion": 1}
        teach(client)
        assert [client.versions(name)[-1]["parent"] for name in STAGES] == [2, 1]
        assert client.rollback(POLICY, to=first)["version"] == first and served(client) == {
            "still": 1,
            "motion": 1,
        }
        teach(client)
        assert [client.versions(name)[-1]["parent"] for name in STAGES] == [1, 1]
    assert film(client, f"{POLICY}@0").stage_versions == {"still": 0, "motion": 0}
    assert client.reload(POLICY, first)["pinned"] and client.status("still")["version"] == 1
    assert client.rollback(POLICY, stage="still", to=0)["pinned"] and served(client) == {
        "still": 0,
        "motion": 1,
    }
    assert not client.resume(POLICY)["pinned"] and served(client) == {"still": 0, "motion": 4}
    with pytest.raises(LiveloopError, match="its stages are still, motion"):
        client.rollback(POLICY, stage="vae")


def test_a_restarted_replica_serves_the_same_versions(serve_workflow, client_of, tmp_path):
    server = serve_workflow()
    with training(server):
        teach(client := client_of(server))
    client.export_version("still", 1, tmp_path / "adapter")
    assert client.import_version("still", tmp_path / "adapter")["version"] == 2
    with pytest.raises(LiveloopError, match="name still or motion"):
        client.export_version(POLICY, 1, tmp_path / "nothing")
    server.close()
    client = client_of(serve_workflow())
    assert film(client).stage_versions == {"still": 2, "motion": 1}
    assert client.status("still")["components"]["vae"] == 0


def test_a_reward_function_sees_the_video_and_gets_extra_samples(serve_workflow, client_of):
    functions = {"red": {"call": "liveloop.image_rewards:redness"}}
    server = serve_workflow(rewards={"functions": functions, "group_size": 4}, train=BY_DEFAULT)
    client = client_of(server)
    with training(server):
        job = film(client)
        wait_for(lambda: served(client) == {"still": 1, "motion": 1}, "an update")
        status = settled(client)
    assert status["inferences"]["trained"] == status["graders"]["red"]["answers"] == 4
    red, green, blue = played(client.video_content(job.id)).mean((0, 1, 2)) / 255
    assert client.inference(job.id)["reward"] == pytest.approx(red - (green + blue) / 2, abs=1e-3)


def test_a_group_is_handed_over_once_however_often_the_trainer_dies(serve_workflow, client_of, redis):
    server = serve_workflow()
    client, lease = client_of(server), Lease(redis, POLICY)
    client.pick(film(client, n=4).id, 0)
    assert lease.acquire()
    for _ in range(3):
        relay = Relay(lease, POLICY, server.policy.config, {}, 4, server.policy.registry.store)
        wait_for(lambda relay=relay: relay.step() or relay._handed, "the hand-over")
    assert [redis.xlen(Keys(name).ready) for name in STAGES] == [1, 1]
    lease.give_up()
    with suppress(LeaseLost):
        relay.step()
    with training(server):
        assert settled(client)["inferences"]["trained"] == 4
    for name in STAGES:
        assert client.status(name)["inferences"] == {"logged": 4, "waiting": 0, "trained": 4, "dropped": {}}
        assert all(redis.ttl(key) > 0 for key in redis.keys(Keys(name).inference("*")))


def test_a_changed_pick_trains_every_stage_again(serve_workflow, client_of, store):
    server = serve_workflow(train={"batch_size": 4, "max_wait": "0s"})
    client = client_of(server)
    with training(server):
        job = teach(client)
        assert client.pick(job.id, 0).status == "accepted"
        wait_for(lambda: served(client) == {"still": 2, "motion": 2}, "the second update")
        settled(client)
    for name in (POLICY, *STAGES):
        assert client.status(name)["inferences"] == {"logged": 4, "waiting": 0, "trained": 4, "dropped": {}}
        assert [(row["prompt"], row["reward"]) for row in rows_in(store, name)] == [
            (PROMPT, 1),
            *[(PROMPT, 0)] * 3,
        ]
    assert [choice["reward"] for choice in client.inference(job.id)["choices"]] == [1, 0, 0, 0]


def test_a_workflow_that_is_behind_hands_over_the_newest_first(redis, store):
    lease = Lease(redis, POLICY)
    records = sorted((record() for _ in range(20)), key=lambda made: made.id)
    for made in records:
        made.workflow.stages.add(id=made.id, instance="still", outputs=made.outputs)
    Log(redis).append([(POLICY, item) for made in records for item in (made, reward(made, 1))])
    redis.set(Keys(POLICY).lease, lease.token)
    for _ in range(2):  # the second has taken over from the first
        relay = Relay(lease, POLICY, workflow_config(), {}, 2, store)
        wait_for(lambda relay=relay: relay.step() or relay._handed, "the hand-over")
    groups = [decode(ReadyGroup, fields[b"group"]) for _, fields in redis.xrange(Keys("still").ready)]
    assert [group.unit for group in groups] == [records[at].id for at in (18, 19, 16, 17, 0, 1, 2, 3)]


def test_an_answer_that_waits_for_company_is_not_cut_off_from_it_by_a_limited_users(redis, store):
    config, lease, stage = workflow_config(), Lease(redis, POLICY), Lease(redis, "still")
    records = [record() for _ in range(5)]
    for made in records:
        made.workflow.stages.add(id=made.id, instance="still", outputs=made.outputs)
    Log(redis).append([(POLICY, item) for made in records for item in (made, reward(made, 1))])
    redis.set(Keys(POLICY).lease, lease.token)
    redis.set(Keys("still").lease, stage.token)
    relay = Relay(lease, POLICY, config, {}, 1, store)
    queue = ReadyQueue(stage, config)
    wait_for(lambda: relay.step() or queue.length() == 4, "the hand-over")

    _, *flood = queue.groups(4)
    fates = [ChoiceFate(group.choices[0].inference_id, 0, "limited") for _, group in flood]
    queue.remove_groups(change := Change(), dict(flood), fates, None)
    stage.apply(change)
    for _ in range(2):
        relay.step()
    assert queue.length() == 2


def test_silence_is_no_reward_for_a_video_that_was_never_downloaded(serve_workflow, client_of):
    server = serve_workflow(**MISSING)
    ids = []
    for scheme in ("http", "grpc"):
        client = client_of(server, scheme)
        ids.append(film(client, n=3).id)
        client.video_content(ids[-1], index=1)
        client.reward(ids[-1], 1, index=2)
    assert after_the_window(server, *ids) == ["undelivered", 0, 1] * 2


def test_status_says_when_latents_go_before_they_are_used(serve_workflow, client_of, store):
    server = serve_workflow()
    client = client_of(server)
    client.pick(film(client, n=4).id, 0)
    store.delete_folder(f"{POLICY}/samples")
    with training(server):
        status = settled(client)
    assert status["inferences"]["dropped"] == {"evicted": 4} and "capture.disk_gib" in status["diagnosis"]


@pytest.mark.parametrize(
    ("kinds", "words"), [(("wan", "wan"), "must be the last"), (("ddpm", "flux"), "the first")]
)
def test_stages_that_do_not_fit_are_named(start_server, pipeline_of, kinds, words):
    stages = {name: table(pipeline_of(kind)) for name, kind in zip(STAGES, kinds, strict=True)}
    with pytest.raises(ConfigError, match=words):
        start_server(others=stages, kind="workflow", stages=list(STAGES))


def test_a_small_picture_is_enlarged_for_the_next_stage(start_server, pipeline_of, client_of):
    stages = {"still": table(pipeline_of("ddpm")), "motion": table(pipeline_of("wan"))}
    client = client_of(start_server(others=stages, kind="workflow", stages=list(STAGES)))
    assert played(client.video_content(film(client, size="32x16", guidance_scale=2).id)).shape == (
        5,
        16,
        32,
        3,
    )


def test_silent_videos_go_to_every_stage_once_and_a_deletion_reaches_them(serve_workflow, redis, store):
    config = serve_workflow(train={"max_wait": "1h"}).policy.config
    site = Site(redis)
    waves = [[record(user=f"user {wave} {at}") for at in range(8)] for wave in range(4)]
    for wave in waves:
        for made in wave:
            for name in STAGES:
                made.workflow.stages.add(id=made.id, instance=name, outputs=made.outputs)
        site.wave(wave, [1, None] * 4)
    with clock_ahead(site.ahead):
        for _ in range(2):  # the second has taken over from the first
            relay = Relay(site.lease, site.lease.instance, config, {}, 16, store)
            wait_for(lambda relay=relay: relay.step() or relay._handed, "the hand-over")

    def silent_in(stage):
        batches = Batches(Lease(redis, stage), stage, site.config, AnyScorer(), lambda _: True)
        batch = batches._fill(dict(batches._queue.groups(16)), [])
        batches.add_silence(batch)
        assert batch.size == 16 and {sample.reward for sample in batch.samples[16:]} == {0}
        return sorted(ids_of(batch.samples[16:]))

    passed_over = sorted(made.id for wave in waves[:3] for made in wave[1::2])
    assert [silent_in(stage) for stage in STAGES] == [passed_over] * 2
    stage = Withdrawal(redis, Registry(redis, store, "still"), passed_over[:1])
    stage.commit(lambda change: erase_copies(redis, config, stage, {passed_over[0]: 1}, change))
    assert silent_in("still") == passed_over[1:]
