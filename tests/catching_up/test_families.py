"""Control policies, diffusion policies and workflows catch up too."""

import pytest

from liveloop import LiveloopError
from liveloop_core.privacy.subjects import EPISODE, Subject
from tests.catching_up.site import Site
from tests.diffusion.pipelines import build, table
from tests.diffusion.test_workflows import teach
from tests.formats.traffic import play, wait_until
from tests.serving import POLICY, refusal

ARM = {
    "kind": "control",
    "hidden_size": 8,
    "observation_space": {"type": "box", "shape": [3]},
    "action_space": {"type": "discrete", "n": 2},
    "train": {"batch_size": 16, "segment_length": 4, "critic_epochs": 2, "max_wait": "1h"},
}


def test_an_episode_is_unlearned_and_a_wider_network_takes_over(start_server, capsys, tmp_path):
    others = {"wide": ARM | {"hidden_size": 16}, "odd": ARM | {"action_space": {"type": "discrete", "n": 3}}}
    site = Site(start_server(others=others, **ARM), capsys, tmp_path)
    with site.client, site.trainer(POLICY, "wide"):
        for version in (1, 2, 3):
            play(site.server, [f"{version}-{at}" for at in range(4)], 4)
            wait_until(site.server, version=version)
        undone = [*site.lineage(2), *site.lineage(3)]
        reply = site.run("delete", POLICY, "--episode", "2-1", "--retrain")
        assert reply["withdrawn"] == [f"{POLICY}@2", f"{POLICY}@3"]
        assert reply["catch_ups"][0]["fates"] == {"trained": 7}
        gone = Subject(EPISODE, "2-1").digest
        assert [*site.lineage(4), *site.lineage(5)] == [own for own in undone if own.episode != gone]

        reply = site.run("learn", "wide", "--from", POLICY)
        assert (reply["fates"], reply["served"]) == ({"trained": 11}, True)
        assert "other observation or action spaces" in site.refusal("learn", "odd", "--from", POLICY)


@pytest.mark.long
def test_a_workflow_unlearns_in_each_stage_and_a_stage_can_be_copied(start_server, capsys, tmp_path):
    flux, wan = (build(kind, tmp_path / kind) for kind in ("flux", "wan"))
    train = {"batch_size": 4, "learning_rate": 1e-3, "lora_rank": 2}
    others = {"still": table(flux), "motion": table(wan), "copy": table(flux, train=train | {"lora_rank": 4})}
    server = start_server(others=others, kind="workflow", stages=["still", "motion"], train=train)
    site = Site(server, capsys, tmp_path)
    with site.client, site.trainer():
        for user in ("ann", "eve", "bob"):
            teach(site.client, user=user)
        tainted = site.release().version
        reply = site.run("delete", POLICY, "--user", "eve", "--retrain")
        assert {"still@2", "still@3", "motion@2", "motion@3", f"{POLICY}@{tainted}"} <= {*reply["withdrawn"]}
        assert [(own["fates"], own["version"]) for own in reply["catch_ups"]] == [({"trained": 4}, 4)] * 2
        assert {own["version"] for own in server.status()["stages"].values()} == {4}
        refusal(server.act("rollback", to=tainted), 404)

        assert site.run("learn", "copy", "--from", "still")["fates"] == {"trained": 8}
        assert "only that model made" in site.refusal("learn", "copy", "--from", "motion")
        assert "is a workflow" in site.refusal("learn", POLICY, "--from", "still")

        site.store.delete_folder("still/samples")
        site.store.delete_folder(f"{POLICY}/samples")
        with pytest.raises(LiveloopError, match="lose what 4 examples taught"):
            site.client.retrain(POLICY, user="ann")
