import json
import random

import pytest

from liveloop_cli.demos import routing, warm_up
from tests.diffusion.pipelines import build, played
from tests.processes import run


def test_held_out_messages_are_never_sent_as_traffic():
    chance = random.Random(0)
    traffic = {routing.random_ticket(chance).text for _ in range(20_000)}
    held_out = {ticket.text for ticket in routing.held_out_tickets()}
    shown = {message["content"] for message in routing.Ticket("", "").messages}
    assert len(held_out) == 75
    assert not held_out & (traffic | shown)


@pytest.mark.parametrize(
    ("answer", "reward"),
    [(" Billing\n", 1), ("to billing", 0.5), ("shipping", 0.1), ("billing, shipping", 0), ("", 0)],
)
def test_the_reward(answer, reward):
    assert routing.Ticket("text", "billing").reward(answer) == reward


def test_the_demo_runs_to_its_end(folder, tmp_path):
    """On a tiny model, which cannot learn the task. `scripts/demo` is the learning run."""
    result = run(
        "demo", "chat", "--json", "--model", folder, "--seconds", 2, cwd=tmp_path, TMPDIR=str(tmp_path)
    )
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout.splitlines()[-1])
    assert set(summary) == {"before", "after", "samples", "versions", "seconds"}
    assert summary["samples"] > 0
    assert not list(tmp_path.glob("*liveloop*"))


@pytest.mark.long
def test_the_cartpole_demo_learns(tmp_path):
    """With no limit of time, it ends once it balances the pole or has used its steps."""
    done = run("demo", "cartpole", "--json", "--seconds", "inf", cwd=tmp_path, TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["before"] < 50 and result["after"] > 300 and result["samples"] <= 100_000
    assert f"version {result['versions']} is being served" in done.stderr


@pytest.mark.long
def test_the_video_demo_runs_to_its_end(tmp_path):
    """On random toys, and for a moment. `scripts/demo video` is the learning run."""
    for kind in ("flux", "wan"):
        build(kind, tmp_path / f"toy-{kind}")
    done = run("demo", "video", "--json", "--seconds", 5, "--dir", tmp_path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["samples"] > 0 and result["stages"].keys() == {"still", "motion"}
    assert len(played((tmp_path / "demo-clips" / "after-0.mp4").read_bytes())) == 5


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_the_warm_up_saves_a_pipeline_that_it_has_changed(kind, tmp_path, monkeypatch):
    fit, losses = warm_up._fit, []

    def fit_briefly(model, loss, steps, rate):
        fit(model, lambda: losses.append(loss()) or losses[-1], 12, rate)

    monkeypatch.setattr(warm_up, "_fit", fit_briefly)
    monkeypatch.setattr(warm_up, "_EXAMPLES", 8)
    warm_up.build(kind, tmp_path / "toy", 0, ["a wall"])
    assert losses[-1] < losses[12] and (tmp_path / "toy" / "model_index.json").exists()
