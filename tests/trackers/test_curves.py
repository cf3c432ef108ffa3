"""The trackers' real clients, fed from a real Redis."""

import getpass
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from liveloop_cli.main import main
from liveloop_core.log.events import add_event
from liveloop_core.log.queries import LogQueries
from liveloop_core.redis.connection import entry_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.version_pb2 import Base
from liveloop_trainer.daemon import _keep_training
from liveloop_trainer.trackers import feed
from liveloop_trainer.trackers.curves import figures_of
from tests.processes import is_running
from tests.trackers import reading
from tests.trackers.receivers import WandbServer
from tests.waiting import wait_for

SECRET = "a-key-that-must-stay-here"


class Site:
    def __init__(self, client, store, folder):
        self.client, self.store, self.folder = client, store, folder

    def update(self, policy, *versions):
        change = Change()
        for version in versions:
            reward = {"mean": version / 8, "low": version / 8 - 1, "high": version / 8 + 1, "count": 4}
            point = {"outcome": "published", "version": version, "kl": 0.25, "entropy": 1.5, "reward": reward}
            add_event(change, Keys(policy).history, point | {"reason": SECRET})
        apply(self.client, Keys(policy), [change])

    def expected(self, policy):
        entries = LogQueries(self.client, policy).events("history", 1000)
        curves = {
            "version": lambda version: version,
            "published": lambda _: 1,
            "kl": lambda _: 0.25,
            "entropy": lambda _: 1.5,
            "reward/mean": lambda version: version / 8,
            "reward/low": lambda version: version / 8 - 1,
            "reward/high": lambda version: version / 8 + 1,
            "reward/count": lambda _: 4,
        }
        return {
            name: [[at, entry_time_ms(own["id"]), value(own["version"])] for at, own in enumerate(entries, 1)]
            for name, value in curves.items()
        }

    def registry(self, policy):
        registry = Registry(self.client, self.store, policy)
        registry.open(Base(model="any"), [])
        return registry

    @contextmanager
    def trainer(self, tracker, *policies):
        with feed.reporting([tracker], self.client, self.folder) as trackers:
            for policy in policies:
                trackers.lead(self.registry(policy))
            yield trackers

    def read(self, tracker):
        """The curves of each policy, which must have one run."""
        folder = self.folder / tracker
        if tracker == "tensorboard":
            runs = reading.tensorboard(folder)
        else:
            command = [sys.executable, "-P", reading.__file__, tracker, folder]
            quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
            runs = json.loads(subprocess.check_output(command, env=os.environ | quiet))
        curves = {name.rpartition("-")[0]: run for name, run in runs.items()}
        assert len(curves) == len(runs)
        return curves

    def wait_for_step(self, step):
        def positions():
            return [re.findall(r"\d+", path.read_text())[:1] for path in self.folder.rglob("*.position")]

        wait_for(lambda: [str(step)] in positions(), f"step {step}", 120)


@pytest.fixture
def site(redis, store, tmp_path, monkeypatch):
    folder = tmp_path / "state"
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):  # where the clients look for an account
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (folder / "mlflow").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("LIVELOOP_ADMIN_KEY", SECRET)
    return Site(redis, store, folder)


def worker():
    children = filter(is_running, psutil.Process().children())
    (found,) = (own for own in children if "liveloop_trainer.trackers.worker" in own.cmdline())
    return found


def of_this_machine():
    """What the clients would gather. The tests run in a checkout, whose path stands for its code."""
    return [SECRET, socket.gethostname(), sys.executable, os.getcwd(), "trackers.worker", "worker.py"]


@pytest.mark.parametrize("tracker", ["tensorboard", "mlflow", "wandb"])
@pytest.mark.parametrize("restarts", ["lease", pytest.param("process", marks=pytest.mark.long)])
def test_each_policys_curves_go_on_in_the_same_run(site, tracker, restarts, monkeypatch):
    """Either way the run is closed and looked for again. A new process imports its client anew."""
    monkeypatch.setattr(feed, "_POINTS_PER_REQUEST", 3)
    site.update("chat", 1, 2, 3, 4)  # from before the tracker was named
    with site.trainer(tracker, "chat", "pole") as trackers:
        site.update("pole", 1, 2)
        if restarts == "lease":
            site.wait_for_step(4)
            trackers.lead(site.registry("chat"))
            site.update("chat", 5, 6)
    if restarts == "process":
        site.update("chat", 5)
        with site.trainer(tracker, "chat"):
            site.update("chat", 6)
    assert site.read(tracker) == {"chat": site.expected("chat"), "pole": site.expected("pole")}
    # W&B's own logs stay on the machine.
    files = (path for path in site.folder.rglob("*") if path.is_file() and path.suffix != ".log")
    kept = b"".join(path.read_bytes() for path in files)
    assert [text for text in of_this_machine() if len(text) > 5 and text.encode() in kept] == []
    assert f"user_id: {getpass.getuser()}".encode() not in kept


@pytest.mark.long
def test_online_wandb_is_sent_what_its_server_lacks_and_nothing_of_the_machine(site, monkeypatch):
    with closing(WandbServer()) as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        for versions in ([1, 2], [3]):
            site.update("chat", *versions)
            with site.trainer("wandb", "chat"):
                pass
    sent = [[row["_step"], round(row["_timestamp"] * 1000), row["reward/mean"]] for row in server.history]
    assert (sent, len(server.run_ids)) == (site.expected("chat")["reward/mean"], 1)
    assert [text for text in of_this_machine() if len(text) > 5 and text.encode() in server.everything] == []
    paths = {path.rpartition("/")[2] for path, _ in server.requests}
    assert paths <= {"graphql", "file_stream", "config.yaml", "wandb-summary.json"}


def test_a_tracker_that_fails_or_dies_catches_up_and_one_that_hangs_is_ended(site, caplog, monkeypatch):
    site.folder.mkdir()
    obstacle = site.folder / "tensorboard"
    obstacle.touch()
    site.update("chat", 1, 2)
    with caplog.at_level(logging.INFO), site.trainer("tensorboard", "chat"):
        wait_for(lambda: "the curves of chat wait for tensorboard" in caplog.text, "a warning")
        assert str(obstacle) in caplog.text
        obstacle.unlink()
        site.wait_for_step(2)
        assert SECRET not in str(worker().environ())
        worker().kill()
        site.update("chat", 3)
        site.wait_for_step(3)
        hung = worker()
        hung.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(feed, "CLOSE_SECONDS", 0.05)
    wait_for(lambda: not is_running(hung), "the worker's end")
    assert "its client ended with status -9" in caplog.text
    assert site.read("tensorboard") == {"chat": site.expected("chat")}


def test_a_trainer_that_gets_its_lease_back_skips_what_another_has_sent(site):
    site.update("chat", 1)
    with site.trainer("tensorboard", "chat") as first:
        site.wait_for_step(1)
        first.stand_by("chat")
        with site.trainer("tensorboard", "chat"):
            wait_for(lambda: len(list(site.folder.rglob("events.*"))) == 2, "the second trainer's file")
            site.update("chat", 2)
        first.lead(site.registry("chat"))
        wait_for(lambda: len(list(site.folder.rglob("events.*"))) == 3, "the first trainer's new file")
        site.update("chat", 3)
    # TensorBoard reads files that were begun in the same second in the order of their processes' ids.
    curves = site.read("tensorboard")["chat"]
    assert {name: sorted(points) for name, points in curves.items()} == site.expected("chat")


def test_a_trainer_that_cannot_get_to_its_lease_stops_sending(site):
    registry = site.registry("chat")
    trackers = feed.Trackers()
    trackers.lead(registry)
    stop = threading.Event()

    def fail(*_):
        stop.set()
        raise OSError("the store is gone")

    registry.open = fail
    _keep_training(SimpleNamespace(registry=registry, base=None, components=[]), site.client, trackers, stop)
    assert not trackers.terms


def test_an_update_without_a_version_stays_at_its_parent_and_has_no_gaps_filled_in():
    reward = {"mean": 1.0, "low": None, "high": None, "count": 4}
    point = {
        "outcome": "no_signal",
        "version": None,
        "parent": 7,
        "kl": None,
        "reward": reward,
        "return": None,
    }
    assert figures_of(point) == {"version": 7, "published": 0, "reward/mean": 1.0, "reward/count": 4}
    assert figures_of({"kind": "something else", "version": 7}) == {}


@pytest.mark.parametrize("command", ["check", "train", "up"])
@pytest.mark.parametrize("by_flag", [False, True], ids=["config", "flag"])
def test_a_missing_client_is_refused_at_the_start(command, by_flag, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # a daemon would take over the test's
    config = tmp_path / "liveloop.toml"
    policy = '[policies.a]\nkind = "language"\nmodel = "some/model"'
    config.write_text(policy if by_flag else f'report_to = ["mlflow"]\n{policy}')
    assert main([command, str(config), *(["--report-to", "mlflow"] if by_flag else [])]) == 2
    assert "install liveloop[mlflow]" in capsys.readouterr().err
    assert not (tmp_path / ".liveloop").exists()
