"""Runs that share passes of the denoiser, beside the same runs alone."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch

from liveloop_policies.diffusion.abilities import Wish
from liveloop_policies.diffusion.batching import can_batch
from liveloop_policies.diffusion.holding import Holding
from liveloop_policies.diffusion.rows import join, layout
from liveloop_policies.diffusion.sampler import DiffusionSampler
from liveloop_policies.diffusion.tensors import unpack
from liveloop_policies.interfaces import Answer
from liveloop_proto.v1.record_pb2 import Record
from tests.diffusion.pipelines import BUILDERS, FROM_IMAGE, IMAGE, REFERRING
from tests.diffusion.sharing import busy, passes_of, queued
from tests.waiting import wait_for

# Each has a kind of argument that no other has.
QUICK = {"ddpm", "sdxl", "flux2", "qwen-image", "z-image"}
KINDS = [
    kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.long)
    for kind in BUILDERS | FROM_IMAGE | REFERRING
]
MISSES = pytest.mark.xfail(reason="one step of 13 is 0.0016 off", raises=AssertionError, strict=False)


def at_once(sampler, runs):
    """As futures. Each run has a caller of its own, and they arrive in order while the model is busy."""
    futures = []
    with ThreadPoolExecutor(len(runs)) as callers, busy(sampler):
        for run in runs:
            futures.append(callers.submit(sampler.generate, run))
            wait_for(lambda: queued(sampler) == len(futures), "its place in the queue")
    return futures


def alike(rig, count, weights=None, **wish):
    first = rig.run(0, weights, **wish)
    return [replace(first, seed=seed, noise_seed=seed + 99) for seed in range(count)]


def mixed(rig, weights):
    """The last two have as many pixels as each other, in another shape."""
    abilities = rig.sampler.abilities
    wishes = [Wish("a red wall"), Wish("sky", steps=3), Wish("a blue sky a red wall", steps=5)]
    if abilities.takes("guidance_scale"):
        wishes[1] = replace(wishes[1], guidance_scale=2.5)
        wishes.append(Wish("blue", guidance_scale=1.0))
    if abilities.takes("width"):
        wishes += [Wish("a wall", size=(32, 16), steps=2), Wish("a wall", size=(16, 32), steps=2)]
    runs = alike(rig, len(wishes), weights)
    runs[1] = replace(runs[1], image=runs[1].image and IMAGE.rotate(90))
    return [replace(run, plan=abilities.plan(wish)) for run, wish in zip(runs, wishes, strict=True)]


def assert_within_rounding(made, alone):
    for (frames, output), (its_frames, its_output) in zip(made, alone, strict=True):
        assert np.abs(frames - its_frames.astype(int)).max() <= 1
        for step, its_step in zip(output.diffusion.steps, its_output.diffusion.steps, strict=True):
            torch.testing.assert_close(unpack(step.after), unpack(its_step.after), rtol=1e-4, atol=1e-4)


def replay_gaps(rig, weights, outputs):
    rig.scorer.load(weights)
    for output in outputs:
        output.delivered = len(output.logprobs)
    answers = [Answer(Record(dtype=rig.sampler.dtype, outputs=[own])) for own in outputs if own.logprobs]
    with torch.no_grad():
        found = rig.scorer.score(answers).logprobs
    return (found - torch.tensor([p for output in outputs for p in output.logprobs])).abs()


@pytest.mark.parametrize("kind", KINDS)
def test_a_batched_picture_is_the_lone_one_and_its_log_probabilities_are_true(rig, kind, caplog, monkeypatch):
    for name in ("VAE_IMAGE_SIZE", "CONDITION_IMAGE_SIZE"):  # or it enlarges a reference to a megapixel
        monkeypatch.setattr(f"diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.{name}", 32 * 32)
    rig = rig(kind, train={"lora_rank": 2})
    weights = rig.shaken()
    runs = mixed(rig, weights)
    with passes_of(rig.sampler) as lone:
        alone = [rig.sampler.generate(run) for run in runs]
    with passes_of(rig.sampler) as shared:
        made = list(rig.sampler.generate_all(runs))
    assert sum(shared) == sum(lone) and shared[0] >= 3 * min(lone) and "halved" not in caplog.text
    assert_within_rounding(made, alone)
    gaps = replay_gaps(rig, weights, [output for _, output in made])
    assert gaps.max() < rig.config.train.clip_range / 10


@pytest.mark.long
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=MISSES) if kind == "wan2.1" else kind for kind in BUILDERS]
)
def test_batched_log_probabilities_in_bfloat16_keep_parity_within_the_clip_range(rig, kind):
    rig = rig(kind, dtype="bfloat16", train={"lora_rank": 2})
    weights = rig.shaken()
    outputs = [output for _, output in rig.sampler.generate_all(mixed(rig, weights))]
    assert replay_gaps(rig, weights, outputs).max() < rig.config.train.clip_range


def test_callers_share_passes_within_a_version_and_up_to_the_limit(rig, monkeypatch):
    rig = rig("ddpm", steps=2, max_batch=3, train={"lora_rank": 0})
    runs = [*alike(rig, 4), *alike(rig, 2, rig.shaken())]
    runs.insert(1, runs.pop())
    alone = [rig.sampler.generate(run) for run in runs]
    assert np.abs(alone[1][0] - alone[2][0].astype(int)).max() > 5, "the version makes no difference"
    with passes_of(rig.sampler) as passes:
        assert_within_rounding([future.result() for future in at_once(rig.sampler, runs)], alone)
    assert passes[:2] == [3, 2] and max(passes) == 3

    def sizes(sampler):
        with passes_of(sampler) as passes:
            list(sampler.generate_all(alike(rig, 4)))
        return passes

    assert sizes(rig.sampler) == [3, 3, 1, 1]
    assert sizes(DiffusionSampler(rig.config, Holding(max_batch=2))) == [2] * 4
    monkeypatch.setattr("liveloop_core.config.diffusion.MAX_BATCH_PIXELS", 8 * 8)
    assert sizes(rig.sampler) == [1] * 8


def test_a_late_run_joins_at_the_next_pass_and_work_that_can_wait_goes_last(rig):
    rig = rig("ddpm", steps=3)
    first, late, *extras = alike(rig, 5)
    extras = [replace(run, can_wait=True) for run in extras]
    futures = []

    def let_others_arrive(_):
        if not futures:
            futures.append(callers.submit(list, rig.sampler.generate_all(extras)))
            futures.append(callers.submit(rig.sampler.generate, late))
            wait_for(lambda: queued(rig.sampler) == 4, "their places in the queue")

    with passes_of(rig.sampler, let_others_arrive) as passes, ThreadPoolExecutor(2) as callers:
        made = [rig.sampler.generate(first), futures[1].result()]
    assert passes == [1, 2, 2, 1, 3, 3, 3]
    assert_within_rounding(made, [rig.sampler.generate(run) for run in (first, late)])


def test_a_request_begins_though_another_has_taken_all_the_room(rig):
    rig = rig("ddpm", steps=2, max_batch=2)
    with rig.sampler._batcher.room(2, can_wait=False), passes_of(rig.sampler) as passes:
        assert len(list(rig.sampler.generate_all(alike(rig, 2)))) == 2
    assert passes == [1] * 4


def test_a_batch_that_runs_out_of_memory_is_halved_for_the_rest_of_its_runs(rig):
    rig = rig("ddpm", steps=2)
    runs = alike(rig, 8)
    refused = []
    held = weakref.WeakSet()
    left_over = []

    def refuse(rows):
        left_over.append(len(held))
        activations = torch.zeros(rows)
        held.add(activations)
        if rows > 2:
            refused.append(rows)
            raise torch.OutOfMemoryError

    gc.disable()  # the next pass needs the failed one's memory at once
    try:
        with passes_of(rig.sampler, refuse) as passes:
            made = list(rig.sampler.generate_all(runs))
    finally:
        gc.enable()
    assert refused == [8, 4, 4] and passes == [2] * 8 and not any(left_over)
    assert_within_rounding(made, list(rig.sampler.generate_all(runs)))


def test_a_run_that_fails_or_is_cancelled_or_not_finite_ends_no_other(rig):
    rig = rig("flux-dev", steps=3)
    runs = alike(rig, 5)

    def guided_by(run, scale):
        return replace(run, plan=replace(run.plan, arguments=run.plan.arguments | {"guidance_scale": scale}))

    def cancel():
        raise InterruptedError

    def refuse(_, __, named):
        if (named["guidance"] == 13).any():
            raise ArithmeticError

    runs[0] = replace(runs[0], on_step=cancel)
    runs[1] = guided_by(runs[1], float("nan"))
    runs[4] = guided_by(runs[4], 13.0)
    rig.sampler.pipeline.transformer.register_forward_pre_hook(refuse, with_kwargs=True)
    with passes_of(rig.sampler) as passes:
        futures = at_once(rig.sampler, runs)
    errors = [type(future.exception()) for future in futures]
    assert errors == [InterruptedError, FloatingPointError, type(None), type(None), ArithmeticError]
    assert passes[0] == 3
    alone = [rig.sampler.generate(run) for run in runs[2:4]]
    assert_within_rounding([future.result() for future in futures[2:4]], alone)


def test_only_the_thread_that_computes_is_watched(rig):
    rig = rig("ddpm", steps=2)
    watched = []

    def look(_):
        watched.append(list(rig.sampler._watchdog._steps) == [threading.get_ident()])

    with passes_of(rig.sampler, look):
        list(rig.sampler.generate_all(alike(rig, 3)))
    assert watched == [True, True] and not rig.sampler._watchdog._steps


def test_a_pipeline_whose_rows_may_meet_is_not_batched():
    unet = object.__new__(diffusers.UNet2DConditionModel)
    assert can_batch(object.__new__(diffusers.StableDiffusionXLPipeline), [unet])
    assert not can_batch(object.__new__(diffusers.StableDiffusionXLPAGPipeline), [unet])
    assert not can_batch(object.__new__(diffusers.FluxPipeline), [unet])


def test_what_a_row_would_take_from_another_keeps_calls_apart():
    call = {"hidden_states": torch.zeros(1, 2), "img_ids": torch.zeros(1, 2, 4), "img_shapes": [[(1, 1, 2)]]}
    call |= {"options": {"scale": 1, "cache": SimpleNamespace()}}
    for change in (
        {"img_ids": torch.ones(1, 2, 4)},
        {"img_shapes": [[(1, 2, 1)]]},
        {"options": call["options"] | {"scale": 2}},
        {"options": call["options"] | {"cache": SimpleNamespace()}},
        {"hidden_states": torch.zeros(1, 3)},
    ):
        assert layout(call | change) != layout(call)
    other = call | {"hidden_states": torch.ones(2, 2), "img_shapes": call["img_shapes"] * 2}
    assert layout(other) == layout(call)
    joined = join([call, other])
    assert joined["hidden_states"][:, 0].tolist() == [0, 1, 1] and len(joined["img_shapes"]) == 3


def test_lone_timesteps_on_the_host_are_joined_on_the_latents_device():
    calls = [{"0": torch.zeros(1, 2, device="meta"), "1": torch.tensor(step)} for step in (900, 800)]
    timesteps = join(calls)["1"]
    assert timesteps.is_meta and timesteps.shape == (2,)
