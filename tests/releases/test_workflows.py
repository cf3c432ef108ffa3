"""A workflow's canary, which judges its stages together."""

import pytest

from liveloop_core.config import parse_config
from tests.diffusion.pipelines import training
from tests.diffusion.test_workflows import STAGES, film, served, settled
from tests.releases.bandit import actions
from tests.serving import POLICY
from tests.waiting import wait_for


def test_the_workflow_keeps_its_canary_and_hands_down_the_rest():
    stages = {name: {"kind": "diffusion", "model": "m"} for name in STAGES}
    release = {"mode": "canary", "holdback": {"share": 0.1}, "keep": 3, "off_policy": {}}
    config = parse_config(
        {"policies": stages | {"w": {"kind": "workflow", "stages": [*STAGES], "release": release}}}
    )
    stage, own = config.policies["still"].own_release, config.policies["w"].own_release
    assert (stage.mode, stage.holdback.share, stage.keep, bool(stage.off_policy)) == ("auto", 0, 3, True)
    assert (own.mode, own.holdback.share, own.off_policy) == ("canary", 0.1, None)


@pytest.mark.long
def test_a_rejection_takes_every_stage_back_to_what_has_earned_traffic(serve_workflow, client_of):
    server = serve_workflow(release={"mode": "canary", "keep": 1, "canary": {"share": 0.5, "min_units": 10}})
    client, registry = client_of(server), server.policy.registry

    def teach(latest):
        client.pick(film(client, f"{POLICY}@0", n=4).id, 2)
        assert [stage["latest_version"] for stage in settled(client)["stages"].values()] == [latest] * 2
        wait_for(
            lambda: set(registry.manifest(registry.release().head).stages.values()) == {latest}, "a number"
        )

    with training(server):
        teach(1)
        good = client.promote(POLICY, registry.release().head)["version"]
        teach(2)
    assert served(client) == dict.fromkeys(STAGES, 1) and client.status("still")["version"] == 2
    candidate = wait_for(lambda: server.policy.versions.split.candidate, "the canary")
    wait_for(lambda: 1 in server.policy.stages["still"].registry.release().lent[POLICY].versions, "the loan")

    def is_rejected():
        job = film(client)
        client.reward(job.id, job.policy_version == good)
        return ("rolled_back", "canary", candidate) in actions(server)

    wait_for(is_rejected, "the rollback", 120)
    wait_for(lambda: not registry.release().pinned, "the stages")
    assert [stage.registry.release().head for stage in server.policy.stages.values()] == [1, 1]
    assert client.rollback(POLICY, stage="motion")["version"] > good
    assert served(client) == {"still": 1, "motion": 0} and client.status(POLICY)["trial"] is None
    motion = server.policy.stages["motion"].registry
    wait_for(
        lambda: motion.release().lent[POLICY].versions == [0, 1], "the loan of what a rollback would need"
    )


@pytest.mark.long
def test_a_decline_takes_every_stage_back_with_no_setting(serve_workflow, client_of):
    server = serve_workflow()
    client = client_of(server)

    def judge():
        job = film(client)
        client.reward(job.id, job.policy_version == 0)
        return client.status(POLICY)["watch"]

    wait_for(lambda: judge()["trend"]["to"] == 1, "the base models' reward", 120)
    with training(server):
        client.pick(film(client, f"{POLICY}@0", n=4).id, 2)
        wait_for(lambda: all(served(client).values()), "new versions of the stages")
    wait_for(lambda: judge()["last_rollback"], "the rollback", 120)
    wait_for(lambda: not server.policy.registry.release().pinned, "the stages")
    assert [stage.registry.release().head for stage in server.policy.stages.values()] == [0, 0]
    wait_for(lambda: served(client) == dict.fromkeys(STAGES, 0), "the base models")
