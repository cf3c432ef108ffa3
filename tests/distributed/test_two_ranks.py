"""A learner on two gloo processes, against one in a single process. `-s` shows the gaps."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.versions.store import Store
from liveloop_policies.families import make_scorer
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_proto.v1.ledger_pb2 import TeacherScores
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.feedback.trust import HintEvidence, Votes
from liveloop_trainer.learner.compact_state import unpack_master
from liveloop_trainer.learner.rows import Rows
from liveloop_trainer.learner.steps import Journal
from liveloop_trainer.learner.update import Learner
from tests.diffusion.pipelines import Rig, build, table
from tests.distributed.comparing import (
    LIMIT,
    afresh,
    assert_alike,
    largest_gap,
    stored_state,
    uneven_samples,
    weights_of,
)
from tests.distributed.rig import Probed, start_job
from tests.policies.helpers import random_weights, start_scorer
from tests.trainer.serving import assert_identical
from tests.trainer.test_learner import step

RATE = 1e-4
TRAIN = {"batch_size": 16, "learning_rate": RATE, "micro_batch_tokens": 64, "entropy_cap": 9.0}
SEVERAL_STEPS = {"passes": 2, "minibatches": 3, "momentum": 0.5, "checkpoint_interval": 0}
LANGUAGE = {
    "lora": ("llama", {"lora_rank": 3}),
    "full": ("llama", {"lora_rank": 0}),
    "recomputed": ("llama", {"lora_rank": 0, "gradient_checkpointing": True}),
    "half": ("llama", {"lora_rank": 0}),
    "one-row": ("gpt2", {"lora_rank": 1, "gradient_checkpointing": True}),
    "tied": ("gemma2", {"lora_rank": 0}),
    "experts": ("mixtral", {"lora_rank": 0}),
    "unpacked": ("mamba", {"lora_rank": 2}),
}
DIFFUSION = {
    "clips-lora": {"lora_rank": 2, "micro_batch_steps": 2, "kl_penalty": 0.1},
    "clips-full": {"lora_rank": 0, "layers": "blocks", "passes": 2, "minibatches": 2},
    "clips-finished": {"algorithm": "dpo", "lora_rank": 2, "micro_batch_steps": 2},
}


@pytest.fixture(scope="module")
def job(folder_of, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    policies = {
        name: {"kind": "language", "model": str(folder_of(kind)), "device": "cpu", "train": TRAIN | train}
        for name, (kind, train) in LANGUAGE.items()
    }
    policies["half"]["dtype"] = "bfloat16"
    policies["absent"] = policies["lora"] | {"model": str(root / "nowhere")}
    for name, train in DIFFUSION.items():
        policies[name] = table(
            root / "wan2.2", device="cpu", train={"learning_rate": RATE, "batch_size": 3} | train
        )
    with start_job(policies, root / "store") as job:
        yield job


@pytest.fixture(scope="module")
def start(job):
    """A sharded learner, its twin in one process, and a batch."""
    samples_of = cache(lambda model, dtype: uneven_samples(model, dtype=dtype))

    @cache
    def twin(name):
        policy = job.config.policies[name]
        plain = policy.train.model_copy(update={"gradient_checkpointing": False})
        return Learner(make_scorer(policy.model_copy(update={"train": plain})), plain)

    def start(name, **train):
        policy, learners = job.config.policies[name], (job.learner(name), twin(name))
        for learner in learners:
            afresh(learner, **train).scorer.micro_batch_limit = policy.train.micro_batch_tokens
        return *learners, samples_of(policy.model, policy.dtype)

    return start


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def assert_same_update(learner, twin, samples):
    update, expected = step(learner, samples), step(twin, samples)
    assert update.fates == expected.fates and update.report.keys() == expected.report.keys()
    for name in ("grad_norms", "entropy", "loss_mass", "learning_rate"):
        assert update.report[name] == pytest.approx(expected.report[name], rel=1e-3)
    assert update.report["stop_reason"] == expected.report["stop_reason"]
    assert update.report["kl"] == pytest.approx(expected.report["kl"], rel=1e-2, abs=1e-6)
    for probe, its in zip(update.probes, expected.probes, strict=True):
        assert list(probe.outputs[0].logprobs) == pytest.approx(list(its.outputs[0].logprobs), abs=1e-4)


@contextmanager
def watched(learner, rank=1, **fault):
    """Yields a list that gains, at the end, the tokens of each rank's passes."""
    settings = [fault.get("memory"), fault.get("where", "forward"), fault.get("spared", 0)]
    learner.scorer.call_each(Probed.watch, lambda at: settings if at == rank else [])
    try:
        yield (passes := [])
    finally:
        passes += learner.scorer.call(Probed.unwatch)


@pytest.mark.parametrize("name", ["lora", "full"])
@pytest.mark.parametrize(
    "train",
    [
        {"algorithm": "reinforce"},
        {"algorithm": "ppo"} | SEVERAL_STEPS,
        long({"algorithm": "grpo", "kl_penalty": 0.1}),
        long({"algorithm": "gspo"} | SEVERAL_STEPS),
    ],
    ids=lambda train: train["algorithm"],
)
def test_two_ranks_give_the_update_of_one_process(job, start, name, train, request):
    learner, twin, samples = start(name, **train)
    before = weights_of(twin)
    for _ in range(2):
        assert_same_update(learner, twin, samples)
    assert largest_gap(weights_of(twin), before) > 15 * LIMIT
    assert_alike(learner, twin, job.store, request.node.callspec.id)


@pytest.mark.parametrize("name", ["lora", long("full")])
def test_so_they_do_from_written_feedback_and_a_teacher(job, start, name):
    learner, twin, samples = start(name)
    mixed = []
    for at, sample in enumerate(samples[:9]):
        scores = TeacherScores(sampled=[-2.0] * 2, top_k=1, ids=[at] * 2, logprobs=[-1.0] * 2)
        own = [{"teacher": scores, "reward": None}, {"feedback": f"Not {at}."}, {}][at % 3]
        mixed.append(replace(sample, **own))
    for each in (learner, twin):
        each.feedback = FeedbackHistory(hints=HintEvidence(count=100, fit=Votes(100), moved=1))
    before = weights_of(twin)
    update, expected = step(learner, mixed), step(twin, mixed)
    assert update.fates == expected.fates == ["trained"] * 9
    assert update.report["hints_used"] == expected.report["hints_used"] > 0
    assert update.report["grad_norms"] == pytest.approx(expected.report["grad_norms"], rel=1e-3)
    assert (
        largest_gap(weights_of(twin), before)
        > 5 * LIMIT
        > 5 * largest_gap(weights_of(learner), weights_of(twin))
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["recomputed", "one-row", "tied", "experts", "unpacked"])
def test_so_they_do_for_other_kinds_of_model(job, start, name):
    learner, twin, samples = start(name)
    assert_same_update(learner, twin, samples)
    assert_alike(learner, twin, job.store, name)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*returned a view tensor")
@pytest.mark.parametrize("name", DIFFUSION)
def test_so_they_do_for_diffusion_with_two_denoisers(job, name):
    policy = job.config.policies[name]
    if not (folder := Path(policy.model)).exists():
        build("wan2.2", folder)
    is_finished = policy.train.learns_from_finished
    rig = Rig(folder, job.store, device="cpu", algorithm=policy.train.algorithm)
    samples = rig.samples([0, 1, 3])
    if is_finished:  # a pick among three, and three lone ratings
        picked = [rig.answer(seed)[0] for seed in (3, 4, 5)]
        for at, answer in enumerate(picked):
            answer.record.context.group_id = "pick"
            samples.append(replace(samples[at], answer=answer, reward=float(at == 1), group=1))
    learner, twin = job.learner(name), Learner(make_scorer(policy, job.store), policy.train)
    for _ in range(2):
        update, expected = step(learner, samples), step(twin, samples)
    assert update.report["grad_norms"] == pytest.approx(expected.report["grad_norms"], rel=1e-3)
    assert len(update.probes) == len(expected.probes) == len(learner.weights.components) == 2
    assert_alike(learner, twin, job.store, name)
    whole = [Rows(each.scorer, [sample.answer for sample in samples]) for each in (learner, twin)]
    found, wanted = (rows.forward(rows.all).scores.logprobs.tolist() for rows in whole)
    assert found == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("loss", ["supervised", "preference"])
def test_a_lone_correction_leaves_a_rank_idle_and_counts_once(job, start, loss):
    learner, twin, (sample, *_) = start("full", correction_loss=loss, batch_size=1)
    edited = replace(sample, reward=None, correction=twin.scorer.corrected(sample.answer, "hello world"))
    assert_same_update(learner, twin, [edited])
    assert_alike(learner, twin, job.store, loss)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_a_step_that_goes_too_far_is_shortened_or_undone_on_both(job, start, name):
    audited = {"algorithm": "vtrace", "critic_epochs": 1}  # in full, where a screen would read a part
    _, twin, samples = start(name, reject_kl=1e-12, **audited)
    sixteenth = twin.update(samples).report["kl"]  # the shortest step is a quarter as long
    learner, twin, samples = start(name, reject_kl=8 * sixteenth, **audited)
    assert (
        step(learner, samples).report["stop_reason"]
        == step(twin, samples).report["stop_reason"]
        == "shortened"
    )
    assert_alike(learner, twin, job.store, "shortened")
    before = weights_of(learner) | stored_state(learner, job.store)
    learner.config = learner.config.model_copy(update={"reject_kl": 1e-12})
    assert learner.update(samples).outcome == "rejected"
    assert_identical(weights_of(learner) | stored_state(learner, job.store), before)
    assert learner.scorer.call(Probed.copies) == [1, 1]


def test_each_rank_has_half_of_the_model_and_about_half_of_the_tokens(start):
    for name in ("lora", "full"):
        learner, _, samples = start(name)
        assert all(2 * own == whole for own, whole in learner.scorer.call(Probed.held))
    learner.scorer.micro_batch_limit = 2048
    rows = Rows(learner.scorer, [sample.answer for sample in samples])
    with watched(learner) as passes:
        rows.forward(rows.all)
    (first,), (second,) = passes
    assert 0.8 * first < second <= first
    assert first + second < sum(cost.alone for cost in rows.scorer.costs(rows.answers)) - 2 * 70


def test_bfloat16_has_float32_masters_on_both(job, start):
    learner, twin, samples = start("half")
    update, expected = step(learner, samples), step(twin, samples)
    assert update.report["grad_norms"] == pytest.approx(expected.report["grad_norms"], rel=0.05)
    state, weights = stored_state(learner, job.store), learner.scorer.weights()["transformer"].tensors
    masters = {
        name: unpack_master(state[f"{name}:remainders"], weight)
        if weight.ndim > 1
        else state[f"{name}:master"]
        for name, weight in weights.items()
    }
    assert_identical({name: master.bfloat16() for name, master in masters.items()}, weights)
    assert any((masters[name] != weights[name]).any() for name in weights)

    # The ranks go on from the stored state just as they do from their own.
    first = learner.weights
    stored = learner.checkpointer.write(job.store, "states", learner.optimizer_state())
    step(learner, samples)
    uninterrupted = weights_of(learner) | stored_state(learner, job.store)
    learner.restore(first, learner.checkpointer.read(job.store, *stored))
    step(learner, samples)
    assert_identical(weights_of(learner) | stored_state(learner, job.store), uninterrupted)


@pytest.mark.long
def test_older_versions_are_read_and_one_that_does_not_fit_is_refused(job, start, folder):
    learner, twin, samples = start("lora")
    other = random_weights(start_scorer(folder, train={"lora_rank": 5}), 9)
    for name in ("lora", "full"):
        learner, twin, samples = start(name)
        found = []
        for each in (learner, twin):
            rows = Rows(each.scorer, [sample.answer for sample in samples])
            found.append(each.forward_under(other, rows, rows.all).scores.logprobs.tolist())
            with pytest.raises(BadVersion):
                each.forward_under(Weights(1, {"transformer": ComponentWeights({})}), rows, rows.all)
        assert found[0] == pytest.approx(found[1], abs=1e-4) and found[0] != pytest.approx(
            rows.behaviour, abs=0.01
        )
        assert_same_update(learner, twin, samples)


@pytest.mark.parametrize(
    ("name", "rank", "where"),
    [
        ("full", 1, "backward"),
        long("full", 1, "forward"),
        long("recomputed", 0, "backward"),
        long("lora", 1, "backward"),
    ],
)
def test_when_one_rank_runs_out_of_memory_both_go_on_with_half(job, start, name, rank, where):
    learner, twin, samples = start(name)
    # A greedy answer would be fitted beside everyday chats, of which not even one fits in this memory.
    samples = [sample for sample in samples[:-3] if not sample.answer.output.deterministic]
    learner.scorer.micro_batch_limit = 128
    with watched(learner, rank, memory=40, where=where):
        assert_same_update(learner, twin, samples)
    assert 20 <= learner.scorer.micro_batch_limit < 64
    assert_alike(learner, twin, job.store, "out of memory")


@pytest.mark.long
def test_an_answer_that_fits_on_no_rank_is_refused_and_the_next_batch_is_not(job, start):
    learner, twin, samples = start("full")
    with watched(learner, memory=0, where="backward", spared=1):
        update = learner.update(samples)
    assert (update.outcome, update.report["reason"]) == ("rejected", "rank 1: out of memory")
    assert learner.scorer.micro_batch_limit == 64
    twin.feedback = learner.feedback  # a refused batch still tells what rewards are usual
    assert_same_update(learner, twin, samples)
    assert_alike(learner, twin, job.store, "after a refusal")


@pytest.mark.long
def test_policies_train_at_once_on_their_threads(job, start):
    runs = [start(name, algorithm="cispo", **SEVERAL_STEPS) for name in ("lora", "full")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda run: assert_same_update(*run), runs))
    for learner, twin, _ in runs:
        assert_alike(learner, twin, job.store, "at once")


class Interrupted(Journal):
    """Ends an update at the checkpoint after its fourth step, and hands that to the next learner."""

    def __init__(self, store, checkpointer):
        self.store, self.checkpointer, self.saved = store, checkpointer, None

    def save(self, progress, tensors):
        if len(progress.grad_norms) == 4:
            self.saved = progress, self.checkpointer.write(self.store, "checkpoints", tensors)
            raise InterruptedError

    def recall(self):
        return self.saved and (self.saved[0], self.checkpointer.read(self.store, *self.saved[1]))


@pytest.mark.parametrize("name", [long("lora"), "full"])
@pytest.mark.parametrize("sizes", [(2, 1), long((1, 2)), long((2, 2))], ids=str)
def test_an_update_goes_on_at_another_world_size(job, start, name, sizes):
    train = {"algorithm": "cispo"} | SEVERAL_STEPS
    sharded, alone, samples = start(name, **train)
    first, second = ({1: alone, 2: sharded}[size] for size in sizes)
    step(second, samples)
    expected, journal = weights_of(second), Interrupted(job.store, first.checkpointer)
    afresh(second, **train)
    with pytest.raises(InterruptedError):
        first.update(samples, journal)
    assert len(journal.saved[1][1]) == (2 if first is sharded else 0)
    afresh(second, **train)
    journal.checkpointer, journal.note_step = second.checkpointer, (events := []).append
    assert second.update(samples, journal).outcome == "published"
    assert [event["step"] for event in events] == [5, 6, 1]  # the last one fits the greedy answers
    assert largest_gap(weights_of(second), expected) <= (0 if first is second else LIMIT)


def test_a_fault_in_the_setting_up_is_named(job, start, tmp_path):
    with pytest.raises(ConfigError, match="nowhere does not exist"):
        job.learner("absent")
    learner, *_ = start("lora")
    with pytest.raises(ConfigError, match="give all ranks one --store"):
        learner.checkpointer.write(Store(str(tmp_path)), "states", learner.optimizer_state())
