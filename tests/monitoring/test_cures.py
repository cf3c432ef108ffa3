"""Every trouble has a cure, and every cure works as it is shown."""

import os
import re
import shlex
import subprocess
import tomllib
from collections import Counter
from dataclasses import replace

import pytest

from liveloop_cli import startup
from liveloop_cli.launch import describe_launch
from liveloop_cli.main import _parser
from liveloop_cli.sharing import SERVER_ADDRESS
from liveloop_core.config import load_config
from liveloop_core.log.ledger import Books
from liveloop_core.monitoring.settings import dotted, spell_key, spell_value
from liveloop_core.units import now_ms
from liveloop_core.versions.replicas import Replica
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.monitoring.cures import advice_on_fates
from liveloop_server.monitoring.diagnosis import diagnose
from liveloop_server.monitoring.evidence import Evidence
from tests.ports import reserved_port
from tests.processes import LIVELOOP, write_config
from tests.releases.bandit import BANDIT
from tests.serving import POLICY, Api
from tests.waiting import wait_for

PICTURES = {"kind": "diffusion", "model": "org/m"}
FAMILIES = {
    "language": {"p": {"kind": "language", "model": "org/m"}},
    "control": {"p": BANDIT},
    "diffusion": {"p": PICTURES | {"explore": {"share": 0.1}}},
    "workflow": {"p": {"kind": "workflow", "stages": ["a", "b"]}, "a": PICTURES, "b": PICTURES},
}
REMEDY = re.compile(
    r"`liveloop |`[a-z_.]+ = |[:.,;] (so |or )?(check|send|post|raise|reward|use|give|leave|count|vary|mend|"
    r"sample|ask|have them|start)\b",
    re.IGNORECASE,
)
PARSER = _parser()


def parse(command):
    program, *words = shlex.split(command)
    assert program == "liveloop"
    return PARSER.parse_args(words)


def evidence_for(command, port=8123, **changes):
    arguments = parse(command)
    config = startup.read_config(arguments)
    launch = describe_launch(arguments, config, port)
    books = Books(Counter(logged=100))
    found = {
        name: Evidence(own, books, books, Release(), [], True, None, None, policy=name, launch=launch)
        for name, own in config.policies.items()
    }
    return replace(
        next(iter(found.values())), stages={name: found[name] for name in list(found)[1:]}, **changes
    )


def write(path, policies):
    lines = (f"{spell_key(key)} = {spell_value(value)}" for key, value in dotted({"policies": policies}))
    path.write_text("\n".join(lines))
    return path


def troubles(evidence):
    """Each as the settings that it takes, and what the evidence then is."""

    def counted(**counts):
        books = Books(Counter({"logged": 100} | {name.replace("__", ":"): n for name, n in counts.items()}))
        return {"books": books, "recent": books}

    def no_signal(low, high):
        return {"last_update": {"outcome": "no_signal", "reward_min": low, "reward_max": high}}

    failure = {"outcome": "failed", "reason": "bad; `liveloop rollback` goes back", "time_ms": now_ms()}
    trial = {"phase": "canary", "candidate": 2, "share": 0.1, "waiting": 9, "timeout_ms": 0}
    canary = {"release": {"mode": "canary", "canary": {"timeout": "1h"}}}
    for fate in [*advice_on_fates(evidence), "limited", "outrun", "rejected"]:
        yield {}, counted(**{f"dropped__{fate}": 90})
    yield {}, counted(dropped__stale=90) | {"release": Release(version=1, head=4)}
    yield {}, counted(rewards__too_late=9)
    yield {}, counted(rewards__orphan=9)
    yield {}, counted(repeated_seed=90)
    yield {}, counted(ready=100_000)
    yield {}, no_signal(0, 1)
    yield {}, {"log_trouble": "OOM"}
    yield {}, {"trainer_is_running": False}
    yield {}, {"last_update": failure}
    yield {}, {"last_update": {"outcome": "rejected", "reason": "too far"}}
    yield {}, {"audit": {"passed": False, "parity_error": 0.3}}
    yield {}, {"release": Release(paused=True)}
    yield {}, {"release": Release(pinned=True)}
    yield {}, {"release": Release(version=2, history=[1]), "replicas": [Replica("r", 1, 2, "bad")]}
    yield {}, {"watch": {"last_rollback": None, "comparison": None, "rests_for": 9}}
    yield {"rewards": {"missing": 0}}, {} if not evidence.is_control else counted(dropped__no_signal=90)
    yield {"rewards": {"missing": 0}}, no_signal(0, 0)
    yield {"rewards": {"missing": 0}}, no_signal(1, 1)
    yield {"rewards": {"weights": {"quality": 1}}}, counted(dropped__no_reward=90)
    yield canary, {"trial": trial | {"eta_seconds": None}}
    yield canary, {"trial": trial | {"eta_seconds": 99}}
    if not evidence.stages:
        yield {"release": {"mode": "manual"}}, {"release": Release(head=3)}
        yield {"train": {"learning_rate": 0}}, {}


def merged(table, more):
    both = {key: merged(table[key], own) for key, own in more.items() if isinstance(table.get(key), dict)}
    return table | more | both


@pytest.mark.parametrize("family", FAMILIES)
def test_every_trouble_has_a_cure_whose_commands_parse_and_whose_settings_load(family, tmp_path):
    path = tmp_path / "my config.toml"
    serve = shlex.join(["liveloop", "serve", str(path), f"--dir={tmp_path}", "--redis=redis://127.0.0.1:1"])
    write(path, FAMILIES[family])
    seen = Counter()
    for settings, changes in troubles(evidence_for(serve)):
        policies = merged(FAMILIES[family], {"p": settings})
        write(path, policies)
        text = diagnose(evidence_for(serve, **changes))
        assert REMEDY.search(text), text
        for quoted in text.split("`")[1::2]:
            if quoted.startswith("liveloop train"):
                assert parse(quoted).config == path
            elif quoted.startswith("liveloop"):
                arguments = parse(quoted)
                assert (arguments.policy, arguments.url) == ("p", "http://127.0.0.1:8123")
                seen["commands"] += 1
            elif " = " in quoted:
                load_config(write(path, merged(policies, {"p": tomllib.loads(quoted)})))
                assert str(path) in text
                seen["settings"] += 1
    assert min(seen["commands"], seen["settings"]) >= 8


def test_with_a_model_and_flags_the_cures_hold_in_any_folder(tmp_path, monkeypatch):
    (tmp_path / "Qwen2.5 small").mkdir()
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    monkeypatch.chdir(tmp_path)
    serve = "liveloop serve 'Qwen2.5 small' --max-model-len 512 --chat-template chat.jinja --store kept"
    evidence = evidence_for(f"{serve} --redis redis://127.0.0.1:1", port=8000)
    monkeypatch.chdir(tmp_path / "Qwen2.5 small")

    train = parse(diagnose(replace(evidence, trainer_is_running=False)).split("`")[1])
    ((name, config),) = startup.read_config(train).policies.items()
    assert (name, config) == (evidence.policy, evidence.config.model_copy(update={"aliases": config.aliases}))
    assert (train.dir, train.store) == (tmp_path / ".liveloop", str(tmp_path / "kept"))
    assert train.redis == "redis://127.0.0.1:1"

    assert f"`liveloop resume {name}`" in diagnose(replace(evidence, release=Release(paused=True)))
    rejected = replace(evidence, last_update={"outcome": "rejected", "reason": "too far"})
    line, *beginning = diagnose(rejected).split("`")[1::2]
    (tmp_path / "new.toml").write_text("\n".join([*beginning, line]))
    cured = load_config(tmp_path / "new.toml").policies[name]
    assert cured.train.learning_rate == pytest.approx(evidence.config.train.learning_rate / 2)
    assert cured.model_copy(update={"train": evidence.config.train}) == evidence.config


def test_under_up_no_second_trainer_is_asked_for_and_no_password_is_ever_shown(tmp_path, monkeypatch):
    serve = f"liveloop serve org/m --dir {tmp_path} --redis redis://:hunter22@127.0.0.1:1"
    text = diagnose(evidence_for(serve, trainer_is_running=False))
    assert "hunter22" not in text and "with LIVELOOP_REDIS_URL set" in text
    monkeypatch.setenv(SERVER_ADDRESS, "127.0.0.1:8000")
    text = diagnose(evidence_for(serve, trainer_is_running=False))
    assert "is being restarted" in text and "`" not in text


@pytest.mark.long
def test_the_cure_for_no_trainer_starts_one(tmp_path, redis, shared_redis):
    write_config(tmp_path / "liveloop.toml", None, **BANDIT)
    (tmp_path / "elsewhere").mkdir()
    port = reserved_port()
    flags = [f"--port={port}", f"--grpc-port={reserved_port()}", f"--redis={shared_redis.url}"]
    processes = [subprocess.Popen([*LIVELOOP, "serve", "liveloop.toml", *flags], cwd=tmp_path)]
    api = Api(f"http://127.0.0.1:{port}")
    try:
        wait_for(api.is_ready, "the server", 180)
        _, shown, needs = api.status()["diagnosis"].split("`")
        command = shlex.split(shown)
        assert command[:2] == ["liveloop", "train"]
        assert needs == ", with LIVELOOP_REDIS_URL set to this server's Redis."  # which has a password
        environment = os.environ | {"LIVELOOP_REDIS_URL": shared_redis.url}
        trainer = subprocess.Popen([*LIVELOOP, *command[1:]], cwd=tmp_path / "elsewhere", env=environment)
        processes.append(trainer)
        wait_for(lambda: trainer.poll() is not None or api.status()["trainer_running"], "the trainer", 180)
        assert api.status()["diagnosis"] == "No requests have been logged yet."
        assert api.http.get(f"/admin/policies/{POLICY}/decisions").json() == {"decisions": []}
    finally:
        api.close()
        for process in processes:
            process.terminate()
            process.wait()
