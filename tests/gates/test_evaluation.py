"""The evaluation gate, called directly on real replicas of each family."""

import asyncio
import base64

import gymnasium
import numpy as np
import pytest

from liveloop_core.config import EvaluationConfig, load_config, parse_config
from liveloop_core.errors import ConfigError
from liveloop_core.gates.evaluation_sets import require_evaluation_sets
from liveloop_server.gates.evaluation import Evaluation
from tests.diffusion.pipelines import PROMPT, build, played, table
from tests.gates.helpers import SCRIPTED, TEN, Rows
from tests.releases.bandit import BANDIT
from tests.releases.bandit import publish as publish_leaning
from tests.serving import POLICY, ok, publish
from tests.waiting import wait_for

MANUAL = {"release": {"mode": "manual"}}
FILE = {"file": "set.jsonl", "functions": {"score": SCRIPTED}}
LANGUAGE = {"kind": "language", "model": "any"}
CARTPOLE = {"kind": "control", "env": "CartPole-v1"}


def judge_of(server, **settings):
    evaluation = Evaluation(server.service, server.policy, EvaluationConfig(**settings))

    def judge(candidate, live):
        with server.policy.versions.kept(candidate), server.policy.versions.kept(live):
            return asyncio.run(evaluation.judge(candidate, live))

    return judge


def observations(*scripts):
    return [{"observation": [0, 0, 0], "do": script} for script in scripts]


@pytest.fixture
def bandit(start_server):
    """Version 1 takes action 1, and 2 takes action 0."""
    server = start_server(**BANDIT, **MANUAL)
    assert [publish_leaning(server, lean) for lean in (1.0, -1.0)] == [1, 2]
    return server


def test_a_language_policy_is_asked_as_a_caller_would_ask_and_nothing_is_logged(
    start_server, probing_scorer, tmp_path
):
    rewards = {"functions": {"score": SCRIPTED, "ten": TEN}, "weights": {"score": 2, "ten": 0.5, "thumb": 9}}
    server = start_server(rewards=rewards, max_running=1, max_queue=0, **MANUAL)
    publish(server.policy, probing_scorer)
    lines = [{"prompt": f"hello {at}", "at": at, "task": "t", "do": "len(answer['text'])"} for at in range(6)]
    rows = Rows(tmp_path, lines)
    judge = judge_of(server, file=rows.table["file"], request={"max_tokens": 3})  # three of four meet a 429
    evidence, graded = judge(1, 0).evidence, rows.graded()

    def served(version):
        bodies = [
            {"model": f"{POLICY}@{version}", "messages": [{"role": "user", "content": line["prompt"]}]}
            | {"seed": line["at"], "max_tokens": 3, "metadata": {"capture": False}}
            for line in lines
        ]
        return [server.chat(**body)["choices"][0]["message"]["content"] or "" for body in bodies]

    live, candidate = served(0), served(1)
    assert sorted(answer["text"] for answer in graded) == sorted(live + candidate) and live != candidate
    for name, texts in (("live", live), ("candidate", candidate)):
        assert evidence[name]["mean"] == pytest.approx(np.mean([2 * len(text) + 5 for text in texts]))
    assert graded[0].keys() == {
        *("text", "reasoning", "tool_calls", "finish_reason", "messages", "prompt", "metadata"),
        *("id", "index", "task", "episode_id", "episode_end"),
    }
    assert graded[0]["task"] == "t" and graded[0]["metadata"].keys() == {"at", "do", "log"}
    assert judge_of(server, **rows.table, raw=True, repeats=2, concurrency=1)(0, 0).action == "pass"
    first, second, *others = rows.graded()
    assert (first["prompt"], first["messages"], len(others)) == (second["prompt"], [], 10)
    assert first["text"] != second["text"]
    assert server.books()["logged"] == 0


def test_the_three_findings_and_the_cache(bandit, tmp_path):
    rows = Rows(tmp_path, observations(*["answer['action']"] * 6))
    judge = judge_of(bandit, **rows.table)
    finding = judge(2, 1)
    assert (finding.action, len(rows.graded())) == ("rollback", 12)
    assert finding.evidence["difference"] == {"mean": -1, "low": -1, "high": -1}
    assert judge(publish_leaning(bandit, 2.0), 1).action == "pass" and len(rows.graded()) == 6
    assert judge(2, 3).action == "rollback" and len(rows.graded()) == 6
    unsure = Rows(tmp_path, observations("answer['action']", *["0"] * 5)).table
    assert judge_of(bandit, **unsure)(2, 1).action == "skip"
    assert judge_of(bandit, **unsure, margin=0.2)(2, 1).action == "pass"
    assert bandit.books()["logged"] == 0


def test_a_failure_is_no_zero_and_many_are_no_pass(bandit, tmp_path):
    rows = Rows(tmp_path, observations("5 / answer['action']", *["5"] * 4))
    evidence = judge_of(bandit, **rows.table, max_unscored=0.2)(2, 1).evidence
    assert (evidence["scored"], evidence["unscored"], evidence["candidate"]["mean"]) == (4, 1, 5)
    assert evidence["last_failure"].startswith("line 1, version 2: score failed: ZeroDivisionError")
    for row, cause in [
        ({"observation": [0, 0, 0], "do": "None"}, "no function had an opinion"),
        ({"observation": [0, 0]}, "observation must be numbers shaped (3)"),
    ]:
        finding = judge_of(bandit, **Rows(tmp_path, [row] * 20).table, concurrency=1)(2, 1)
        assert finding.action == "skip" and "3 of 20 rows" in finding.reason and cause in finding.reason


def test_a_candidate_is_skipped_when_time_is_up(bandit, tmp_path):
    rows = Rows(tmp_path, observations(*["__import__('time').sleep(600)"] * 5))
    finding = judge_of(bandit, **rows.table, timeout=0.3)(2, 1)
    assert (finding.action, finding.reason) == ("skip", "only 0 of 5 rows were scored in 0.3s")


@pytest.mark.parametrize("network", ["mlp", "gru", "decision_transformer"])
def test_episodes_are_seeded_and_scored_by_their_environment(start_server, network):
    server = start_server(**CARTPOLE, **MANUAL, hidden_size=8, network=network)
    request = {"target_return": 9} if network == "decision_transformer" else {}
    evidence = judge_of(server, episodes=5, max_steps=10, request=request)(
        publish_leaning(server, 50.0), 0
    ).evidence

    def pushed_right(seed):
        (env := gymnasium.make("CartPole-v1")).reset(seed=seed)
        return next((count for count in range(1, 10) if env.step(1)[2]), 10)

    assert evidence["scored"] == 5
    assert evidence["candidate"]["mean"] == np.mean(list(map(pushed_right, range(5))))
    assert server.books()["logged"] == 0


def test_a_workflows_video_is_the_one_that_a_caller_would_get(start_server, tmp_path, store):
    stages = {name: table(build(name, tmp_path / name), steps=2) for name in ("flux", "wan")}
    server = start_server(others=stages, kind="workflow", stages=list(stages))
    rows = Rows(tmp_path, [{"prompt": PROMPT}] * 5)
    evidence = judge_of(server, **rows.table, concurrency=1)(0, 0).evidence
    assert evidence["scored"] == 5 and not store.names(f"{POLICY}/videos")
    body = {"model": POLICY, "prompt": PROMPT, "seed": 4, "metadata": {"capture": False}}
    job = f"/v1/videos/{ok(server.http.post('/v1/videos', json=body))['id']}"
    wait_for(lambda: ok(server.http.get(job))["status"] == "completed", "the video")
    served, graded = played(server.http.get(f"{job}/content").content), rows.graded()
    assert [np.array_equal(played(base64.b64decode(own["media"])), served) for own in graded[3:]] == [0, 1]
    assert (graded[0]["media_type"], graded[0]["prompt"]) == ("video/mp4", PROMPT)


@pytest.mark.parametrize(
    ("policy", "evaluation", "cause"),
    [
        (LANGUAGE, {}, "give file"),
        (LANGUAGE, {"file": "a"}, "give functions"),
        (LANGUAGE, {"episodes": 5}, "needs a control policy with an env"),
        (BANDIT, {"episodes": 5}, "needs a control policy with an env"),
        (CARTPOLE, FILE | {"episodes": 5}, "take no file"),
        (CARTPOLE | {"network": "decision_transformer"}, {"episodes": 5}, "request.target_return"),
        (CARTPOLE, FILE | {"raw": True}, "raw needs a language policy"),
        (LANGUAGE, FILE | {"request": {"n": 2}}, "request has 'n'; it takes max_tokens"),
        (LANGUAGE, FILE | {"request": {"top_p": 2}}, "top_p must be a number"),
        (LANGUAGE | {"kind": "diffusion"}, FILE | {"request": {"top_p": 1}}, "it takes negative_prompt"),
    ],
)
def test_a_table_that_does_not_fit_its_policy_is_refused(policy, evaluation, cause):
    with pytest.raises(ConfigError, match=f"release.evaluation: .*{cause}"):
        parse_config({"policies": {"p": policy | {"release": {"evaluation": evaluation}}}})


@pytest.mark.parametrize(
    ("kind", "line", "count", "cause"),
    [
        ("language", '{"prompt": "q"}', 5, "evaluation.functions.f: cannot load .*has no function named f"),
        ("diffusion", "{}", 5, "cannot load"),
        ("language", '{"prompt": "q"}', 4, "evaluation.file: .*must have 5 to 100000 rows, and has 4"),
        ("language", '{"question": "q"}', 5, "line 1: .*the key `field` can name"),
        ("diffusion", '{"prompt": "q", "steps": 0}', 5, "line 1: steps must be"),
        ("diffusion", '{"messages": []}', 5, "asked for with prompt"),
        ("control", '{"prompt": "q"}', 5, "it has no 'observation'"),
    ],
)
def test_a_mistake_in_the_files_beside_the_config_is_named_at_once(tmp_path, kind, line, count, cause):
    (tmp_path / "set.jsonl").write_text(f"{line}\n" * count)
    (tmp_path / "own.py").write_text("")
    (tmp_path / "config.toml").write_text(
        f'[policies.p]\nkind = "{kind}"\n{"env" if kind == "control" else "model"} = "any"\n'
        '[policies.p.release.evaluation]\nfile = "set.jsonl"\nfunctions.f.call = "own.py:f"\n'
    )
    with pytest.raises(ConfigError, match=cause):
        require_evaluation_sets(load_config(tmp_path / "config.toml"))
