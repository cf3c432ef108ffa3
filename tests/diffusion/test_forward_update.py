"""The learner on finished pictures, with no Redis."""

import random
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from liveloop_cli.demos.warm_up import pass_channels_through
from liveloop_policies.diffusion import forward_update, noising
from liveloop_policies.diffusion.pace import Evidence
from liveloop_policies.diffusion.tensors import unpack
from liveloop_policies.training.samples import Revised, Sample
from liveloop_trainer.learner.optimizer import Optimizer

QUICK = {"lora_rank": 4, "micro_batch_steps": 16, "gradient_checkpointing": False, "batch_size": 8}


def tensors(rig):
    return {name: parameter.detach().clone() for name, parameter in rig.scorer.parameters().items()}


def picks(rig, count, first=0, user=""):
    """Among four, of which the first is chosen."""
    samples = rig.answers([rig.run(first + at) for at in range(4 * count)])
    for at, (answer, _) in enumerate(samples):
        answer.record.context.group_id = f"pick-{first + at // 4}"
        answer.record.context.user = user
    return [
        Sample(answer, float(not at % 4), first + at // 4, at % 4) for at, (answer, _) in enumerate(samples)
    ]


@pytest.mark.parametrize("kind", ["flux", "ddpm"])
def test_a_noised_latent_is_the_schedulers_own(rig, store, kind):
    rig = rig(kind, algorithm="nft")
    answer, _ = rig.answer()
    finished = noising.at_level(answer, 1, seed=7).output.diffusion.finished
    step = noising.noised(finished, 7, store.get)
    clean = unpack(step.after)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(7))
    if kind == "ddpm":
        expected = rig.sampler.pipeline.scheduler.add_noise(clean, noise, torch.tensor(500))
    else:
        expected = clean.lerp(noise, step.transition.sigma)
    torch.testing.assert_close(unpack(step.before), expected)


def test_equal_rewards_move_nothing_and_teach_once_another_comes(rig):
    rig = rig(algorithm="nft", train=QUICK)
    before = tensors(rig)
    samples = rig.samples([0.7] * 3 + [0.0])
    update = rig.learner.update(samples[:3])
    assert (update.outcome, update.fates) == ("no_signal", ["no_signal"] * 3)
    torch.testing.assert_close(tensors(rig), before, atol=0, rtol=0)
    update = rig.learner.update(samples[3:])
    assert update.fates == ["trained"]
    assert len(update.kept_sources) == 3


def test_the_lineage_names_a_rating_that_can_teach_only_later_and_a_withdrawn_one_goes(rig):
    rig = rig(algorithm="nft", train=QUICK | {"replay": 0})
    samples = rig.samples([0, 1, 1])
    samples[2].answer.record.context.task = "rare"
    update = rig.learner.update(samples)
    assert update.fates == ["trained", "trained", "no_signal"]
    assert len(update.kept_sources) == 1
    withdrawn = replace(samples[1], revised=Revised(1, 1, peers=1, deviation=1, is_withdrawn=True))
    assert rig.learner.update([withdrawn]).outcome == "no_signal"
    assert len(rig.learner.keeper.traffic) == 2


def test_one_user_has_only_their_share_of_the_loss_and_of_the_baseline(rig, monkeypatch):
    rig = rig(algorithm="nft", train=QUICK | {"replay": 0})
    answer, _ = rig.answer()
    samples = []
    for at, reward in enumerate([1, 1, 0] + [0] * 7):
        own = replace(answer, record=deepcopy(answer.record))
        own.record.id = str(at)
        own.record.context.user = "loud" if at > 2 else ""
        samples.append(Sample(own, reward, at))
    noised = []

    def note(_, turn, minibatches, most):
        noised.extend(own for minibatch in minibatches for own in minibatch)

    monkeypatch.setattr(forward_update.ForwardUpdate, "_take_steps", note)
    rig.learner.update(samples)
    weights = torch.cat([own.weights for own in noised])
    is_loud = torch.tensor([bool(row.record.context.user) for own in noised for row in own.rows])
    assert weights[is_loud].sum() / weights.sum() == pytest.approx(0.25)
    # By weight, half of the ratings are then good.
    assert torch.cat([own.group.advantages for own in noised]).abs().tolist() == pytest.approx([1] * 10)


def test_large_latents_of_two_sizes_share_a_group_and_the_deadline_ends_the_update(rig, monkeypatch):
    monkeypatch.setattr(noising, "RESIDUAL", 40)
    rig = rig(algorithm="nft", train=QUICK | {"deadline": 1e-9, "replay": 8})
    samples = [Sample(rig.answer(at, size=size)[0], at, at) for at, size in enumerate([(16, 16), (32, 16)])]
    assert len({noising.residual_length(sample.answer) for sample in samples}) == 2
    update = rig.learner.update(samples)
    assert update.fates == ["trained"] * 2
    assert (update.report["stop_reason"], update.report["pictures"]) == ("deadline", 8)


def test_a_kept_picture_that_breaks_the_update_costs_no_batch(rig):
    rig = rig(algorithm="nft", train=QUICK)
    broken, *others = rig.samples([1, 0, 1])
    assert rig.learner.update([broken]).outcome == "no_signal"
    broken.answer.output.diffusion.finished.low = float("nan")
    assert rig.scorer.fault(broken.answer) == "its latent is not finite"
    update = rig.learner.update(others)
    assert update.fates == ["trained"] * 2
    assert update.report["replay_error"] == "FloatingPointError"


def test_taking_a_step_back_leaves_alone_a_denoiser_that_it_did_not_reach():
    first, second = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))
    optimizer = Optimizer({"first": first, "second": second}, {})
    for parameter in (first, second):
        optimizer.accumulate(parameter.sum())
        optimizer.step(1.0, max_grad_norm=10)
    optimizer.take_back(0.75)
    assert first.tolist() + second.tolist() == pytest.approx([-1, -1, -0.25, -0.25], abs=1e-5)


def test_the_audit_has_a_row_of_a_rare_task(rig):
    rig = rig(algorithm="nft")
    usual, rare = rig.samples([0, 1])
    rare.answer.record.context.task = "rare"
    rows = rig.learner.keeper.family.audited([usual] * 15 + [rare])
    assert [row.task for row in rows] == ["default"] * 8 + ["rare"]


@pytest.mark.parametrize("algorithm", ["nft", "dpo"])
def test_the_update_is_the_same_however_it_is_computed(rig, algorithm):
    batched = rig(algorithm=algorithm, train=QUICK | {"replay": 1})
    plain = rig(algorithm=algorithm, train=QUICK | {"replay": 1, "micro_batch_steps": 1})
    samples = picks(batched, 2)
    reports = [own.learner.update(samples).report for own in (batched, plain)]
    assert reports[0]["pictures"] == 16
    assert reports[0]["grad_norms"] == pytest.approx(reports[1]["grad_norms"], rel=1e-2)
    assert reports[0]["kl"] == pytest.approx(reports[1]["kl"], rel=1e-2)


def test_how_far_it_goes_is_set_by_target_kl_and_the_batchs_size_and_not_by_the_rate(rig):
    def moved(count=2, **train):
        own = rig(algorithm="nft", train=QUICK | {"replay": 0, "target_kl": 16e-3} | train)
        update = own.learner.update(samples[: 4 * count])
        assert (update.outcome, update.report["pace"]) == ("published", 1 / 4)
        return update.report["kl"]

    samples = picks(rig(algorithm="nft"), 2)
    for rate in (0.03, 30.0):
        assert 3e-4 < moved(learning_rate=rate) < 3e-3
    assert moved(learning_rate=1e-6) < 1e-5
    assert moved(learning_rate=0.03, batch_size=64) < 1e-4
    samples = [replace(sample, reward_weight=1 / 8) for sample in samples]
    assert moved(learning_rate=0.03, max_user_share=1) < 1e-4


def test_a_picture_whose_files_are_gone_spoils_no_other_now_or_in_a_replay(rig, store, monkeypatch):
    monkeypatch.setattr(forward_update, "_HELD", 1)  # so that it is measured in parts, too
    rig = rig(algorithm="nft", size="48x48", train=QUICK)
    first, second = picks(rig, 1), picks(rig, 1, first=10)
    store.delete(first[1].answer.output.diffusion.finished.clean.blob.path)
    assert rig.learner.update(first).fates == ["trained", "evicted", "trained", "trained"]
    update = rig.learner.update(second)
    assert update.fates == ["trained"] * 4
    assert len(update.report["grad_norms"]) >= 2


def test_answers_with_stochastic_steps_are_trained_on_beside_finished_ones(rig):
    stochastic, finished = rig().samples([0, 1]), rig(algorithm="nft", train=QUICK | {"replay": 0})
    samples = picks(finished, 1, first=10)
    update = finished.learner.update([*samples[:2], *stochastic, *samples[2:]])
    assert update.fates == ["trained"] * 6
    assert len(update.report["grad_norms"]) == 2
    finished.learner.name_version(1)
    later = [replace(sample, reward=1 - sample.reward) for sample in stochastic]
    update = finished.learner.update(later)
    assert update.fates == ["trained"] * 2
    assert 0 < update.report["learning_rate"] <= 1e-4  # and not at the ceiling that suits finished pictures


def test_the_pull_to_the_base_model_grows_with_a_levels_share_of_signal(rig):
    rig = rig("ddpm", algorithm="nft")
    answer, _ = rig.answer()
    shares = rig.sampler.pipeline.scheduler.alphas_cumprod[[750, 500, 250, 0]]
    found = [forward_update._firmness(noising.at_level(answer, level, seed=0)) for level in range(4)]
    assert found == pytest.approx((1 + 50 * shares).tolist(), rel=1e-4)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


MISSED = pytest.mark.xfail(reason="96 lone thumbs gain about 1.4 deviations here, where 24 picks gain 4.9")


@pytest.mark.parametrize(
    ("algorithm", "feedback"),
    [
        ("nft", "pick"),
        ("nft", "shuffled"),
        long("dpo", "pick"),
        pytest.param("nft", "thumb", marks=[pytest.mark.long, MISSED]),
    ],
)
def test_picks_and_lone_thumbs_teach_but_shuffled_picks_do_not(rig, algorithm, feedback):
    # A random denoiser heeds its adapter so little that the default rate, and not target_kl, would limit it.
    train = QUICK | {"batch_size": 16, "learning_rate": 0.03}
    rig = rig(algorithm=algorithm, steps=2, train=train)
    pass_channels_through(rig.sampler.pipeline.vae)  # a random one hides what the latents do
    chance = random.Random(0)

    def made(first, count):
        pairs = rig.answers([rig.run(first + at, rig.learner.weights) for at in range(count)])
        return [answer for answer, _ in pairs], np.array(
            [own[..., 0].mean() - own[..., 1].mean() for _, own in pairs]
        )

    before = made(10_000, 16)[1]
    paces = []
    for number in range(1, 7):
        answers, scores = made(100 * number, 16)
        rewards = (scores > np.median(scores)).astype(float)
        for start in range(0, 16, 4) if feedback != "thumb" else ():
            chosen = chance.randrange(4) if feedback == "shuffled" else scores[start : start + 4].argmax()
            rewards[start : start + 4] = np.arange(4) == chosen
            for answer in answers[start : start + 4]:
                answer.record.context.group_id = f"{number}-{start}"
        samples = [Sample(answer, float(rewards[at]), at) for at, answer in enumerate(answers)]
        update = rig.learner.update(samples)
        assert update.outcome == "published"
        paces.append(update.report["pace"])
        rig.learner.name_version(number)
    gain = (made(10_000, 16)[1].mean() - before.mean()) / before.std()
    print(gain, paces)
    if feedback != "shuffled":  # whose pace is a matter of chance in one run
        assert paces[-1] > paces[0]
    evidence = rig.scorer.recipe.own_update.evidence
    rig.learner.restore(rig.learner.weights, rig.learner.optimizer_state())
    assert rig.scorer.recipe.own_update.evidence == evidence != Evidence()
    assert gain < 1 if feedback == "shuffled" else gain > 2
