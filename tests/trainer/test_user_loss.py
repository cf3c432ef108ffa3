"""`train.loss`: a loss in a user's file."""

import json
import shutil
from pathlib import Path

import pytest

from liveloop_core.config import TrainConfig, load_config, parse_config
from liveloop_core.errors import ConfigError
from liveloop_trainer.algorithms.user_loss import load_loss
from tests.learning.world import World, alone, letter_of
from tests.processes import run, write_config
from tests.trainer.serving import assert_identical, state_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "loss"
PLAIN = "-inputs.advantages * inputs.logprobs"


def write_loss(folder, body, arguments="inputs"):
    (folder / "losses.py").write_text(f"import torch\n\ndef mine({arguments}):\n    {body}\n")
    return f"{folder / 'losses.py'}:mine"


def batch(world):
    answers = world.ask([world.question(10 + at % 2) for at in range(32)], ["a"] * 4 + ["b"] * 28)
    return alone(answers, [float(letter_of(answer) < 2) for answer in answers])


def test_our_own_loss_by_its_name_gives_the_very_same_update(folder):
    named = "liveloop_trainer.algorithms.losses:clipped_surrogate"
    with World(folder, algorithm="ppo") as ours, World(folder, algorithm="ppo", loss=named) as theirs:
        samples = batch(ours)
        first, second = ours.learn(samples), theirs.learn(samples)
        assert first.outcome == "published" and first.report == second.report
        assert_identical(state_of(ours.learner), state_of(theirs.learner))


def test_its_metrics_are_means_over_actions_whatever_the_micro_batches(folder, tmp_path):
    metrics = '{"each": inputs.advantages, "mean": inputs.advantages.mean(), "two": 2, "clipped": 0.25}'
    loss = write_loss(tmp_path, f"return {PLAIN}, {metrics}")
    with World(folder, loss=loss, micro_batch_tokens=32) as world:
        update = world.learn(batch(world))
    mean = update.details["advantages"].mean().item()
    assert update.report["loss_metrics"] == pytest.approx({"each": mean, "mean": mean, "two": 2}, abs=1e-6)
    assert update.report["clip_fraction"] == 0.25


def test_the_guards_hold_for_it(folder, tmp_path):
    loss = write_loss(tmp_path, f"return {PLAIN} / (len(inputs.logprobs) == 5), {{}}")
    with World(folder, loss=loss) as world:
        before = state_of(world.learner)
        update = world.learn(batch(world))
        assert (update.outcome, update.report["reason"]) == ("rejected", "it met non-finite numbers")
        assert_identical(state_of(world.learner), before)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return (", r"cannot load .*SyntaxError"),
        ("return inputs.rewards", r"raised AttributeError: .*'rewards' \(losses.py, line 4\)"),
        ("raise SystemExit(3)", "raised SystemExit"),
        (f"return {PLAIN}", r"must return \(loss, metrics\), and returned a Tensor"),
        ("return 1.0, {}", "as a tensor, and returned a float"),
        (f"return ({PLAIN}).mean(), {{}}", "one loss for each action.*leave the mean to the trainer"),
        ("return inputs.advantages, {}", "no gradient"),
        (f"return {PLAIN} / 0, {{}}", "not finite"),
        (f"return {PLAIN}, None", "metrics as a dict"),
        (f"return {PLAIN}, {{str(at): 0 for at in range(33)}}", "at most 32"),
        (f"return {PLAIN}, {{1: 0}}", "by a string"),
        (f"return {PLAIN}, {{'size': inputs.lengths}}", "the metric 'size' as one number"),
    ],
)
def test_a_mistake_is_named_before_any_training(tmp_path, body, message):
    with pytest.raises(ConfigError, match=f"^train.loss: .*{message}"):
        load_loss(TrainConfig(loss=write_loss(tmp_path, body)))


def test_a_function_that_cannot_be_called_is_named(tmp_path):
    loss = write_loss(tmp_path, "pass", "inputs, config")
    for call, message in [
        (loss, "mine must take one argument"),
        (f"{loss}d", "losses.py has no function named mined"),
        (f"{tmp_path}/gone.py:mine", "No such file"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load_loss(TrainConfig(loss=call))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"kind": "language", "model": "m", "train": {"loss": "mine"}}, 'must be "file.py:function"'),
        (
            {"kind": "control", "env": "e", "network": "decision_transformer", "train": {"loss": "a.py:b"}},
            "hindsight takes no",
        ),
    ],
)
def test_the_config_refuses_what_would_not_be_used(table, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({"policies": {"p": table}})


def test_a_relative_file_is_looked_for_beside_the_config_in_every_family(tmp_path):
    (tmp_path / "a.toml").write_text("""
        [policies]
        text = { kind = "language", model = "m", train.loss = "losses.py:mine" }
        pole = { kind = "control", env = "CartPole-v1", train.loss = "losses.py:mine" }
        first = { kind = "diffusion", model = "m" }
        second = { kind = "diffusion", model = "m" }
        chain = { kind = "workflow", stages = ["first", "second"], train.loss = "losses.py:mine" }
    """)
    losses = [policy.train.loss for policy in load_config(tmp_path / "a.toml").policies.values()]
    assert losses == [f"{tmp_path / 'losses.py'}:mine"] * 5


def test_check_tries_it_as_the_trainer_will(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "example")
    passed = run("check", tmp_path / "example" / "liveloop.toml")
    assert json.loads(passed.stdout)["policies"]["assistant"]["train"]["loss"].endswith(":clip_higher")
    loss = write_loss(tmp_path, f"return ({PLAIN}).mean(), {{}}")
    refused = run("check", write_config(tmp_path / "a.toml", "model", train={"loss": loss}))
    assert refused.returncode == 2 and "leave the mean to the trainer" in refused.stderr
    assert "policies.tiny.train.loss" in refused.stderr and "Traceback" not in refused.stderr


def test_a_loss_that_breaks_on_a_real_batch_loses_no_feedback(loop, tmp_path):
    loss = write_loss(tmp_path, f"return {PLAIN} * torch.ones(5), {{}}")
    loop.send(loop.serving.records(4))
    with loop.trainer(loss=loss):
        loop.wait(lambda: (loop.report() or {}).get("outcome") == "failed", "the failure")
        assert "raised RuntimeError" in loop.diagnosis() and "(losses.py, line 4)" in loop.diagnosis()
    assert loop.ledger.books().waiting == 4 and loop.registry.release().latest == 0
    with loop.trainer(loss=write_loss(tmp_path, f"return {PLAIN}, {{}}  # mended")):
        assert loop.settle().counts["trained"] == 4
