"""The sampler beside stock diffusers, and the scorer beside the sampler."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

from liveloop_core.errors import BadVersion, InvalidRequest
from liveloop_policies.diffusion.tensors import unpack
from liveloop_policies.weights import ComponentWeights, Weights
from tests.diffusion.pipelines import BUILDERS, FROM_IMAGE, IMAGE, gap, stock
from tests.diffusion.tiny import TABLE

CASES = [
    ("flux", {}, None),
    ("flux", {"arguments": {"true_cfg_scale": 2.5}, "explore": {"rule": "sde"}}, 2.5),
    ("flux-dev", {"guidance_scale": 4.0}, None),
    ("wan", {"guidance_scale": 1.0, "explore": {"rule": "sde"}}, None),
    ("wan2.1", {}, 5.0),
    ("wan2.2", {"arguments": {"guidance_scale_2": 3.0}}, 3.0),
    ("wan2.2-ti2v", {"guidance_scale": 2.0}, 2.0),
    ("ddpm", {}, None),
    ("sd3", {}, 7.0),
]


@pytest.mark.parametrize(("kind", "settings", "guidance"), CASES)
@pytest.mark.parametrize("batch", [1, 5])
def test_replay_gives_a_ratio_of_one(rig, kind, settings, guidance, batch):
    rig = rig(kind, train={"micro_batch_steps": batch}, **settings)
    weights = rig.shaken()
    answers = [rig.answer(seed, weights)[0] for seed in range(2)]
    answers.append(rig.answer(2, weights, steps=3, size=None if kind == "ddpm" else (32, 16))[0])
    # SD3's last step but one ends at a sigma of almost 0, and so is skipped too.
    assert [len(answer.behaviour) + (kind == "sd3") for answer in answers] == [3, 3, 2]
    last = answers[0].output.diffusion.steps[-1]
    assert (last.guidance if sum(call.rows for call in last.calls) == 2 else None) == guidance
    assert not any(map(rig.scorer.fault, answers))
    assert gap(rig.scorer, answers) > 1e-4, "the version makes no difference"
    rig.scorer.load(weights)
    assert gap(rig.scorer, answers) < 1e-5


@pytest.mark.parametrize("kind", [kind for kind in BUILDERS if kind not in TABLE])
def test_what_does_not_explore_is_the_stock_pipelines(rig, pipeline_of, kind):
    rig = rig(kind)
    explored, _ = rig.sampler.generate(rig.run(7, rig.shaken()))
    frames, output = rig.sampler.generate(rig.run(7, explores=False))
    assert not output.logprobs and not np.array_equal(frames, explored)
    assert np.array_equal(frames, stock(pipeline_of(kind), 7))


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_the_solver_goes_on_rightly_after_a_window(rig, kind):
    """With hardly any noise, steps in the middle must land close to where the solver's own would."""
    rig = rig(kind, steps=12, guidance_scale=1.0, explore={"rule": "cps", "noise": 0.012, "window": [3, 5]})
    answer, frames = rig.answer()
    assert [step.index for step in answer.output.diffusion.steps] == [3, 4]
    own, _ = rig.sampler.generate(rig.run(explores=False))
    other, _ = rig.sampler.generate(rig.run(1, explores=False))
    assert np.abs(frames - own.astype(int)).mean() < np.abs(other - own.astype(int)).mean() / 10


@pytest.mark.parametrize("kind", FROM_IMAGE)
def test_a_pipeline_that_starts_part_way_takes_its_steps_at_their_own_noise_levels(rig, kind):
    rig = rig(kind, steps=10, arguments={"strength": 0.5}, explore={"noise": 0.1, "window": [0, 2]})
    answer, frames = rig.answer()
    assert [step.index for step in answer.output.diffusion.steps] == [0, 1] and gap(
        rig.scorer, [answer]
    ) < 1e-5
    for step in answer.output.diffusion.steps:
        if kind == "flux-img2img":
            sigma = unpack(step.calls[0].tensors["timestep"])
        else:
            sigma = (
                1 - rig.sampler.pipeline.scheduler.alphas_cumprod[unpack(step.calls[0].tensors["1"])]
            ).sqrt()
        assert step.transition.sigma == pytest.approx(sigma.item(), abs=1e-4)
    own, other = (rig.sampler.generate(rig.run(seed, explores=False))[0].astype(int) for seed in (0, 1))
    assert np.abs(frames - own).mean() < np.abs(other - own).mean() / 4


def test_a_pipeline_that_takes_no_size_gets_its_image_at_the_models(rig):
    rig = rig("sd-img2img")
    run = replace(rig.run(), image=IMAGE.resize((64, 40)))
    assert run.plan.size == (16, 16) and rig.sampler.generate(run)[0].shape == (1, 16, 16, 3)


def test_a_side_past_the_table_of_positions_is_refused(rig):
    rig = rig("sd3")
    assert rig.sampler.generate(rig.run(size=(768, 8), steps=1))[0].shape == (1, 8, 768, 3)
    with pytest.raises(InvalidRequest, match="no side may pass 768"):
        rig.run(size=(776, 8))


def test_a_step_that_cannot_be_replayed_is_the_schedulers_own(rig, caplog, monkeypatch):
    rig = rig("wan")
    monkeypatch.setattr(rig.sampler.abilities, "guidances", lambda plan: [])
    frames, output = rig.sampler.generate(rig.run())
    assert not output.logprobs and "known kind of guidance" in caplog.text
    assert np.array_equal(frames, rig.sampler.generate(rig.run(explores=False))[0])


@pytest.mark.parametrize("rank", [2, 0])
def test_runs_on_different_versions_take_turns_and_do_not_mix(rig, rank):
    rig, order = rig("wan2.2", steps=8, train={"lora_rank": rank}), []
    runs = [rig.run(at, weights) for at, weights in enumerate([None, rig.shaken(1), rig.shaken(2)])]
    alone = [rig.sampler.generate(run) for run in runs]
    with ThreadPoolExecutor(3) as pool:
        watched = [replace(run, on_step=lambda run=run: order.append(run.seed)) for run in runs]
        together = list(pool.map(rig.sampler.generate, watched))
    assert order != sorted(order, key=order.index)
    for (frames, output), (its_frames, its_output) in zip(alone, together, strict=True):
        assert np.array_equal(frames, its_frames) and output == its_output


@pytest.mark.parametrize(("kind", "rank"), [("flux", 2), ("wan2.2", 2), ("ddpm", 0), ("sd3", 2)])
def test_probes_tell_versions_apart_and_hold_no_content(rig, kind, rank):
    rig = rig(kind, train={"lora_rank": rank, "learning_rate": 1e-2 if rank else 1e-4, "batch_size": 2})
    update = rig.learner.update(rig.samples([0, 1]))
    assert update.outcome == "published" and len(update.probes) == 1 + (kind == "wan2.2")
    for probe in update.probes:
        (call,) = probe.outputs[0].diffusion.steps[0].calls
        assert all(len(tensor.data) <= 8 and not tensor.blob.path for tensor in call.tensors.values())
    rig.sampler.load(rig.sampler.stage(rig.learner.weights), update.probes)
    with pytest.raises(BadVersion, match="away from the trainer's"):
        rig.sampler.load(rig.sampler.stage(rig.shaken(5)), update.probes)


def test_weights_that_do_not_fit_are_refused(rig):
    rig = rig()
    (part,) = rig.shaken().components.values()
    cut = ComponentWeights({name: tensor[:1] for name, tensor in part.tensors.items()}, part.lora)
    full = ComponentWeights(rig.sampler.base_tensors("transformer", "float32"))
    for components, words in [
        ({"vae": part}, "weights for vae"),
        ({"transformer": cut}, "has the shape"),
        ({"transformer": full}, "lora_rank = 0"),
    ]:
        with pytest.raises(BadVersion, match=words):
            rig.sampler.stage(Weights(1, components))


@pytest.mark.parametrize("kind", ["flux", "wan2.2"])
def test_an_exported_adapter_loads_in_diffusers_and_comes_back(rig, pipeline_of, tmp_path, kind):
    rig, pipeline = rig(kind), diffusers.DiffusionPipeline.from_pretrained(pipeline_of(kind))
    served, _ = rig.sampler.generate(rig.run(3, weights := rig.shaken(), explores=False))
    rig.sampler.write_folder(weights, tmp_path, merged=False)
    pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    if kind == "wan2.2":
        name = "transformer_2.pytorch_lora_weights.safetensors"
        pipeline.load_lora_weights(tmp_path, "second", weight_name=name, load_into_transformer_2=True)
    imported = rig.sampler.generate(rig.run(3, Weights(2, rig.sampler.read_folder(tmp_path)), explores=False))
    for frames in (stock(pipeline_of(kind), 3, pipeline), imported[0]):
        assert np.abs(frames - served.astype(int)).max() <= 1
    assert np.abs(stock(pipeline_of(kind), 3) - served.astype(int)).max() > 5


def test_a_merged_export_is_a_model_and_imports_as_full_weights(rig, pipeline_of, tmp_path):
    adapted, whole = rig("ddpm"), rig("ddpm", train={"lora_rank": 0})
    served, _ = adapted.sampler.generate(adapted.run(3, weights := adapted.shaken(), explores=False))
    (folder := tmp_path / "export").mkdir()
    adapted.sampler.write_folder(weights, folder, merged=True)
    unet = diffusers.UNet2DModel.from_pretrained(folder)
    pipeline = diffusers.DDIMPipeline.from_pretrained(pipeline_of("ddpm"), unet=unet)
    imported = whole.sampler.generate(
        whole.run(3, Weights(1, whole.sampler.read_folder(folder)), explores=False)
    )
    for frames in (stock(pipeline_of("ddpm"), 3, pipeline), imported[0]):
        assert np.abs(frames - served.astype(int)).max() <= 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("kind", [*TABLE, "wan2.1", "ddpm"])
@pytest.mark.parametrize("rank", [2, 0])
def test_on_cuda_in_bfloat16(rig, kind, rank, caplog):
    rig = rig(kind, device="cuda", dtype="bfloat16", train={"lora_rank": rank, "batch_size": 2})
    assert len(rig.answers([rig.run()] * 2)) == 2 and "halved" not in caplog.text
    update = rig.learner.update(rig.samples([0, 1]))
    assert update.outcome == "published" and update.report["parity_error"] < rig.config.train.clip_range
    rig.sampler.load(rig.sampler.stage(rig.learner.weights), update.probes)
