"""`liveloop learn` for control policies, through a server and a trainer."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from liveloop_core.privacy.subjects import EPISODE, Subject
from tests.catching_up.site import Site
from tests.demonstrations.teachers import signs, write_dataset
from tests.serving import POLICY, ok

ARM = {
    "kind": "control",
    "hidden_size": 8,
    "observation_space": {"type": "box", "shape": [3]},
    "action_space": {"type": "discrete", "n": 2},
    "train": {"batch_size": 24, "segment_length": 4, "critic_epochs": 2, "max_wait": "1h"},
}
SIDES = [[99.8, 100, 100], [100.2, 100, 100]]


def choices(site, policy):
    steps = [{"observation": own, "deterministic": True} for own in SIDES]
    return [step.action for step in site.client.act(policy, steps, capture=False).steps]


def test_a_dataset_is_imitated_counts_once_and_is_unlearned(start_server, capsys, tmp_path, monkeypatch):
    site = Site(start_server(others={"gru": ARM | {"network": "gru"}}, **ARM), capsys, tmp_path)
    dataset = write_dataset(tmp_path / "made" / "up-v0", signs())
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with site.client, site.trainer():
        reply = site.run("learn", POLICY, "made/up-v0")
        assert (reply["examples"], reply["version"], reply["served"]) == (5, 1, True)
        assert "60 steps of 5 episodes" in site.errors
        assert "100% of its choices are the demonstrator's" in site.errors
        assert choices(site, POLICY) == [0, 1]
        assert site.run("learn", POLICY, dataset / "data" / "main_data.hdf5")["examples"] == 0

        gone, *others = (row.record.context.episode_id for row in site.rows())
        reply = site.run("delete", POLICY, "--episode", gone, "--retrain")
        assert (reply["withdrawn"], reply["catch_ups"][0]["fates"]) == ([f"{POLICY}@1"], {"trained": 4})
        assert {own.episode for own in site.lineage(2)} == {Subject(EPISODE, own).digest for own in others}
        assert choices(site, POLICY) == [0, 1]
        assert "deleted" in str(site.run("learn", POLICY, dataset)["left_out"])

        assert site.run("learn", "gru", "--from", POLICY)["fates"] == {"trained": 4}
        assert choices(site, "gru") == [0, 1]
        assert not site.store.names(f"{POLICY}/imports")


def test_a_bad_episode_at_the_end_leaves_nothing_behind(start_server, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("liveloop_server.learning.starting._ROWS_PER_PART", 1)
    site = Site(start_server(**ARM), capsys, tmp_path)
    episodes = list(signs())
    episodes[-1][0][7, 1] = np.nan
    with site.client:
        refusal = site.refusal("learn", POLICY, write_dataset(tmp_path / "broken", episodes))
        assert "episode 4 holds a number that is not finite" in refusal
        assert "observation of step 7" in refusal
        assert "nor the folder of a Minari dataset" in site.refusal("learn", POLICY, tmp_path)
        assert "minari download" in site.refusal("learn", POLICY, "made/absent-v0")
    assert not site.store.names(f"{POLICY}/imports")
    assert site.release().latest == 0


@pytest.mark.long
def test_sac_keeps_a_dataset_and_acts_like_it(start_server, capsys, tmp_path):
    torque = {"type": "box", "shape": [1], "low": -2, "high": 2}
    site = Site(
        start_server(**ARM | {"action_space": torque, "train": {"algorithm": "sac"}}), capsys, tmp_path
    )
    episodes = [(seen, np.float32(3 * done - 1.5)[:, None]) for seen, done in signs()]
    with site.client, site.trainer():
        reply = site.run(
            "learn", POLICY, write_dataset(tmp_path / "set", episodes, action_space=Box(-2, 2, (1,)))
        )
        assert (reply["fates"], reply["served"]) == ({"trained": 5}, True)
        assert site.server.versions()[1]["report"]["copied_steps"] == 5 * 13
        assert np.allclose(choices(site, POLICY), [[-1.5], [1.5]], atol=0.4)


@pytest.mark.long
def test_overrides_teach_from_the_traffic_and_from_its_exported_log(start_server, capsys, tmp_path):
    site = Site(start_server(others={"pupil": ARM}, **ARM), capsys, tmp_path)
    with site.client, site.trainer():
        for number in range(13):
            steps = [{"episode_id": name, "step": number, "terminated": number == 12} for name in "abcdef"]
            for at, step in enumerate(steps):
                step |= {"observation": SIDES[(at + number) % 2], "user": "ann"}
                if number:  # an operator's, but in the last episode
                    step |= {"executed_action": (at + number - 1 + (at == 5)) % 2, "fallback": at == 5}
            assert not any(own.error for own in site.client.act(POLICY, steps).steps)
        site.server.wait_for_version(1)
        assert site.server.versions()[1]["report"]["kl"] > 0  # though every reward was 0

        (log,) = site.run("log", POLICY, tmp_path / "log.parquet")["files"]
        assert site.run("learn", "pupil", log)["fates"] == {"trained": 6}
        assert "100% of its choices" in site.errors
        assert choices(site, "pupil") == [0, 1]
        assert {row.record.context.user for row in site.rows("pupil")} == {"ann"}


@pytest.mark.long
def test_a_bandit_learns_from_the_rewards_in_another_ones_archive(start_server, capsys, tmp_path):
    shelf = {"kind": "control", "observation_space": ARM["observation_space"], "candidates": {"features": 1}}
    shelf["train"] = {"batch_size": 200, "max_wait": "1h"}
    others = {"copy": shelf | {"hidden_size": 8}, "filed": shelf | {"hidden_size": 16}}
    site = Site(start_server(others=others, **shelf), capsys, tmp_path)
    offers = [{"observation": [0, 0, 0], "candidates": [[-1], [1]]}] * 200
    with site.client, site.trainer():
        shown = site.client.act(POLICY, offers).steps
        ok(site.server.http.post("/v1/rewards", json=[{"id": own.id, "value": own.action} for own in shown]))
        site.server.wait_for_version(1)
        assert len(site.rows()) == 200
        assert site.run("learn", "copy", "--from", POLICY)["fates"] == {"trained": 200}
        folder = tmp_path / site.store.location / POLICY / "archive"
        assert site.run("learn", "filed", folder)["fates"] == {"trained": 200}
        for policy in others:
            assert sum(own.action for own in site.client.act(policy, offers, capture=False).steps) > 130
