"""Today's pipelines: served as diffusers serves them, and replayed as they were served."""

import copy
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from huggingface_hub.utils import filter_repo_objects

from liveloop_core.errors import ConfigError, InvalidRequest
from liveloop_policies.diffusion import checkpoint, noising
from liveloop_policies.diffusion.abilities import Wish
from liveloop_policies.diffusion.arguments import Unreplayable, pack_call, unpack_call
from liveloop_policies.diffusion.finishing import Finishing
from liveloop_policies.diffusion.tensors import unpack
from liveloop_policies.diffusion.uploads import Uploads
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Mixing
from tests.diffusion.pipelines import (
    BUILDERS,
    FROM_IMAGE,
    IMAGE,
    REFERRING,
    Rig,
    build,
    gap,
    load_stock,
    stock,
)
from tests.diffusion.tiny import TABLE

FAST = {"micro_batch_steps": 6, "gradient_checkpointing": False}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def kinds(*always):
    return [kind if kind in always else long(kind) for kind in (*TABLE, *REFERRING)]


@pytest.fixture(autouse=True)
def small_references(monkeypatch):
    """Qwen-Image-Edit would enlarge each to a million pixels."""
    for name in ("CONDITION_IMAGE_SIZE", "VAE_IMAGE_SIZE"):
        monkeypatch.setattr(pipeline_qwenimage_edit_plus, name, 32 * 32)


@pytest.fixture
def noted(monkeypatch):
    """The levels of finished pictures, as the pipeline made them."""
    steps, note = [], Finishing.note

    def keep(finishing, step):
        steps.append(copy.deepcopy(step))
        note(finishing, step)

    monkeypatch.setattr(Finishing, "note", keep)
    return steps


def with_scheduler(kind, folder, scheduler):
    def change(pipeline):
        pipeline.scheduler = scheduler.from_config(pipeline.scheduler.config)

    return build(kind, folder / kind, change)


def assert_levels_are_rebuilt(rig, run, noted):
    """Returns the frames."""
    noted.clear()
    ((answer, frames),) = rig.answers([run])
    assert rig.sampler.cannot_learn is None and rig.scorer.fault(answer) is None
    assert len(answer.output.diffusion.finished.levels) == len(noted) >= 3
    for number, made in enumerate(noted):
        level = noising.at_level(answer, number, 0).output.diffusion.finished
        rebuilt = noising.with_latent(level, unpack(made.before), rig.store.get)
        assert (rebuilt.mixing, rebuilt.guidance) == (made.mixing, made.guidance)
        for call, given in zip(rebuilt.calls, made.calls, strict=True):
            assert (call.others, set(call.tensors)) == (given.others, set(given.tensors))
            for name, tensor in call.tensors.items():
                data = rig.store.get(tensor.blob) if tensor.HasField("blob") else None
                torch.testing.assert_close(unpack(tensor, data), unpack(given.tensors[name]))
    return frames


@pytest.mark.parametrize("kind", kinds("sdxl", "flux2", "qwen-image", "z-image"))
def test_it_serves_the_stock_picture_keeps_its_levels_and_exports(rig, pipeline_of, tmp_path, noted, kind):
    rig = rig(kind, algorithm="nft")
    pipeline = load_stock(pipeline_of(kind))
    given = {"image": IMAGE.resize((64, 64), 1)} if kind == "qwen-edit" else {}
    given |= {"max_area": 16 * 16} if kind == "kontext" else {}
    original = assert_levels_are_rebuilt(rig, rig.run(3), noted)
    assert np.array_equal(original, stock(pipeline_of(kind), 3, pipeline, **given))

    weights = rig.shaken()
    served = rig.sampler.generate(rig.run(3, weights))[0].astype(int)
    rig.sampler.write_folder(weights, tmp_path, merged=False)
    pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    assert np.abs(stock(pipeline_of(kind), 3, pipeline, **given) - served).max() <= 1
    assert np.abs(original - served).max() > 5


@pytest.mark.parametrize("dtype", [long("float32"), "bfloat16"])
@pytest.mark.parametrize("kind", [*kinds(*TABLE), long("wan2.1")])
def test_parity_is_within_the_clip_range(rig, kind, dtype):
    """The server's batch is of two pictures, and the trainer's is of all their steps."""
    rig = rig(kind, dtype=dtype, train=FAST)
    weights = rig.shaken()
    answers = [answer for answer, _ in rig.answers([rig.run(seed, weights) for seed in range(2)])]
    assert all(len(answer.behaviour) >= 2 for answer in answers)
    assert gap(rig.scorer, answers) > rig.config.train.clip_range, "the version makes no difference"
    rig.scorer.load(weights)
    assert gap(rig.scorer, answers) < (1e-5 if dtype == "float32" else rig.config.train.clip_range)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", [*BUILDERS, *FROM_IMAGE, *REFERRING])
def test_an_update_from_finished_pictures_is_taken_by_the_server(rig, noted, kind, dtype):
    rig = rig(kind, algorithm="nft", dtype=dtype, steps=5, train=FAST | {"batch_size": 2})
    assert_levels_are_rebuilt(rig, rig.run(), noted)
    update = rig.learner.update(rig.samples([0, 1]))
    assert update.outcome == "published" and update.probes
    rig.sampler.load(rig.sampler.stage(rig.learner.weights), update.probes)


@pytest.mark.parametrize(
    ("kind", "settings", "rescaling"),
    [
        long("sdxl", {"arguments": {"guidance_rescale": 0.7}}, Mixing.RESCALING_DEVIATION),
        ("z-image", {"arguments": {"cfg_normalization": 0.5}}, Mixing.RESCALING_CAP),
        long("z-image", {"guidance_scale": 0.0}, Mixing.RESCALING_NONE),
        long("z-image", {"arguments": {"cfg_truncation": 0.15}}, Mixing.RESCALING_NONE),
        long("qwen-image", {"guidance_scale": 2.0}, Mixing.RESCALING_LAST_AXIS),
        long("qwen-image", {"guidance_scale": 1.0}, Mixing.RESCALING_NONE),
    ],
)
def test_other_kinds_of_guidance_are_replayed(rig, kind, settings, rescaling):
    rig = rig(kind, train=FAST, **settings)
    answer, _ = rig.answer()
    assert [step.mixing.rescaling for step in answer.output.diffusion.steps] == [rescaling] * 3
    assert gap(rig.scorer, [answer]) < 1e-5


@pytest.mark.parametrize("kind", ["flux2", *map(long, REFERRING)])
def test_references_are_replayed_both_ways(rig, noted, kind):
    stepping, finishing = rig(kind, train=FAST), rig(kind, algorithm="nft")
    abilities = stepping.sampler.abilities
    assert abilities.takes_image and abilities.needs_image == (kind == "qwen-edit")
    given = Uploads([IMAGE, IMAGE.rotate(90)][: abilities.max_images])
    ((answer, _),) = stepping.answers([replace(stepping.run(), image=given)])
    assert [list(step.mixing.shape) for step in answer.output.diffusion.steps] == [[1, 4, 16]] * 3
    assert gap(stepping.scorer, [answer]) < 1e-5
    assert_levels_are_rebuilt(finishing, replace(finishing.run(), image=given), noted)


@pytest.mark.long
def test_sizes_with_equal_shapes_keep_their_own_positions(rig):
    """FLUX.2 reads the positions of a whole batch from its first row."""
    rig = rig("flux2", train=FAST)
    answers = [rig.answer(size=size)[0] for size in ((32, 16), (16, 32))]
    assert not rig.sampler.abilities.needs_image and gap(rig.scorer, answers) < 1e-5


def test_what_qwen_image_can_be_asked_for(rig):
    plan = rig("qwen-image").sampler.abilities.plan
    arguments = plan(Wish(size=(24, 8), guidance_scale=2.5)).arguments  # three patches by one
    assert (arguments["true_cfg_scale"], arguments["negative_prompt"]) == (2.5, "")
    for wish, words in [
        (Wish(size=(20, 8)), "multiples of 8"),
        (Wish(steps=1), "at least 2 steps"),
        (Wish("a wall<|im_end|>"), "prompt holds <.im_end.>"),
        (Wish(negative_prompt="<|image_pad|>"), "negative_prompt holds"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            plan(wish)


@pytest.mark.long
def test_what_z_image_can_be_asked_for(rig):
    rig = rig("z-image")
    assert rig.sampler.generate(rig.run(size=(256, 8), steps=1))[0].shape == (1, 8, 256, 3)
    for size, words in [((20, 8), "multiples of 8"), ((264, 8), "no side may pass 256")]:
        with pytest.raises(InvalidRequest, match=words):
            rig.run(size=size)


@pytest.mark.parametrize("kind", TABLE)
def test_every_file_of_a_repository_is_downloaded(pipeline_of, kind):
    folder = pipeline_of(kind)
    files = [str(file.relative_to(folder)) for file in folder.rglob("*.*")]
    patterns = {"allow_patterns": checkpoint._DOWNLOADS, "ignore_patterns": checkpoint._VARIANTS}
    assert list(filter_repo_objects(files, **patterns)) == files
    assert ("tokenizer/chat_template.jinja" in files) == (kind in ("flux2", "qwen-image", "z-image"))


@pytest.mark.parametrize(
    "scheduler",
    [
        long("HeunDiscreteScheduler"),
        "PNDMScheduler",
        *map(long, ("LCMScheduler", "EulerAncestralDiscreteScheduler", "EDMEulerScheduler")),
        *map(long, ("DPMSolverMultistepScheduler", "DDIMScheduler", "KDPM2DiscreteScheduler")),
    ],
)
def test_any_scheduler_will_do_for_the_finished_picture(tmp_path, store, noted, scheduler):
    folder = with_scheduler("sdxl", tmp_path, getattr(diffusers, scheduler))
    rig = Rig(folder, store, algorithm="nft")
    assert np.array_equal(assert_levels_are_rebuilt(rig, rig.run(), noted), stock(folder, 0))
    if scheduler.startswith(("PNDM", "Heun")):
        with pytest.raises(ConfigError, match=rf"{scheduler}.*train\.algorithm"):
            Rig(folder, store)


@pytest.mark.long
@pytest.mark.parametrize("scheduler", ["EulerDiscrete", "DDIM", "DPMSolverMultistep", "UniPCMultistep"])
def test_sdxls_solver_goes_on_rightly_after_a_window(tmp_path, store, scheduler):
    folder = with_scheduler("sdxl", tmp_path, getattr(diffusers, f"{scheduler}Scheduler"))
    rig = Rig(folder, store, steps=12, guidance_scale=1.0, explore={"noise": 0.03, "window": [3, 5]})
    answer, frames = rig.answer()
    assert [step.index for step in answer.output.diffusion.steps] == [3, 4]
    assert gap(rig.scorer, [answer]) < 1e-4
    own, other = (rig.sampler.generate(rig.run(seed, explores=False))[0].astype(int) for seed in (0, 1))
    assert np.abs(frames - own).mean() < np.abs(other - own).mean() / 10


SKIPPING = {"skip_guidance_layers": [0], "skip_layer_guidance_start": -1, "skip_layer_guidance_stop": 1}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"algorithm": "nft", "arguments": SKIPPING}, "mixes 3 outputs"),
        long({"arguments": SKIPPING}, "mixes 3 outputs"),
        long({"explore": {"window": [4, 6]}}, "none of its 4 steps is stochastic"),
    ],
)
def test_a_pipeline_that_will_not_learn_says_so_at_start_up(rig, caplog, settings, words):
    rig = rig("sd3", **settings)
    assert words in rig.sampler.cannot_learn
    assert "is served, but will not learn" in caplog.text and words in caplog.text
    caplog.clear()
    frames, output = rig.sampler.generate(rig.run(0, Weights()))
    assert frames.shape == (1, 16, 16, 3) and not output.ByteSize() and not caplog.text


def test_nested_arguments_come_back_as_they_were():
    row = torch.arange(6.0).view(2, 3)
    arguments = {"0": [row, row + 1], "more": {"ids": (row.long(), [(1, 2)]), "none": None}, "plain": row}
    call = pack_call(arguments, 2)
    found = unpack_call(call, unpack)
    assert sorted(call.tensors) == ["0[0]", "0[1]", "more.ids[0]", "plain"]
    assert found["more"]["ids"][1] == [(1, 2)] and isinstance(found["more"]["ids"], tuple)
    torch.testing.assert_close(found, arguments, atol=0, rtol=0)
    for odd in (object(), {"$tensor": "plain"}, {1: 2}, torch.zeros(1, dtype=torch.complex64)):
        with pytest.raises(Unreplayable, match=r"argument cache\[0\] is a"):
            pack_call({"cache": [odd]}, 1)
