import copy
import math
import random
from statistics import fmean

import pytest
import torch

from liveloop_core.config import TrainConfig
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights, read_tensors, read_weights, write_component, write_tensors
from liveloop_proto.v1.version_pb2 import Manifest
from liveloop_trainer.checks.guards import measure_parity
from liveloop_trainer.learner.rows import Rows
from liveloop_trainer.learner.update import Learner
from tests.policies.helpers import (
    END_OF_TEXT_ID,
    END_OF_TURN_ID,
    answers_of,
    generate,
    merged,
    mixed_requests,
    random_weights,
    start_scorer,
    tokens_of,
)
from tests.tiny_models import reference_logprobs
from tests.trainer.serving import GOOD, TWO_WAY, Serving, assert_identical, state_of


@pytest.fixture
def start_learner(folder):
    def start(device="cpu", dtype="float32", **settings):
        config = TrainConfig(**{"batch_size": 16, "learning_rate": 3e-3, "lora_rank": 4} | settings)
        return Learner(start_scorer(folder, train=config, device=device, dtype=dtype), config)

    return start


def rewarded(records, rewards=None):
    answers = [(group, answer) for group, record in enumerate(records) for answer in answers_of([record])]
    rewards = rewards or [at % 3 for at in range(len(answers))]
    return [Sample(a, value, group, a.index) for (group, a), value in zip(answers, rewards, strict=True)]


def step(learner, samples):
    update = learner.update(samples)
    assert update.outcome == "published", update.report
    learner.name_version(learner.weights.version + 1)
    return update


def learn(learner, serving, score, updates=20, lag=0, n=1, distort=None, **settings):
    """The mean score on new prompts, before and after. Each version is verified and served, `lag` late."""

    def measure():
        return fmean(map(score, tokens_of(serving.records(128, learner.weights.version, **settings))))

    before = measure()
    for _ in range(updates):
        records = serving.records(16 // n, max(0, learner.weights.version - lag), n=n, **settings)
        rewards = list(map(score, tokens_of(records)))
        update = learner.update(rewarded(records, distort(rewards) if distort else rewards))
        assert update.outcome in ("published", "no_signal"), update.report
        if update.outcome == "published":
            learner.name_version(learner.weights.version + 1)
            serving.sampler.load(learner.weights, update.probes)
    return before, measure()


def share_good(tokens):
    return tokens.count(GOOD) / len(tokens)


@pytest.mark.parametrize(
    ("algorithm", "n", "lag"), [("reinforce", 1, 0), ("reinforce", 1, 4), ("grpo", 4, 0), ("grpo", 1, 0)]
)
def test_it_learns_from_prompts_seen_once_in_groups_and_several_versions_late(
    start_learner, serving, algorithm, n, lag
):
    learner = start_learner(algorithm=algorithm)
    before, after = learn(learner, serving, share_good, n=n, lag=lag, logit_bias=TWO_WAY)
    assert before < 0.65 and after > 0.8


@pytest.mark.parametrize(("algorithm", "n"), [("reinforce", 1), ("grpo", 4)])
def test_shuffled_rewards_teach_nothing(start_learner, serving, algorithm, n):
    rng, learner = random.Random(0), start_learner(algorithm=algorithm)
    before, after = learn(
        learner, serving, share_good, n=n, distort=lambda r: rng.sample(r, len(r)), logit_bias=TWO_WAY
    )
    assert after < before + 0.25


def test_grpo_learns_where_each_prompt_has_rewards_of_its_own_level(start_learner, serving):
    def with_levels(rewards):
        return [reward + 1000 * (at // 4) for at, reward in enumerate(rewards)]

    learner = start_learner(algorithm="grpo")
    _, after = learn(learner, serving, share_good, n=4, distort=with_levels, logit_bias=TWO_WAY)
    assert after > 0.8


@pytest.mark.parametrize("end", [END_OF_TEXT_ID, END_OF_TURN_ID], ids=["also the pad token", "a second one"])
def test_rewarded_stopping_is_learned(start_learner, serving, end):
    bias = {GOOD: 20.0, end: 19.0}
    before, after = learn(start_learner(), serving, lambda tokens: float(tokens == [end]), logit_bias=bias)
    assert before < 0.5 and after > 0.7


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kl_penalty": 0.5},
        *({"algorithm": name, "passes": 1, "minibatches": 1} for name in ("ppo", "gspo")),
    ],
)
def test_the_size_of_a_micro_batch_does_not_change_the_update(start_learner, serving, settings):
    samples, found = rewarded(generate(serving.sampler, mixed_requests())), []
    samples[0].answer.record.context.task = "rare" if "algorithm" in settings else ""
    for budget in (1, 40, 4096):
        learner = start_learner(micro_batch_tokens=budget, entropy_cap=9.0, **settings)
        learner.restore(random_weights(learner.scorer, 1), {})
        report = step(learner, samples).report
        found.append((len(learner.scorer.split([s.answer for s in samples])), report, state_of(learner)))
    assert found[0][0] > found[1][0] > found[2][0] == 1
    for _, report, state in found[1:]:
        for name in ("grad_norms", "kl", "entropy", "behaviour_kl", "loss_mass"):
            assert report[name] == pytest.approx(found[0][1][name], rel=1e-3)
        # Adam's first step is the gradient's sign, so its second moment is the stricter comparison.
        for name in [name for name in state if name.endswith(":exp_avg_sq")]:
            torch.testing.assert_close(state[name].sqrt(), found[0][2][name].sqrt(), atol=1e-6, rtol=1e-3)
        torch.testing.assert_close(state, found[0][2], atol=3e-4, rtol=0)


def test_the_kl_penalty_keeps_the_policy_nearer_the_base(start_learner, serving):
    before, after = learn(start_learner(kl_penalty=10.0), serving, share_good, logit_bias=TWO_WAY)
    assert abs(after - before) < 0.2


def test_parity_holds_with_mixed_settings_and_the_probes_are_those_of_the_new_weights(
    start_learner, serving, folder
):
    learner = start_learner()
    update = step(learner, rewarded(generate(serving.sampler, mixed_requests())))
    assert update.report["parity_error"] < 1e-4
    assert update.report["effective_sample_share"] == pytest.approx(1, abs=1e-4)
    assert update.report["kl"] > 0 and update.probes
    for probe in update.probes:
        tokens = probe.language.prompt_token_ids, probe.outputs[0].language.token_ids
        expected = reference_logprobs(merged(folder, learner.weights), *tokens)
        assert list(probe.outputs[0].logprobs) == pytest.approx(expected, abs=1e-4)


def test_a_small_batch_takes_a_small_step(start_learner, serving):
    learner = start_learner()
    before = state_of(learner)
    step(learner, rewarded(serving.records(4)))
    moved = max((state_of(learner)[name] - before[name]).abs().max().item() for name in before)
    assert moved == pytest.approx(3e-3 * 4 / 16, rel=1e-3)


def test_only_stale_answers_are_dropped_as_stale(start_learner, serving):
    learner = start_learner()
    step(learner, rewarded(serving.records(4)))
    records = serving.records(4)
    records[1].outputs[0].logprobs[:] = [-0.01] * 3
    assert step(learner, rewarded(records)).fates == ["trained", "stale", "trained", "trained"]


def test_a_batch_whose_only_other_reward_is_stale_has_no_signal(start_learner, serving):
    learner = start_learner()
    step(learner, rewarded(serving.records(4)))
    records = serving.records(4)
    records[0].outputs[0].logprobs[:] = [-0.01] * 3
    assert learner.update(rewarded(records, [0, 1, 1, 1])).fates == ["stale"] + ["no_signal"] * 3


EITHER_LOSS = pytest.mark.parametrize("rewards", [None, [0, 1] * 8], ids=["policy gradient", "likelihood"])


class TestNothingMoves:
    """After an update that is not published, the learner goes on as if the batch had never come."""

    @pytest.fixture
    def check(self, start_learner, serving):
        def check(spoil, outcome, fate, rewards=None, **settings):
            learner, twin = start_learner(**settings), start_learner(**settings)
            first, last = rewarded(serving.records(2)), rewarded(serving.records(2))
            step(twin, first)
            probes = step(learner, first).probes
            serving.sampler.load(learner.weights, probes)
            samples, weights = rewarded(serving.records(16, 1, logit_bias=TWO_WAY), rewards), learner.weights
            with pytest.MonkeyPatch.context() as patch:
                spoil(learner, [sample.answer for sample in samples], patch)
                update = learner.update(samples)
            assert (update.outcome, update.fates, update.probes) == (outcome, [fate] * 16, [])
            assert learner.weights is weights
            assert_identical(state_of(learner), state_of(twin))
            twin.feedback = learner.feedback  # which remembers every batch
            step(learner, last), step(twin, last)
            assert_identical(state_of(learner), state_of(twin))
            return update.report.get("reason")

        return check

    @pytest.mark.parametrize("algorithm", ["reinforce", "grpo", "ppo", "vtrace"])
    def test_on_a_constant_reward(self, check, algorithm):
        rewards = [0.3, 0.1 + 0.2] * 8
        check(lambda *_: None, "no_signal", "no_signal", rewards, algorithm=algorithm, kl_penalty=0.1)

    @EITHER_LOSS
    @pytest.mark.parametrize("number", [math.nan, math.inf])
    def test_on_a_non_finite_gradient(self, check, number, rewards):
        def spoil(learner, _, patch):
            hook = next(iter(learner.scorer.parameters().values())).register_hook(
                lambda gradient: hook.remove() or torch.full_like(gradient, number)
            )

        assert "non-finite" in check(spoil, "rejected", "rejected", rewards)

    @EITHER_LOSS
    def test_on_failed_parity(self, check, rewards):
        def spoil(_, answers, patch):
            for answer in answers:
                answer.output.logprobs[0] -= 0.03

        assert "differ by a KL of 0.00015" in check(spoil, "rejected", "parity_failed", rewards)

    @EITHER_LOSS
    def test_on_too_large_a_kl(self, check, rewards):
        def spoil(learner, _, patch):
            harsh = learner.config.model_copy(update={"learning_rate": 0.3, "reject_kl": 0.01})
            patch.setattr(learner, "config", harsh)

        assert "lower train.learning_rate" in check(spoil, "rejected", "rejected", rewards)

    def test_when_every_answer_is_stale(self, check):
        def spoil(_, answers, patch):
            for answer in answers:
                answer.output.spans[0].version, answer.output.logprobs[:] = 0, [-1e-4] * 3

        check(spoil, "stale", "stale", kl_mask=0.01)

    @EITHER_LOSS
    def test_when_memory_runs_out_in_the_middle_of_a_batch(self, check, rewards):
        def spoil(learner, _, patch):
            passes = [learner.scorer.score] * 3

            def score(answers, **options):
                if not passes:
                    raise torch.OutOfMemoryError("out of\nmemory")
                return passes.pop()(answers, **options)

            patch.setattr(learner.scorer, "score", score)

        assert check(spoil, "rejected", "rejected", rewards, micro_batch_tokens=8) == "out of memory"


def test_a_run_restored_from_the_store_equals_an_uninterrupted_one(start_learner, serving, store):
    batches, learner = [rewarded(serving.records(8)) for _ in range(4)], start_learner()
    for samples in batches[:2]:
        step(learner, samples)
    components = {
        name: write_component(store, "a", 2, part) for name, part in learner.weights.components.items()
    }
    weights = read_weights(store, Manifest(version=2, components=components))
    optimizer_state = read_tensors(store, write_tensors(store, "a", learner.optimizer_state()))
    restored, forgetful = start_learner(seed=1, lora_rank=2), start_learner()
    restored.restore(weights, optimizer_state)
    forgetful.restore(weights, {})
    for samples in batches[2:]:
        step(learner, samples), step(restored, samples), step(forgetful, samples)
    assert_identical(state_of(restored), state_of(learner))
    name = next(iter(learner.scorer.parameters()))
    assert not torch.equal(state_of(forgetful)[name], state_of(learner)[name])


def test_an_audit_under_older_weights_leaves_training_as_it_was(start_learner, serving):
    learner, twin, records = start_learner(), start_learner(), serving.records(8)
    step(learner, rewarded(records)), step(twin, rewarded(records))
    rows = Rows(learner.scorer, answers_of(records))

    def parity(weights):
        return measure_parity({0: learner.forward_under(weights, rows, rows.all)}, learner.config)

    assert not parity(learner.weights).passed
    assert not parity(random_weights(start_learner(lora_rank=2).scorer, 9)).passed
    assert parity(Weights()).error < 1e-4
    step(learner, rewarded(records)), step(twin, rewarded(records))
    assert_identical(state_of(learner), state_of(twin))


@pytest.mark.parametrize("temperature", [1, 0.2, 0.1])
def test_parity_in_bfloat16_allows_for_the_temperature_and_still_finds_faults(
    start_learner, folder, temperature
):
    learner = start_learner(dtype="bfloat16")
    with Serving(folder, dtype="bfloat16") as serving:
        records = serving.records(32, max_tokens=8, temperature=temperature, top_p=0.9)

    def passes():
        rows = Rows(learner.scorer, answers_of(records))
        return measure_parity({0: rows.forward(rows.all)}, learner.config).passed

    honest = list(map(copy.deepcopy, records))
    noise = random.Random(0)
    for answer in answers_of(records):  # as far as a real model's logits round
        logged = answer.output.logprobs
        logged[:] = [min(0, each + noise.gauss(0, 0.04 / temperature)) if each else 0 for each in logged]
    assert passes()

    records[:] = honest
    learner.scorer.load(random_weights(learner.scorer, 1, size=0.1))  # which the server has not bound
    assert not passes()

    learner.scorer.load(Weights())
    for record in records:  # whose cache held another prompt
        record.language.prompt_token_ids[0] += 1
    assert not passes()


NEEDS_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def test_it_learns_in_bfloat16_with_float32_adapters(start_learner, folder, device):
    learner = start_learner(device, "bfloat16")
    with Serving(folder, device=device, dtype="bfloat16", cache_tokens=4096) as serving:
        before, after = learn(learner, serving, share_good, logit_bias=TWO_WAY)
    assert before < 0.65 and after > 0.8
    assert {(p.device.type, p.dtype) for p in learner.scorer.parameters().values()} == {
        (device, torch.float32)
    }
