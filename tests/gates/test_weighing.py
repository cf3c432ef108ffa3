"""Real records under the real scorers, against independent references."""

import math
from itertools import product

import numpy as np
import pytest
import torch

from liveloop_core.gates.importance import estimate
from liveloop_core.log.step_rows import unpack
from liveloop_policies.diffusion.tensors import TensorReader
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_trainer.checks.off_policy import weigh_samples
from liveloop_trainer.learner.update import Learner
from tests.control.arena import BOX, Arena, Memory
from tests.diffusion.pipelines import Rig, build
from tests.gates.known_task import covers
from tests.policies.choosing import choice, reference_distribution
from tests.policies.helpers import (
    answers_of,
    generate,
    language_config,
    merged,
    prompt,
    random_weights,
    request,
    settings_of,
    start_scorer,
)
from tests.tiny_models import reference_logprobs
from tests.trainer.serving import BAD, GOOD, TWO_WAY, Serving

NAMES = list(map(str, range(1000)))
TWO, SHORT = {"type": "discrete", "n": 2}, {"batch_size": 128, "segment_length": 4}


@pytest.fixture(scope="module")
def language(folder):
    """The base model's sampler, a way to weigh a candidate against it, and the candidate as a plain model."""
    learner = Learner(start_scorer(folder), language_config(folder).train)
    candidate = random_weights(learner.scorer, 1, size=0.08)
    with Serving(folder, max_queue=1000) as serving:
        yield (
            serving.sampler,
            lambda samples: weigh_samples(learner, samples, candidate, Weights(), NAMES),
            merged(folder, candidate),
        )


def logprob(model, answer, **changes):
    asked, tokens = answer.record.language.prompt_token_ids, answer.output.language.token_ids
    return sum(reference_logprobs(model, asked, tokens, **settings_of(answer.record) | changes))


def test_a_tiny_models_log_gives_the_value_that_enumeration_gives(language, reference):
    sampler, weigh, candidate = language
    asked = prompt(3)
    requests = [request(asked, n=50, max_tokens=3, logit_bias=TWO_WAY, seed=seed) for seed in range(16)]
    answers = answers_of(generate(sampler, requests))
    samples = [
        Sample(answer, list(answer.output.language.token_ids).count(GOOD), at)
        for at, answer in enumerate(answers)
    ]

    def value(model):
        settings = settings_of(answers[0].record)
        return sum(
            tokens.count(GOOD) * math.exp(sum(reference_logprobs(model, asked, tokens, **settings)))
            for tokens in product((GOOD, BAD), repeat=3)
        )

    found, gain = estimate(weigh(samples)), value(candidate) - value(reference)
    assert covers(found.candidate, value(candidate)) and covers(found.difference, gain)
    assert not covers(found.difference, 0) and not covers(found.candidate, value(reference))
    assert covers(found.mean_weight, 1) and found.outside_support == 0


def test_an_episode_has_one_weight_and_a_user_is_one_unit(language, reference):
    sampler, weigh, candidate = language
    answers = answers_of(generate(sampler, [request(prompt(3, at), max_tokens=2) for at in range(7)]))
    for at in (0, 3):
        answers[at].record.context.user = "ann"
    places = [(5.0, 0, 0, 0), (2.0, 0, 0, 1), (1.0, 0, 1, 0), (0.0, 1), (0.0, 2), (0.0, 3), (None, 4)]
    weighed = weigh([Sample(answer, *place) for answer, place in zip(answers, places, strict=True)])
    ratios = [logprob(candidate, answer) - logprob(reference, answer) for answer in answers]
    assert [own.candidate for own in weighed] == pytest.approx([sum(ratios[:2]), *ratios[2:6]], abs=1e-3)
    assert [own.live for own in weighed] == pytest.approx([0] * 5, abs=1e-3)
    assert [own.reward for own in weighed] == [5, 1, 0, 0, 0]
    assert len({own.unit for own in weighed[:3]}) == 1 and len({own.unit for own in weighed}) == 3


def test_the_mass_outside_is_that_of_the_tokens_and_options_that_were_cut_off(language, reference):
    sampler, weigh, candidate = language
    asked = prompt(3)
    tokens, option = answers_of(
        generate(sampler, [request(asked, max_tokens=1, top_k=4), choice(asked, top_k=2, temperature=9.0)])
    )
    options = [list(own.token_ids) for own in option.record.language.options]

    def inside(model):
        settings, kept = settings_of(tokens.record) | {"top_k": 0}, tokens.output.language.supports[0].ids
        chances = reference_distribution(model, asked, options, 9.0)
        return [
            sum(math.exp(*reference_logprobs(model, asked, [token], **settings)) for token in kept),
            sum(math.exp(chances[at]) for at in option.output.alternatives[0].ids),
        ]

    weighed = weigh([Sample(tokens, 0.0, 0), Sample(option, 0.0, 1)])
    assert np.exp([own.candidate_inside for own in weighed]) == pytest.approx(inside(candidate), rel=1e-3)
    assert np.exp([own.live_inside for own in weighed]) == pytest.approx(inside(reference), rel=1e-3)
    assert max(inside(candidate)) < 0.99 and tokens.output.language.supports


def test_a_segment_is_weighed_by_its_sampled_actions_and_earns_their_rewards():
    arena = Arena(Memory, observation_space=BOX, action_space=TWO, train=SHORT)
    samples, noise = arena.play(), torch.Generator().manual_seed(0)
    tensors = {
        name: tensor + 0.2 * name.endswith("weight") * torch.randn(tensor.shape, generator=noise)
        for name, tensor in arena.sampler.base_tensors("actor").items()
    }
    arena.sampler.load(candidate := Weights(1, {"actor": ComponentWeights(tensors)}), [])
    samples[0].answer.output.uncredited.append(1)
    weighed = weigh_samples(arena.learner, samples, candidate, Weights(), NAMES)
    for sample, own in zip(samples, weighed, strict=True):
        logged = unpack(sample.answer.record.control)
        again = logged[:-1].copy()
        arena.sampler.act(again, np.zeros((len(again), 0), np.float32), 1)
        taken = again["distribution"][range(len(again)), logged["action"][:-1, 0].astype(int)]
        ratios = np.delete(taken - logged["logprob"][:-1], list(sample.answer.output.uncredited))
        assert (own.candidate, own.live) == pytest.approx((ratios.sum(), 0), abs=1e-4)
        assert own.reward == logged["reward"][1:].sum()
    assert len({own.unit for own in weighed}) == len({s.answer.record.context.episode_id for s in samples})
    assert np.std([own.candidate for own in weighed]) > 0.1 and any(own.reward for own in weighed)


def test_a_pictures_weight_is_the_ratio_of_whole_densities(tmp_path, store):
    rig = Rig(build("ddpm", tmp_path / "ddpm"), store)
    samples, candidate = rig.samples([0.0, 1.0]), rig.shaken()

    @torch.no_grad()
    def density(weights, answer):
        rig.scorer.load(weights)
        steps = list(answer.output.diffusion.steps)
        return sum(
            torch.distributions.Normal(mean.double(), step.transition.deviation)
            .log_prob(TensorReader(store)(step.after).double())
            .sum()
            .item()
            for step, mean in zip(steps, rig.scorer._means(steps, base=False), strict=True)
        )

    expected = [density(candidate, s.answer) - density(Weights(), s.answer) for s in samples]
    weighed = weigh_samples(rig.learner, samples, candidate, Weights(), NAMES)
    assert [own.candidate for own in weighed] == pytest.approx(expected, abs=1e-3)
    assert min(map(abs, expected)) > 0.01
