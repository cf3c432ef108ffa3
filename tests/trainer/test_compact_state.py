"""The optimiser's state for a whole model: small, exact across a restart, and as good to learn with."""

from statistics import fmean

import pytest
import torch

from liveloop_core.config import TrainConfig
from liveloop_policies.weights import read_tensors
from liveloop_trainer.learner.compact_state import pack_remainders, unpack_master
from liveloop_trainer.learner.optimizer import Optimizer
from liveloop_trainer.learner.update import Learner
from tests.policies.helpers import start_scorer
from tests.tiny_models import plain_model
from tests.trainer.serving import Serving, assert_identical, state_of
from tests.trainer.test_learner import rewarded, step

HALVES = [torch.bfloat16, torch.float16]


def weight_of(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    return torch.nn.Parameter((0.02 * torch.randn(shape, generator=generator)).to(dtype))


def take_step(optimizer, weight, seed, rate=1e-5):
    direction = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
    optimizer.accumulate((weight * direction).sum())
    optimizer.step(rate, 1e9)


@pytest.mark.parametrize("shape", [(512, 511), (4, 256, 256), (256, 128, 3, 3), (512, 512, 1, 1)])
@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.55), (torch.float32, 0.05)])
def test_it_takes_half_a_byte_a_weight_or_next_to_nothing(shape, dtype, most):
    weight = weight_of(shape, dtype)
    optimizer = Optimizer({"w": weight}, {}, is_compact=True)
    take_step(optimizer, weight, 0)
    assert 0 < sum(tensor.nbytes for tensor in optimizer.state().values()) < most * weight.numel()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_master_comes_back_nearby_and_rounds_to_its_weight(dtype):
    master = torch.randn(300, 33) * torch.logspace(-9, 3, 33)
    master[0, :6] = torch.tensor([0.0, -0.0, 1, 1 - 1e-7, 1 + 2**-8, 1 + 2**-11])  # the last two are ties
    weight = master.to(dtype)
    back = unpack_master(pack_remainders(master, weight, 0), weight)
    assert torch.equal(back.to(dtype).view(torch.int16), weight.view(torch.int16))
    kind = torch.finfo(dtype)
    torch.testing.assert_close(back, master, rtol=kind.eps / 13, atol=kind.tiny * kind.eps)


def test_stored_remainders_keep_their_meaning():
    remainders = torch.tensor([[0x0E, 0x70]], dtype=torch.uint8)
    master = unpack_master(remainders, torch.tensor([[1.5, -1.5, 1.5]], dtype=torch.bfloat16))
    assert master.tolist() == [[1.5 - 2**-8 + 2**-23, -1.5, 1.5 + 2**-8 - 2**-23]]


@pytest.mark.parametrize("dtype", HALVES)
def test_steps_far_below_a_remainder_add_up(dtype):
    gap = torch.finfo(dtype).eps
    weight = torch.nn.Parameter(torch.full((64, 64), 1.5, dtype=dtype))
    optimizer = Optimizer({"w": weight}, {}, is_compact=True)
    for _ in range(200):
        optimizer.accumulate(weight.sum())
        optimizer.step(gap / 100, 1e9)
        optimizer.state()
    moved = (1.5 - weight.float()) / gap
    assert moved.mean().item() == pytest.approx(2, abs=0.05)
    assert moved.std() < 0.5  # rounding whole weights at random would give 1.4


def test_a_whole_state_is_taken_up_as_it_is():
    weight = weight_of((8, 40), torch.bfloat16)
    whole = Optimizer({"w": weight}, {})
    take_step(whole, weight, 0)
    twin = torch.nn.Parameter(weight.detach().clone())
    compact = Optimizer({"w": twin}, whole.state(), is_compact=True)
    assert_identical(compact.state(), whole.state())
    take_step(whole, weight, 1)
    take_step(compact, twin, 1)
    assert_identical(compact.checkpoint(), whole.checkpoint())
    assert "w:remainders" in compact.state()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("algorithm", ["reinforce", "cispo"])
def test_a_restart_after_any_update_changes_nothing(folder, store, dtype, algorithm):
    config = TrainConfig(algorithm=algorithm, lora_rank=0, batch_size=4, learning_rate=1e-4)
    steady, restarted = (Learner(start_scorer(folder, train=config, dtype=dtype), config) for _ in range(2))
    with Serving(folder, dtype=dtype) as serving:
        batches = [rewarded(serving.records(4)) for _ in range(3)]
    for samples in batches:
        step(steady, samples)
        step(restarted, samples)
        blob, _ = restarted.checkpointer.write(store, "states", restarted.optimizer_state())
        restarted.restore(restarted.weights, read_tensors(store, blob))
    assert_identical(state_of(restarted), state_of(steady))
    assert any(name.endswith(":row_means") for name in state_of(steady))


@pytest.mark.parametrize(("dtype", "rate"), [(torch.float32, 1e-3), (torch.bfloat16, 2e-4)])
def test_it_learns_as_well_as_with_the_whole_state(folder, dtype, rate):
    """A tiny model learns to count, a step to an update."""

    def losses(is_compact):
        model = plain_model(folder).to(dtype).requires_grad_()
        optimizer = Optimizer(dict(model.named_parameters()), {}, is_compact=is_compact)
        generator = torch.Generator().manual_seed(0)
        for _ in range(60):
            tokens = torch.randint(32, (8, 1), generator=generator) + torch.arange(6)
            loss = model(tokens, labels=tokens).loss
            optimizer.accumulate(loss)
            optimizer.step(rate, 1.0)
            optimizer.state()
            yield loss.item()

    whole = list(losses(is_compact=False))
    compact = list(losses(is_compact=True))
    gains = [own[0] - fmean(own[-10:]) for own in (whole, compact)]
    print(f"the loss fell by {gains[0]:.3f} with the whole state, and by {gains[1]:.3f} with the compact one")
    assert gains[1] > 0.97 * gains[0] > 0.5
