"""What a daemon writes, whoever writes it."""

import json
import os
import re
import subprocess
import sys

import pytest

from liveloop_core import redaction
from liveloop_core.graders.grades import Failure
from liveloop_core.redaction import conceal, redact
from liveloop_core.versions.replicas import Replica, Replicas
from tests.processes import run, write_config

SECRETS = {
    "LIVELOOP_API_KEY": "secret-of-callers",
    "LIVELOOP_ADMIN_KEY": "secret-of-callers-and-admins",
    "LIVELOOP_REWARD_KEY": "secret-of-rewards",
    "LIVELOOP_REDIS_URL": "redis://:secret%2Fof-redis@127.0.0.1:1",
    "JUDGE_KEY": "secret-of-the-judge",
    "HOOK": "https://hooks.example/services/secret-of-the-webhook",
}
CONFIG = """
[policies.tiny]
kind = "language"
model = "never/loaded"
release.webhook_env = "HOOK"
rewards.judges.kind = { url = "http://127.0.0.1:1", model = "any", rubric = "kind", key_env = "JUDGE_KEY" }
"""
# `liveloop serve`, with a server that tells all that it knows in every way, and then crashes.
CARELESS_SERVER = r"""
import logging, os, sys, threading, warnings
from liveloop_cli import daemons, main, startup

def serve(arguments):
    startup.read_config(arguments), startup.redis_url(arguments)
    known = " ".join(value for value in os.environ.values() if "secret" in value and "of-" in value)
    known += " secret/of-redis /services/secret-of-the-webhook"
    forged = '\n12:00:00 serve: forged\r\x1b[2J\u2028{"message": "forged"}\udc80'
    logging.getLogger("liveloop_server").warning("logged %s%s", known, forged)
    print("printed", known, file=sys.stderr)
    warnings.warn("warned " + known + forged)
    def fail():
        raise RuntimeError(known + forged) from ValueError(known)
    (thread := threading.Thread(target=fail)).start()
    thread.join()
    fail()

daemons.serve = serve
sys.exit(main.main())
"""


def careless_log(tmp_path, log_format):
    (config := tmp_path / "liveloop.toml").write_text(CONFIG)
    command = [sys.executable, "-c", CARELESS_SERVER, "serve", config, "--log-format", log_format]
    result = subprocess.run(command, env=os.environ | SECRETS, capture_output=True, text=True)
    assert result.returncode == 1
    assert "secret" not in result.stderr and "admins" not in result.stderr
    return result.stderr.splitlines()


def test_a_text_log_holds_no_secret_and_no_forged_line(tmp_path):
    lines = careless_log(tmp_path, "text")
    entries = [line for line in lines if not line.startswith("    ")]
    assert len(entries) == 5 and all(map(str.isprintable, lines))
    assert re.fullmatch(r"\d\d:\d\d:\d\d serve: logged .*\*\*\*\\n12:00:00 serve: forged.*", entries[0])
    assert sum(line.startswith("    RuntimeError: ") for line in lines) == 2


def test_a_json_log_is_one_object_a_line(tmp_path):
    entries = list(map(json.loads, careless_log(tmp_path, "json")))
    assert [entry["level"] for entry in entries] == ["warning", "info", "warning", "error", "critical"]
    assert entries[0].keys() == {"time", "level", "process", "logger", "message"}
    assert "\n12:00:00 serve: forged" in entries[0]["message"]
    assert "ValueError: " in entries[-1]["traceback"]


def test_a_refused_store_is_named_without_its_password(tmp_path, shared_redis):
    config = write_config(tmp_path / "liveloop.toml", "never/loaded")
    store = "nosuch://me:hidden/word@127.0.0.1/weights?token=hidden-too"
    result = run("train", config, "--redis", shared_redis.url, "--store", store, "--log-format=json")
    entry = json.loads(result.stderr.splitlines()[-1])
    assert (result.returncode, entry["level"]) == (2, "error")
    assert "'nosuch://***@127.0.0.1/weights?token=***'" in entry["message"]


def test_a_stored_report_holds_no_secret(redis, monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", [])
    conceal(secret := "secret-of-the-judge")
    assert Failure("x" * 290 + secret).reason.endswith("x***")  # masked before it is cut short
    (replicas := Replicas(redis, "tiny")).beat(Replica("one", 0, 1, f"the store refuses {secret}"))
    assert replicas.live()[0].error == "the store refuses ***"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("no s3://id:p@ss@bucket/a, me@home", "no s3://***@bucket/a, me@home"),
        ("https://a/b?x=1&X-Amz-Signature=abc&y=2 fails", "https://a/b?x=1&X-Amz-Signature=***&y=2 fails"),
        ("http://127.0.0.1:8000/v1/models/tiny@3", "http://127.0.0.1:8000/v1/models/tiny@3"),
    ],
)
def test_a_url_s_credentials_are_masked_even_if_unknown(text, masked):
    assert redact(text) == masked
