"""Each guard of an update of several steps, tripped."""

import math
from itertools import count
from statistics import fmean

import pytest
import torch

from liveloop_trainer.learner import steps as descent
from liveloop_trainer.learner.rows import Rows
from liveloop_trainer.learner.steps import Journal
from tests.learning.world import World, alone, letter_of, with_letter
from tests.trainer.serving import assert_identical, state_of

LOOSE = {"target_kl": 9.0, "task_kl": 9.0, "reject_kl": 9.0}


@pytest.fixture
def start_world(folder):
    worlds = []

    def start(**train):
        worlds.append(World(folder, **{"algorithm": "ppo", "learning_rate": 1e-3} | train))
        return worlds[-1]

    yield start
    for world in worlds:
        world.sampler.close()


def batch(world, tokens=0):
    """Two answers of a rare task, and thirty of a common one."""
    tasks = ["rare"] * 2 + ["common"] * 30
    answers = world.ask([world.question(10 + (task == "rare")) for task in tasks], tasks, tokens)
    return alone(answers, [at % 2 if tokens else float(letter_of(a) < 2) for at, a in enumerate(answers)])


def settle_in(world):
    """One gentle update, so that there are good weights, a critic and an optimiser's state to go back to."""
    config = world.learner.config
    world.learner.config = config.model_copy(update=LOOSE | {"learning_rate": 3e-4, "deadline": 1e9})
    assert world.learn(batch(world)).outcome == "published"
    world.learner.config = config


def refused(world, samples, fate="rejected", journal=None):
    before, weights = state_of(world.learner), world.learner.weights
    update = world.learn(samples, journal)
    assert (update.outcome, update.fates, update.probes) == ("rejected", [fate] * len(samples), [])
    assert world.learner.weights is weights and "critic" in weights.components
    assert_identical(state_of(world.learner), before)
    return update.report


class Steps(Journal):
    def __init__(self, after_each=lambda event: None):
        self.events, self._after_each = [], after_each

    def note_step(self, event):
        self.events.append(event)
        self._after_each(event)


def distributions(world, samples):
    rows = Rows(world.learner.scorer, [with_letter(s.answer, letter) for s in samples for letter in range(4)])
    return torch.distributions.Categorical(logits=rows.forward(rows.all).scores.logprobs.view(-1, 4))


def test_the_report_of_a_whole_update_holds_the_exact_kl_and_entropy_of_each_task(start_world):
    world, steps = start_world(**LOOSE), Steps()
    before = distributions(world, samples := batch(world))
    update = world.learn(samples, steps)
    report, after = update.report, distributions(world, samples)
    assert (report["stop_reason"], report["passes_completed"], report["audits"]) == ("completed", 2, 2)
    for name, exact in (
        ("kl", torch.distributions.kl_divergence(before, after)),
        ("entropy", after.entropy()),
    ):
        expected = {"rare": exact[:2].mean().item(), "common": exact[2:].mean().item()}
        assert report["passes"][1][name] == pytest.approx(expected, abs=1e-5)
    assert report["loss_mass"] == pytest.approx({"rare": 0.5, "common": 0.5})
    assert [(e["pass"], e["step"], e["answers"]) for e in steps.events] == [
        (1 + at // 4, 1 + at, 8) for at in range(8)
    ]
    assert report["grad_norms"] == [event["grad_norm"] for event in steps.events]
    assert 0 < report["clip_fraction"] == pytest.approx(fmean(e["clip_fraction"] for e in steps.events))
    advantages, weights = update.details["advantages"], update.details["weights"]
    assert [(weights @ advantages**power).item() for power in (0, 1, 2)] == pytest.approx([1, 0, 1], abs=1e-9)
    assert (report["advantage_min"], report["advantage_max"]) == (advantages.min(), advantages.max())
    assert update.details["behaviour_logprobs"].tolist() == [sample.answer.behaviour[0] for sample in samples]


def test_the_shuffle_depends_on_the_seed_alone(start_world):
    worlds = [start_world(**LOOSE) for _ in range(3)]
    samples, worlds[2].learner.config = batch(worlds[0]), worlds[2].config.model_copy(update={"seed": 1})
    first, again, other = (world.learn(samples).report["grad_norms"] for world in worlds)
    assert first == again != other


@pytest.mark.parametrize(("limit", "value"), [("target_kl", 1e-4), ("task_kl", 1e-4)])
def test_a_minibatch_past_a_limit_brings_an_audit_and_no_further_step(start_world, limit, value):
    world, seen = start_world(**LOOSE | {limit: value}), []
    report = world.learn(batch(world), Steps(lambda _: seen.append(state_of(world.learner)))).report
    assert (report["stop_reason"], report["passes_completed"], report["audits"], len(seen)) == (
        limit,
        0,
        1,
        1,
    )
    assert report["kl"] > 1.5 * value
    assert_identical(seen[0], {name: state_of(world.learner)[name] for name in seen[0]})


def test_an_audit_that_finds_the_batch_within_its_limits_lets_the_update_go_on(start_world):
    free, steps = start_world(**LOOSE, passes=1, minibatches=16), Steps()
    samples = batch(free)
    free.learn(samples, steps)
    noisiest = max(event["kl"] for event in steps.events)
    report = (
        start_world(**LOOSE | {"target_kl": noisiest / 1.501}, passes=1, minibatches=16).learn(samples).report
    )
    assert (report["audits"], report["stop_reason"], len(report["grad_norms"])) == (2, "completed", 16)


def test_the_audit_that_ends_a_pass_can_stop_the_next(start_world):
    world = start_world(minibatches=1, target_kl=1e-5)
    report = world.learn(batch(world)).report
    assert (report["stop_reason"], report["passes_completed"], len(report["grad_norms"])) == (
        "target_kl",
        1,
        1,
    )


@pytest.mark.parametrize("algorithm", ["ppo", "vtrace"])
def test_a_kl_past_the_rejection_limit_restores_everything(start_world, algorithm):
    settle_in(world := start_world(algorithm=algorithm, learning_rate=0.3))
    report = refused(world, batch(world))
    assert "lower train.learning_rate" in report["reason"] and max(report["passes"][-1]["kl"].values()) > 0.15


def test_a_lone_step_that_goes_too_far_is_shortened_to_what_a_lower_rate_would_take(start_world):
    world = start_world(algorithm="reinforce", learning_rate=0.01, reject_kl=0.02)
    report = world.learn(samples := batch(world)).report
    assert report["stop_reason"] == "shortened" and 0 < max(report["passes"][0]["kl"].values()) < 0.02
    slower = start_world(algorithm="reinforce", learning_rate=report["learning_rate"])
    assert slower.learn(samples).report["stop_reason"] == "completed"
    torch.testing.assert_close(state_of(world.learner), state_of(slower.learner), atol=1e-6, rtol=0)


def test_a_lone_step_is_only_screened_unless_it_or_the_one_before_moved_far(start_world):
    world = start_world(algorithm="reinforce")

    def audits(**train):
        world.learner.config = world.config.model_copy(update=train)
        answers = world.ask([world.question(10)] * 32, ["only"] * 32, 0)
        report = world.learn(alone(answers, [float(letter_of(a) < 2) for a in answers])).report
        return report["audits"], report["kl"]

    count, kl = audits(reject_kl=9.0)
    assert count == 0
    assert audits(reject_kl=kl / 2)[0] >= 1
    assert [audits(reject_kl=9.0)[0] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("place", ["gradient", "weights", "value", "critic"])
def test_a_non_finite_number_restores_everything(start_world, place):
    settle_in(world := start_world(**LOOSE, critic_learning_rate=1e-3))
    samples, weight = batch(world), next(iter(world.learner.scorer.parameters().values()))

    def spoil(event):
        if (place, event["step"]) == ("gradient", 5):
            weight.register_hook(lambda gradient: gradient * math.nan)
        if (place, event["step"]) == ("weights", 8):
            weight.data[0, 0] = math.inf

    if place == "value":
        samples[3].answer.output.values[0] = math.nan
    if place == "critic":
        world.learner.config = world.config.model_copy(update={"critic_learning_rate": math.inf})
    assert "non-finite" in refused(world, samples, journal=Steps(spoil))["reason"]


@pytest.mark.parametrize("tokens", [0, 3], ids=["exact", "estimated"])
def test_one_task_out_of_parity_refuses_the_batch(start_world, tokens):
    settle_in(world := start_world())
    samples = batch(world, tokens)
    output = samples[0].answer.output
    if tokens:
        output.logprobs[0] -= 0.05
    else:  # only what was not drawn, which no estimate from the drawn action could see
        others = [letter for letter in range(4) if letter != output.language.option]
        logprobs = output.alternatives[0].logprobs
        least, _, most = sorted(others, key=logprobs.__getitem__)
        logprobs[least], logprobs[most] = logprobs[most], logprobs[least]
    report = refused(world, samples, "parity_failed")
    assert (
        "in the task 'rare'" in report["reason"]
        and report["parity_error"] < 1e-3
        and report["parity_kl"] > 1e-4
    )


def test_stale_answers_trip_neither_the_audit_nor_the_stops_unless_the_mode_is_strict(start_world):
    world = start_world(learning_rate=1e-5)
    old = batch(world)
    for _ in range(12):
        settle_in(world)
    mixed = [*old[:28], *alone([s.answer for s in batch(world)], [0, 1] * 16)[28:]]
    world.learner.config = world.config.model_copy(update={"strict_on_policy": True})
    assert "answers of version 0 where 12" in refused(world, mixed, "off_policy")["reason"]
    world.learner.config = world.config
    report = world.learn(mixed).report
    assert report["behaviour_kl"] > 0.06 and report["effective_sample_share"] < 0.9
    assert (report["stop_reason"], report["passes_completed"]) == ("completed", 2)
    assert report["parity_kl"] < 1e-6 and report["kl"] < 1e-3
    world.learner.config = world.config.model_copy(update={"strict_on_policy": True})
    assert world.learn(batch(world)).outcome == "published"


def test_the_deadline_keeps_the_steps_taken_and_with_none_refuses(start_world, monkeypatch):
    settle_in(world := start_world(**LOOSE, deadline="1h"))
    hours, real = count(), descent.time.monotonic

    def pass_time(event):
        if event["step"] == 3:
            monkeypatch.setattr(descent.time, "monotonic", lambda: real() + 3601 * (1 + next(hours)))

    samples = batch(world)
    with monkeypatch.context() as monkeypatch:
        update = world.learner.update(samples, Steps(pass_time))
    assert (update.outcome, update.report["stop_reason"], len(update.report["grad_norms"])) == (
        "published",
        "deadline",
        3,
    )
    world.learner.name_version(2)
    world.learner.config = world.config.model_copy(update={"deadline": 1e-9})
    assert "train.deadline" in refused(world, samples)["reason"]
