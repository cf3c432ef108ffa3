"""What saves memory in one process. The ranks' side is in test_two_ranks.py."""

import pytest
import torch

from liveloop_core.config import TrainConfig
from liveloop_policies.placement import blocks_of
from liveloop_trainer.learner.optimizer import Optimizer
from liveloop_trainer.learner.update import Learner
from tests.distributed.comparing import assert_alike, uneven_samples, weights_of
from tests.policies.helpers import generate, prompt, request, start_scorer
from tests.tiny_models import build_tiny_model
from tests.trainer.serving import Serving, assert_identical
from tests.trainer.test_learner import NEEDS_CUDA, rewarded, step

DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]


def start_learner(folder, device="cpu", **train):
    config = TrainConfig(**{"batch_size": 16, "learning_rate": 1e-4, "lora_rank": 2} | train)
    return Learner(start_scorer(folder, train=config, device=device, dtype="float32"), config)


@pytest.mark.parametrize("train", [{}, {"algorithm": "cispo", "lora_rank": 0}], ids=["one step", "several"])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_micro_batch_is_halved_until_it_fits_and_the_update_is_the_same(
    folder, store, caplog, monkeypatch, train, where
):
    # The greedy answers are fitted beside everyday chats, so each of those must fit in this memory too.
    monkeypatch.setattr(
        "liveloop_policies.language.anchors._CHATS", {"hello": "yes", "yes": "no", "no": "hello"}
    )
    learner, twin, failures = start_learner(folder, **train), start_learner(folder, **train), []

    def check(tensor):
        if tensor.shape[1] > 30:
            failures.append(tensor.shape[1])
            raise torch.OutOfMemoryError("out of memory")

    def look(_, __, output):
        if where == "forward":
            check(output)
        elif output.requires_grad:
            output.register_hook(check)

    blocks_of(learner.scorer._network.model)[0].self_attn.o_proj.register_forward_hook(look)
    samples = uneven_samples(folder)[:-3]
    step(learner, samples), step(twin, samples)
    assert_alike(learner, twin, store)
    assert failures and 15 <= learner.scorer.micro_batch_limit < 60 and "memory ran out" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rank", [2, 0])
def test_gradient_checkpointing_saves_less_and_changes_nothing(folder_of, store, device, rank):
    """GPT-2 has dropout, which must stay off."""
    folder, saved, learners = folder_of("gpt2"), [], []
    samples = uneven_samples(folder)

    def count(tensor):
        saved[-1] += tensor.numel() * (tensor.shape[-1:] != (298,))  # but for the vocabulary's
        return tensor

    for is_on in (False, True):
        learners.append(start_learner(folder, device, lora_rank=rank, gradient_checkpointing=is_on))
        saved.append(0)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            step(learners[-1], samples)
    assert saved[1] < saved[0] / 3
    assert_alike(*learners, store)


def test_a_checkpoint_leaves_out_the_weights_that_follow_from_masters():
    def start():
        weights = {"half": torch.ones(4).bfloat16(), "whole": torch.ones(4)}
        parameters = {name: torch.nn.Parameter(tensor) for name, tensor in weights.items()}
        return parameters, Optimizer(parameters, {})

    moved, optimizer = start()
    optimizer.accumulate(moved["half"].sum() + moved["whole"].sum())
    optimizer.step(0.1, 1.0)
    checkpoint = optimizer.checkpoint()
    assert [name for name in checkpoint if name.startswith("weight/")] == ["weight/whole"]
    for stored in (checkpoint, checkpoint | {"weight/half": moved["half"].detach()}):  # as they once were
        parameters, resumed = start()
        resumed.resume(stored)
        assert_identical(parameters | resumed.state(), moved | optimizer.state())


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_card_that_really_runs_out_of_memory_goes_on_with_half(tmp_path, device):
    folder = build_tiny_model(tmp_path, intermediate_size=65536)  # a token's activations take megabytes
    with Serving(folder) as serving:
        samples = rewarded(generate(serving.sampler, [request(prompt(60, at)) for at in range(16)]))
    learner = start_learner(folder, device, learning_rate=1e-6)
    before = weights_of(learner)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        step(learner, samples)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert learner.scorer.micro_batch_limit < 600 and learner._optimizer._adam.defaults["fused"]
    assert any((tensor != before[name]).any() for name, tensor in weights_of(learner).items())
