import pytest
import torch

from liveloop_core.config import TrainConfig
from liveloop_core.log.updates import UpdateLog
from liveloop_core.redis.lease import Lease
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.replicas import Replica, Replicas
from liveloop_policies import deltas
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import ComponentWeights, Weights, read_weights
from liveloop_trainer.checks.audit import Auditor
from liveloop_trainer.learner.optimizer import Optimizer
from liveloop_trainer.learner.update import Learner
from tests.core.helpers import POLICY
from tests.policies.helpers import generate, request, scored, start_scorer
from tests.serving import nudged
from tests.trainer.serving import Serving, assert_identical, state_of
from tests.trainer.test_learner import rewarded, step

FULL = TrainConfig(lora_rank=0, batch_size=8, learning_rate=1e-3)


def test_the_default_rate_is_lower_for_full_weights():
    assert TrainConfig(lora_rank=0).learning_rate == 1e-5 < TrainConfig(lora_rank=8).learning_rate


def test_steps_too_small_for_bfloat16_add_up():
    half, whole = (
        torch.nn.Parameter(torch.ones(4, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32)
    )
    optimizer, reference = Optimizer({"w": half}, {}), torch.optim.Adam([whole], 1e-4, betas=(0.0, 0.99))
    for number in range(100):
        for _ in range(2):
            optimizer.accumulate(half.sum() / 8)
        optimizer.step(1e-4, 1.0)
        whole.grad = torch.full((4,), 0.25)
        reference.step()
        assert number > 10 or half[0] == 1
        if number == 50:
            optimizer = Optimizer({"w": half}, optimizer.state())
    assert torch.allclose(optimizer.state()["w:master"], whole, atol=1e-6)
    assert torch.equal(half, whole.bfloat16()) and half[0] < 1


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "mixtral"])
def test_what_is_trained_is_what_is_served(folder_of, architecture):
    """Qwen and GPT-2 tie their heads, and transformers fuses Mixtral's experts as it loads them."""
    folder = folder_of(architecture)
    learner = Learner(start_scorer(folder, train=FULL), FULL.model_copy(update={"kl_penalty": 0.1}))
    with Serving(folder, train=FULL) as serving:
        before = serving.records(8)
        update = step(learner, rewarded(before))
        serving.sampler.load(serving.sampler.stage(learner.weights), update.probes)
        after = serving.records(8, 1)
    for records, options in ((after, {}), (before, {"base": True})):
        logged = [logprob for record in records for logprob in record.outputs[0].logprobs]
        assert scored(learner.scorer, records, **options) == pytest.approx(logged, abs=1e-4)
    assert scored(learner.scorer, before) != pytest.approx(logged, abs=1e-2)


def test_a_rejected_bfloat16_update_restores_the_masters_too(folder):
    learner = Learner(start_scorer(folder, train=FULL, dtype="bfloat16"), FULL)
    with Serving(folder, dtype="bfloat16") as serving:
        samples = rewarded(serving.records(8))
    step(learner, samples)
    before, learner.config = state_of(learner), FULL.model_copy(update={"reject_kl": 1e-12})
    assert learner.update(samples).outcome == "rejected"
    assert_identical(state_of(learner), before)
    assert any(name.endswith(":master") for name in before)
    assert any(name.endswith(":remainders") for name in before)


def test_a_restarted_trainer_goes_on_with_the_chain_of_deltas(loop, folder):
    for _ in range(2):
        with loop.trainer(lora_rank=0, learning_rate=1e-6):
            loop.train()
    first, second = (loop.registry.manifest(version).components[COMPONENT] for version in (1, 2))
    assert not second.weights.path and second.full.deltas[:-1] == list(first.full.deltas) != []
    scorer, manifest = start_scorer(folder, train=FULL), loop.registry.manifest(2)
    scorer.load(read_weights(loop.store, manifest, scorer.base_tensors))
    assert scored(scorer, manifest.probes) == pytest.approx(
        [p for r in manifest.probes for p in r.outputs[0].logprobs], abs=1e-5
    )


def test_an_answer_that_a_swap_cut_through_is_audited_span_by_span(folder, redis, store):
    learner, registry = Learner(start_scorer(folder, train=FULL), FULL), Registry(redis, store, POLICY)
    registry.open(learner.scorer.base, learner.scorer.components)
    with Serving(folder) as serving:
        (record,) = generate(serving.sampler, [request([1, 2, 3])])
    moved = nudged(learner.scorer.base_tensors(COMPONENT, "float32"), 0)
    learner.restore(Weights(1, {COMPONENT: ComponentWeights(moved)}), {})
    record.outputs[0].logprobs[5:] = scored(learner.scorer, [record])[5:]
    lease = Lease(redis, POLICY)
    assert lease.acquire()
    auditor = Auditor(learner, registry, UpdateLog(lease))
    assert not auditor.audit([Answer(record)]).passed
    record.outputs[0].spans.add(start=5, version=1)
    assert auditor.audit([Answer(record)]).error < 1e-5


def test_a_bfloat16_step_at_a_usual_rate_is_a_small_delta():
    """On weights as small as a new model's, which is the hard case: the smaller they are, the more change."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.nn.Parameter((0.02 * torch.randn(500_000, generator=generator)).bfloat16())
    optimizer = Optimizer({"w": weight}, {})
    for _ in range(5):
        old = {"w": weight.detach().clone()}
        optimizer.accumulate((weight * torch.randn(500_000, generator=generator)).sum())
        optimizer.step(1e-6, 1e9)
        frames = deltas.difference(old, {"w": weight.detach()})
        assert 0 < frames["w"].nbytes < 0.05 * weight.nbytes
        deltas.apply(old, frames)
        assert torch.equal(old["w"], weight)


def test_a_refused_chain_is_ended_by_a_snapshot(loop):
    with loop.trainer(lora_rank=0, learning_rate=1e-6):
        loop.train()
        records = loop.serving.records(4)
        Replicas(loop.client, POLICY).beat(Replica("r", 0, failed_version=1, error="corrupt"))
        loop.send(records)
        loop.settle()
    first, second = (loop.registry.manifest(version).components[COMPONENT] for version in (1, 2))
    assert (len(first.full.deltas), len(second.full.deltas)) == (1, 0)
