"""Reward functions in their workers, and their place in the config."""

import asyncio
import json
import sys
from contextlib import aclosing

import psutil
import pytest

from liveloop_cli.main import main
from liveloop_core.config import FunctionConfig, parse_config
from liveloop_core.errors import ConfigError
from liveloop_core.graders.functions import Function
from liveloop_core.graders.grades import Failure
from tests.graders.helpers import FUNCTIONS, answer, function
from tests.processes import is_running, run
from tests.waiting import wait_for

JUDGE = {"url": "http://127.0.0.1/v1", "model": "m", "rubric": "r"}


def grades(*deeds, **settings):
    async def grade_all():
        async with aclosing(Function(FunctionConfig(**function(**settings)))) as grader:
            return await asyncio.gather(*(grader.grade(answer(do=deed)) for deed in deeds))

    return [grade.reason if isinstance(grade, Failure) else grade for grade in asyncio.run(grade_all())]


def test_numbers_booleans_and_none_are_taken(monkeypatch):
    monkeypatch.setenv("LIVELOOP_ADMIN_KEY", "secret")
    sees_key = "'LIVELOOP_ADMIN_KEY' in os.environ"
    deeds = ["-2", "True", "None", "__import__('decimal').Decimal('0.5')", "len(sys.stdin.read())", sees_key]
    assert grades(*deeds) == [-2, 1, None, 0.5, 0, 0]
    assert grades("", name="later") == [3]


def test_every_fault_is_a_failure_and_the_next_answer_is_graded():
    faults = {
        "1 / 0": "ZeroDivisionError (functions.py, line 13)",
        "float('nan')": "it returned nan",
        "1e13": "within ±1e12",
        "10 ** 400": "OverflowError",
        "'1'": "it returned a string that spells a value",
        "[1]": "it returned list, which is neither",
        "int('a' * 10**6 + chr(10))": "ValueError",
        "sys.exit(3)": "ended with status 3",
        "os.kill(os.getpid(), 9)": "ended with status -9",
    } | ({"len(bytearray(2**30))": "out of memory"} if sys.platform == "linux" else {})
    found = grades(*(deed for fault in faults for deed in (fault, "7")), memory_gib=0.5)
    assert found[1::2] == [7] * len(faults)
    for reason, expected in zip(found[::2], faults.values(), strict=True):
        assert expected in reason and len(reason) <= 300


def test_a_function_that_hangs_is_killed_with_what_it_started(tmp_path):
    found = grades(f"hang({str(tmp_path / 'pids')!r})", "7", timeout=2)
    assert found == ["it took longer than 2s", 7]
    pids = set(map(int, (tmp_path / "pids").read_text().split()))
    wait_for(lambda: not any(is_running(p) for p in psutil.process_iter() if p.pid in pids), "their end")


def test_workers_are_kept_and_bounded_and_end_with_the_grader():
    pids = set(grades(*["os.getpid()"] * 12, concurrency=2))
    assert len(pids) == 2
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def write(folder, call):
    path = folder / "liveloop.toml"
    path.write_text(f'[policies.a]\nkind = "language"\nmodel = "m"\nrewards.functions.f.call = "{call}"')
    return str(path)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("absent.py:f", "No such file"),
        ("no_such_module:f", "No module named 'no_such_module'"),
        (f"{FUNCTIONS}:absent", "functions.py has no function named absent"),
        (f"{FUNCTIONS}:two", "two must take one argument"),
        ("broken.py:f", "NameError: name 'oops' is not defined (broken.py, line 2)"),
    ],
)
def test_check_names_a_function_that_cannot_be_loaded(tmp_path, capsys, call, cause):
    (tmp_path / "broken.py").write_text("\noops\n")
    assert main(["check", write(tmp_path, call)]) == 2
    message = capsys.readouterr().err
    assert "policies.a.rewards.functions.f: cannot load" in message and cause in message


def test_so_does_the_trainer_at_its_start(tmp_path):
    result = run("train", write(tmp_path, "absent.py:f"), cwd=tmp_path)
    assert result.returncode == 2 and "cannot load" in result.stderr


def test_a_file_is_found_beside_the_config_and_imports_its_neighbours(tmp_path, capsys):
    (tmp_path / "neighbour.py").write_text("def f(answer): return 1")
    (tmp_path / "json.py").write_text("from neighbour import f")
    assert main(["check", write(tmp_path, "json.py:f")]) == 0
    printed = json.loads(capsys.readouterr().out)
    rewards = parse_config(printed).policies["a"].rewards
    assert (rewards.functions["f"].call, rewards.weights) == (f"{tmp_path}/json.py:f", {"f": 1})


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ({"functions": {"f": {"call": "rewards.py"}}}, 'must be "file.py:function"'),
        ({"functions": {"f": "a:b"}}, "rewards.functions.f"),
        ({"functions": {"f": function()}, "weights": {"thumb": 1}}, "and lacks 'f'"),
        ({"functions": {"f": function()}, "judges": {"f": JUDGE}}, "both a function and a judge"),
        ({"group_size": 2}, "needs a function or a judge"),
        ({"functions": {"f": function()}, "weights": {"f": 1, "g": 1}, "group_size": 2}, "no user sees"),
        ({"functions": {"f": function()}, "group_size": 128}, "max_running of at least 127"),
        ({"judges": {"j": JUDGE | {"url": "127.0.0.1/v1"}}}, "must be http"),
        ({"judges": {"j": JUDGE | {"url": "http://a:b@127.0.0.1"}}}, "no credentials"),
        ({"judges": {"j": JUDGE | {"key_env": "sk-123"}}}, "not the key itself"),
        ({"judges": {"j": JUDGE | {"request": {"stream": True}}}}, "cannot set stream"),
    ],
)
def test_a_wrong_setting_is_named(rewards, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({"policies": {"a": {"kind": "language", "model": "m", "rewards": rewards}}})
