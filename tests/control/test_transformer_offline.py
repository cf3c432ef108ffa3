"""Offline training: its two sources, and the way from them to live traffic through a real server."""

import json
import sys
import threading
from contextlib import contextmanager
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv

from liveloop import Client
from liveloop.gym import drive
from liveloop_core.config import load_config, parse_config
from liveloop_core.errors import ConfigError
from liveloop_core.formats import encode
from liveloop_core.redis.keys import Keys
from liveloop_policies.control.hindsight.logged_episodes import relabelled_episodes
from liveloop_policies.control.hindsight.minari_episodes import minari_episodes
from liveloop_policies.control.scorer import ControlScorer
from liveloop_proto.v1.record_pb2 import RecordBatch
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.daemon import run_trainer
from liveloop_trainer.sources import OfflineSource
from liveloop_trainer.steps.logged_episodes import whole_episodes
from tests.control.arena import BOX
from tests.control.stepping import SPACES, again, episode, singly
from tests.control.transformer_rig import Rig, tiny
from tests.serving import POLICY, ok
from tests.waiting import wait_for

MIXED = {"type": "dict", "spaces": {"a": {"type": "discrete", "n": 4}, "b": BOX}}
CHOICES = Discrete(3)


def write_dataset(folder, action_space=CHOICES, **changes):
    minari = pytest.importorskip("minari")
    observations = {"a": np.array([3, 0, 1]), "b": np.arange(9, dtype=np.float32).reshape(3, 3)}
    fields = {"observations": observations, "actions": np.array([2, 1]), "rewards": [1.0, 2.0], "infos": {}}
    fields |= {"terminations": [False, True], "truncations": [False, False]}
    folder.mkdir(exist_ok=True)
    storage = minari.dataset.minari_storage.MinariStorage.new(
        folder / "data", Dict({"a": Discrete(4), "b": Box(-9, 9, (3,))}), action_space
    )
    storage.update_metadata({"dataset_id": "tiny-v0", "minari_version": minari.__version__})
    storage.update_episodes([minari.data_collector.EpisodeBuffer(**fields | own) for own in ({}, changes)])
    return folder


def read(folder):
    return list(minari_episodes(folder, ControlScorer(tiny(observation=MIXED))))


def test_a_minari_dataset_comes_back_as_it_was_written(tmp_path):
    first, second = read(write_dataset(tmp_path, rewards=[0.0, -1.0]))
    assert first.rows["observation"].tolist() == [[3, 0, 1, 2], [0, 3, 4, 5], [1, 6, 7, 8]]
    assert first.rows["action"][:-1, 0].tolist() == [2, 1]
    assert [each.rows["target_return"].tolist() for each in (first, second)] == [[3, 2, 0], [-1, -1, 0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_space": Discrete(5)}, r"its action_space is Discrete\(5\)"),
        ({"actions": np.array([3, 0])}, "actions of episode 1 are outside their space"),
        ({"actions": np.array([1])}, r"actions of episode 1 are shaped \(1,\)"),
        ({"rewards": [np.nan, 0.0]}, "episode 1 holds a number that is not finite"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        read(write_dataset(tmp_path, **changes))


def test_a_damaged_dataset_is_refused(tmp_path, monkeypatch):
    data = write_dataset(tmp_path) / "data"
    (data / "main_data.hdf5").write_text("nonsense")
    with pytest.raises(ConfigError, match="it is damaged"):
        read(tmp_path)
    (data / "metadata.json").write_text(json.dumps({"env_spec": "{}"}))
    with pytest.raises(ConfigError, match="must give observation_space"):
        read(tmp_path)
    with pytest.raises(ConfigError, match="no such dataset"):
        read(tmp_path / "absent")
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ConfigError, match=r"install liveloop\[all\].*minari"):
        read(tmp_path)


def test_a_dataset_is_found_beside_the_config(tmp_path):
    lines = ['kind = "control"', 'env = "CartPole-v1"', 'network = "decision_transformer"']
    (tmp_path / "a.toml").write_text("\n".join(["[policies.p]", *lines, 'train.offline.minari = "logs"']))
    assert load_config(tmp_path / "a.toml").policies["p"].train.offline.minari == str(tmp_path / "logs")


def test_offline_training_goes_on_after_a_restart_without_its_source(tmp_path):
    config = tiny(
        observation=MIXED, train={"offline": {"minari": str(write_dataset(tmp_path)), "updates": 2}}
    )
    rig, restarted = Rig(config), Rig(config)
    rig.publish(OfflineSource(rig.learner, None).learn(Batch({}), None))
    (tmp_path / "data" / "metadata.json").unlink()
    offline = OfflineSource(restarted.learner, None)
    assert "no such dataset" in offline.learn(Batch({}), None).report["reason"]
    restarted.learner.restore(rig.learner.weights, rig.learner.optimizer_state())
    assert restarted.scorer.recipe.has_offline_work
    assert restarted.publish(offline.learn(Batch({}), None)).report["offline"]["updates_done"] == 2
    assert not restarted.scorer.recipe.has_offline_work


def test_logged_episodes_are_whole_and_count_a_retried_step_once(redis):
    whole, retried = episode("whole", 3, task="hard"), episode("retried", 2)
    rows = [
        *whole[::-1],
        *retried[:2],
        again(retried[1], action=[1]),
        retried[2],
        *episode("open", 2, end=None),
    ]
    for record in singly([*rows, *episode("greedy", 2, deterministic=True)]):
        redis.xadd(Keys("other").records, {"batch": encode(RecordBatch(records=[record]))})
    scorer = ControlScorer(tiny(SPACES["action_space"], SPACES["observation_space"]))
    found = list(relabelled_episodes(whole_episodes(redis, "other"), scorer))
    assert [(each.task, each.total) for each in found] == [("hard", 6), ("default", 3)]
    assert not found[1].rows["action"].any()
    with pytest.raises(ConfigError, match="its spaces differ: observation"):
        list(relabelled_episodes(whole_episodes(redis, "other"), ControlScorer(tiny())))


def test_from_another_policys_logs_to_its_own_traffic(start_server, redis, store):
    teacher = {"kind": "control", "env": "CartPole-v1", "network": "lstm"}
    train = {"batch_size": 64, "minibatches": 2, "windows": 8, "max_wait": "100ms"}
    train["offline"] = {"policy": "teacher", "updates": 3, "min_episodes": 4}
    settings = teacher | {"network": "decision_transformer", "hidden_size": 16, "train": train}
    server = start_server(others={"teacher": teacher}, **settings)
    envs = SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 4)

    @contextmanager
    def trainer():
        arguments = (parse_config({"policies": {POLICY: settings}}), redis, store, stop := threading.Event())
        (thread := threading.Thread(target=run_trainer, args=arguments)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    with Client(str(server.http.base_url)) as client:
        with trainer():
            wait_for(lambda: "it has 0 finished episodes" in server.status()["diagnosis"], "the complaint")
        list(drive(client, "teacher", envs, steps=120, seed=0, pace=False))
        with trainer():
            wait_for(lambda: server.status()["version"] == 3, "offline training")
            wait_for(lambda: "Trained offline on" in server.status()["diagnosis"], "its diagnosis")
            assert server.status()["inferences"]["logged"] == 0
        with trainer():
            list(drive(client, POLICY, envs, steps=160, seed=1, target_return=50.0, pace=False))
            wait_for(
                lambda: (books := server.status()["inferences"])["trained"] and not books["waiting"],
                "the end",
            )
    reports = [v["report"] for v in ok(server.http.get(f"/admin/policies/{POLICY}/versions"))["versions"]]
    reports = sorted(filter(None, reports), key=lambda report: report["version"])
    assert [r["offline"]["updates_done"] for r in reports if "offline" in r] == [1, 2, 3]
    assert reports[-1]["parity_error"] < 1e-5
    assert (
        reports[-1]["replay"]["steps"]
        == reports[0]["offline"]["steps"] + server.status()["inferences"]["trained"]
    )
