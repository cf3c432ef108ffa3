"""The distillation loss against a whole vocabulary, and learning from a teacher's logged scores."""

import math
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.ledger_pb2 import TeacherScores
from liveloop_trainer.algorithms.distillation import importance_weights, shift, tilted
from liveloop_trainer.fitting import anchoring
from tests.learning.test_memory import ROWS, LiveLogits
from tests.learning.world import World
from tests.policies.helpers import END_OF_TURN_ID, answers_of, generate, limit_logits, prompt, request
from tests.tiny_models import build_tiny_model, plain_model, reference_distributions, with_adapter
from tests.trainer.serving import assert_identical


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Surer of itself than a random model is, as a real one would be."""
    model = plain_model(build_tiny_model(tmp_path_factory.mktemp("teacher"), seed=1))
    model.lm_head.weight.data *= 3
    return model


def whole(model, answer):
    tokens = list(answer.output.language.token_ids)
    return torch.stack(reference_distributions(model, list(answer.record.language.prompt_token_ids), tokens))


@torch.no_grad()
def scores_of(model, answer, top_k=20):
    rows = whole(model, answer)
    top = rows.topk(top_k)
    sampled = rows[range(len(rows)), list(answer.output.language.token_ids)]
    return TeacherScores(
        sampled=sampled.tolist(),
        top_k=top_k,
        ids=top.indices.flatten().tolist(),
        logprobs=top.values.flatten().tolist(),
    )


def taught(model, answers):
    return [Sample(answer, None, at, teacher=scores_of(model, answer)) for at, answer in enumerate(answers)]


def losses(scorer, answer, scores):
    shown, lesson = scorer.recipe.taught(answer, scores)
    return scorer.score([replace(shown.answer, is_anchor=True)], since=lesson.outline).own_loss


@pytest.mark.parametrize("top_k", [0, 1, 20, None])
def test_the_loss_is_the_whole_kl_less_that_within_the_rest(folder, teacher, top_k):
    student = plain_model(folder).requires_grad_()
    with World(folder, lora_rank=0) as world:
        scorer = world.learner.scorer
        limit_logits(scorer, 4)
        # The sampling settings must not show in the loss.
        [answer] = answers_of(generate(world.sampler, [request(prompt(5), max_tokens=9, top_k=5)]))
        top_k = student.config.vocab_size if top_k is None else top_k
        loss = losses(scorer, answer, scores_of(teacher, answer, top_k))
        loss.sum().backward()
        gradient = scorer.parameters()["lm_head.weight"].grad

    wanted = whole(teacher, answer).detach().double()
    had = whole(student, answer).double()
    exact = (wanted.exp() * (wanted - had)).sum(1)
    errors = []
    rests = []
    for token, own, other in zip(answer.output.language.token_ids, wanted, had, strict=True):
        rest = sorted(set(range(len(own))) - {token, *own.topk(top_k).indices.tolist()})
        within = own[rest].softmax(0) @ (own[rest].log_softmax(0) - other[rest].log_softmax(0))
        rests.append(own[rest].exp().sum())
        errors.append(rests[-1] * within)
    assert loss.tolist() == pytest.approx((exact - torch.stack(errors)).tolist(), abs=1e-4)

    # A logit's gradient is its row of the head's, over the length of features that are normalised.
    exact.sum().backward()
    missed = (gradient - student.lm_head.weight.grad).norm(dim=1).sum()
    longest = student.model.norm.weight.abs().max() * math.sqrt(student.config.hidden_size)
    assert missed <= 2 * sum(rests) * longest + 1e-3
    assert top_k < 20 or missed < gradient.norm(dim=1).sum() / 5


def test_odd_scores_are_made_a_distribution(folder):
    with World(folder) as world:
        [answer] = world.ask([world.question(50)], tokens=3)
        first = answer.output.language.token_ids[0]
        scores = TeacherScores(
            sampled=[math.log(0.25), -math.inf],
            top_k=3,
            ids=[first, 99_999, 0, 7, 7, 8],
            logprobs=[math.log(0.25), math.log(0.5), -math.inf, 0, 0, 3],
        )
        shown, lesson = world.learner.scorer.recipe.taught(answer, scores)
        rows = [{int(id): p for id, p in row.view(-1, 2).tolist() if p} for row in lesson.outline]
        assert rows == [{first: pytest.approx(0.25)}, {7: 0.5, 8: 0.5}]
        assert shown.answer.output.delivered == 2
        assert world.learn([Sample(answer, None, teacher=scores)]).fates == ["trained"]


def test_a_place_is_weighed_by_the_step_that_led_to_it():
    now = torch.tensor([0.1, 0.9, 0.5]).log()
    logged = torch.tensor([0.2, 0.1, 0.1]).log()
    assert importance_weights(now, logged, 2).tolist() == pytest.approx([1, 0.5, 2])


def test_the_tilt_is_the_one_nearest_to_the_teacher():
    generator = torch.Generator().manual_seed(0)
    student, teacher, blank = torch.randn(3, 50, 6, generator=generator).double().softmax(-1)
    shifts = shift(teacher, blank)
    every = (student.log() + torch.linspace(0, 1, 2001)[:, None, None] * shifts).log_softmax(-1)
    nearest = every[(teacher * every).sum(-1).argmax(0), range(50)].exp()
    assert torch.allclose(tilted(student, teacher, shifts), nearest, atol=1e-3)
    assert torch.allclose(tilted(blank, teacher, shifts), teacher, atol=1e-2)
    assert torch.allclose(tilted(teacher, teacher, shifts), teacher)
    assert torch.allclose(tilted(student, teacher, shift(teacher, teacher)), student)


def test_the_logits_of_a_long_lesson_never_exist_at_once(folder, teacher):
    def peak(tokens):
        with World(folder) as world:
            scorer = world.learner.scorer
            limit_logits(scorer, ROWS)
            never_ends = dict.fromkeys([*world.sampler.tokenizer.all_special_ids, END_OF_TURN_ID], -100.0)
            asked = request(prompt(4), max_tokens=tokens, logit_bias=never_ends)
            samples = taught(teacher, answers_of(generate(world.sampler, [asked])))
            with LiveLogits(scorer._network.head.vocabulary) as logits:
                assert world.learner.update(samples).outcome == "published"
        assert logits.most_rows == ROWS
        return logits.peak

    assert 0 < peak(12 * ROWS) <= peak(3 * ROWS)


@pytest.mark.parametrize("train", [{}, {"algorithm": "ppo"}, {"lora_rank": 0}], ids=str)
def test_a_teacher_alone_teaches(folder, teacher, train):
    with World(folder, **train) as world:
        held_out = world.ask([[50, 51]] * 8, tokens=1)
        for _ in range(4):
            update = world.learn_and_keep(taught(teacher, world.ask([[50, 51]] * 8, tokens=2)))
            assert update.fates == ["trained"] * 8
            assert update.report["kl"] <= 0.15 and update.report["parity_kl"] < 1e-6
        assert update.replayed and update.report["taught"] == 8 and update.report["teacher_gap"] > 0
        tensors = world.learner.weights.components["transformer"].tensors
    after = plain_model(folder)
    if train.get("lora_rank") == 0:
        after.load_state_dict(tensors)
    else:
        after = with_adapter(folder, tensors, 4, 8)

    def kl(student):
        pairs = [(whole(teacher, answer), whole(student, answer)) for answer in held_out]
        return fmean((wanted.exp() * (wanted - had)).sum().item() for wanted, had in pairs)

    assert kl(after) < kl(plain_model(folder)) - 0.5


@pytest.mark.parametrize(("rated", "times"), [(0, 4), (16, 2.5)])
def test_steps_are_longer_by_the_teachers_share_of_the_feedback(folder, teacher, rated, times):
    with World(folder, learning_rate=1e-5, replay=0) as world:
        samples = taught(teacher, world.ask([[50, 51]] * 16, tokens=1))
        samples[:rated] = [replace(own, reward=float(at % 2)) for at, own in enumerate(samples[:rated])]
        assert world.learn(samples).report["learning_rate"] == pytest.approx(times * 1e-5)


def test_the_base_model_does_not_pull_against_a_teacher(folder, teacher, monkeypatch):
    def weights(pull):
        monkeypatch.setattr(anchoring, "_WEIGHT", pull)
        with World(folder, learning_rate=1e-4, replay=0) as world:
            for _ in range(2):
                update = world.learn(taught(teacher, world.ask([[50, 51]] * 4, tokens=1)))
            assert update.report["drift"] > 0  # it is still measured
            return world.learner.weights.components["transformer"].tensors

    assert_identical(weights(pull=2), weights(pull=0))


def test_a_teacher_that_is_the_student_moves_nothing(folder):
    with World(folder) as world:
        update = world.learn(taught(plain_model(folder), world.ask([[50, 51]] * 4, tokens=3)))
    assert (update.outcome, update.fates) == ("no_signal", ["no_signal"] * 4)
