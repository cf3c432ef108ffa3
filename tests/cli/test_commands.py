import json
import socket
import subprocess

import pytest

from liveloop_cli.main import main
from liveloop_cli.startup import claim_port
from liveloop_core.errors import ConfigError
from tests.loop.users import visit, wait_until_settled
from tests.ports import port_flags, reserved_port
from tests.processes import LIVELOOP, run, write_config
from tests.serving import POLICY, Api, publish
from tests.waiting import wait_for


@pytest.fixture
def config(tmp_path, folder):
    return write_config(tmp_path / "liveloop.toml", folder, train={"batch_size": 8})


def assert_refused(result, cause):
    assert result.returncode == 2
    assert cause in result.stderr and "Traceback" not in result.stderr


def test_check_prints_the_resolved_config_however_it_was_saved(config):
    resolved = json.loads(run("check", config).stdout)
    assert resolved["policies"][POLICY]["rewards"]["window"] == "1h"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert json.loads(run("check", config).stdout) == resolved


@pytest.mark.parametrize("command", ["check", "up", "serve", "train"])
def test_an_unknown_key_is_named(command, tmp_path, folder):
    config = write_config(tmp_path / "bad.toml", folder, train={"batchsize": 8})
    assert_refused(run(command, config, cwd=tmp_path), "did you mean 'batch_size'")


@pytest.mark.parametrize("command", ["up", "serve"])
def test_a_port_in_use_or_an_open_host_without_keys_is_refused(command, config, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(run(command, config, "--port", taken.getsockname()[1], cwd=tmp_path), "already in use")
    assert_refused(run(command, config, "--host", "0.0.0.0", cwd=tmp_path), "LIVELOOP_API_KEY")


def test_a_port_is_claimed_while_the_model_loads():
    with claim_port("127.0.0.1", 0) as first, pytest.raises(ConfigError, match="already in use"):
        claim_port(*first.getsockname())


def test_a_daemon_needs_a_redis(config, tmp_path):
    assert_refused(run("train", config, cwd=tmp_path), "--redis")
    assert_refused(run("train", config, "--redis", "localhost", cwd=tmp_path), "not a Redis URL")


@pytest.mark.long
def test_up_gives_up_on_a_model_that_does_not_exist(tmp_path):
    assert_refused(run("up", "--model", "./no/such/model", *port_flags(), cwd=tmp_path), "does not exist")
    assert not (tmp_path / ".liveloop" / "redis.url").exists()


@pytest.mark.long
def test_serve_and_train_share_only_redis_and_the_store(config, tmp_path, redis, shared_redis):
    port, shared = reserved_port(), [config, "--redis", shared_redis.url, "--store", tmp_path / "shared"]
    commands = [["serve", f"--port={port}", "--grpc-port=0", "--dir=a"], ["train", "--dir=b"]]
    daemons = [subprocess.Popen([*LIVELOOP, *command, *shared], cwd=tmp_path) for command in commands]
    api = Api(f"http://127.0.0.1:{port}")
    try:
        wait_for(api.is_ready, "the server", 180)
        visit(api, 8, 0)
        assert wait_until_settled(api)["version"] == 1
    finally:
        api.close()
        for daemon in daemons:
            daemon.terminate()
    assert [daemon.wait(60) for daemon in daemons] == [0, 0]


def test_the_admin_commands(server, probing_scorer, capsys):
    def shell(*arguments, status=0):
        assert main([*arguments, "--url", server.url]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    for _ in range(2):
        publish(server.policy, probing_scorer)
    assert shell("reload", POLICY, "1") == f"{POLICY}: version 1 (pinned) on 1 replica\n"
    assert json.loads(shell("resume", POLICY, "--json"))["version"] == 2
    assert "version 1 on" in shell("rollback", POLICY)
    assert "No trainer is running" in shell("status")
    assert json.loads(shell("status", POLICY, "--json"))["latest_version"] == 2
    assert [line.split()[:2] for line in shell("versions", POLICY).splitlines()[1:]] == [
        ["0", "-"],
        ["1", "0"],
        ["2", "1"],
    ]
    assert "@9 does not exist" in shell("reload", POLICY, "9", status=1)


def test_an_admin_command_says_when_no_server_answers(capsys):
    assert main(["status", "--url", f"http://127.0.0.1:{reserved_port()}"]) == 1
    assert "no answer from" in capsys.readouterr().err
