"""`up` chooses its Redis's port while the daemons' own are still claimed."""

import threading

import pytest

from liveloop_cli import startup, up
from liveloop_cli.embedded_redis import free_port
from liveloop_cli.main import _parser
from liveloop_core.errors import ConfigError


def test_redis_cannot_be_given_a_port_that_a_daemon_is_about_to_listen_on(tmp_path, folder, monkeypatch):
    claimed, claim_port = [], startup.claim_port

    def claim_and_note(*arguments):
        claim = claim_port(*arguments)
        claimed.append(claim.getsockname()[1])
        return claim

    def choose_a_port(_):
        assert len(claimed) == 3
        for port in claimed:
            with pytest.raises(OSError, match="in use"):
                free_port(port)
        raise ConfigError("far enough")

    monkeypatch.delenv("LIVELOOP_REDIS_URL", raising=False)
    monkeypatch.setattr(startup, "Stop", threading.Event)  # it would take over this process's signals
    monkeypatch.setattr(startup, "claim_port", claim_and_note)
    monkeypatch.setattr(up, "EmbeddedRedis", choose_a_port)
    ports = ["--port=0", "--grpc-port=0", "--metrics-port=0"]
    with pytest.raises(ConfigError, match="far enough"):
        up.up(_parser().parse_args(["up", f"--model={folder}", f"--dir={tmp_path}", *ports]))
