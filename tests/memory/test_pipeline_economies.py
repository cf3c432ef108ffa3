"""Rounding, offloading and tiling for real, on tiny pipelines."""

import bitsandbytes
import diffusers
import numpy as np
import pytest
import torch
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer

from liveloop_core.config import DiffusionConfig
from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.imports.origins import Origin
from liveloop_core.versions.registry import Registry
from liveloop_policies.adoption import require_fit
from liveloop_policies.diffusion.checkpoint import Checkpoint
from liveloop_policies.diffusion.holding import Holding
from liveloop_policies.diffusion.memory.sizes import read_sizes
from liveloop_policies.diffusion.sampler import DiffusionSampler
from liveloop_policies.families import make_scorer
from liveloop_policies.memory.offloading import Offloaded
from tests.diffusion.pipelines import gap

KINDS = ["sdxl", "sd3", "flux2", "qwen-image", "z-image", "wan2.1", "wan2.2"]
EVERY_KIND = ["flux", *(pytest.param(kind, marks=pytest.mark.long) for kind in KINDS)]


@pytest.fixture
def rounds_on_a_cpu(monkeypatch):
    """diffusers asks for a GPU, though bitsandbytes has kernels for the CPU."""
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)  # it has no gradient


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_rounded_base_is_the_same_in_the_server_and_the_trainer(rig, rounds_on_a_cpu, kind):
    rounded = rig(kind, quantization="nf4")
    version = rounded.shaken()
    answer, _ = rounded.answer(weights=version)
    assert gap(rounded.scorer, [answer]) > 1e-4  # so the adapter does act on rounded layers
    rounded.scorer.load(version)
    assert gap(rounded.scorer, [answer]) < 1e-5
    whole = make_scorer(rounded.config.model_copy(update={"quantization": "none"}), rounded.store)
    whole.load(version)
    assert gap(whole, [answer]) > 1e-4


@pytest.mark.parametrize("algorithm", ["nft", pytest.param("flow_grpo", marks=pytest.mark.long)])
def test_a_rounded_base_learns_and_its_version_passes_its_probes(rig, rounds_on_a_cpu, algorithm):
    rounded = rig(algorithm=algorithm, quantization="nf4", train={"batch_size": 2, "micro_batch_steps": 8})
    samples = rounded.samples([0.0, 1.0])
    for at, sample in enumerate(samples):
        sample.answer.record.id = f"picture {at}"
    update = rounded.learner.update(samples)
    assert update.outcome == "published" and update.probes
    rounded.learner.name_version(1)
    rounded.sampler.load(rounded.sampler.stage(rounded.learner.weights), update.probes)

    whole = DiffusionSampler(rounded.config.model_copy(update={"quantization": "none"}))
    with pytest.raises(BadVersion, match="probe"):
        whole.load(whole.stage(rounded.learner.weights), update.probes)


def test_a_process_that_rounds_otherwise_than_the_first_is_refused(pipeline_of, redis, store):
    """As on another card, or on several ranks. No probe need notice, and version 0 has none."""
    folder = str(pipeline_of("flux"))
    whole, unplanned, rounded = (
        Checkpoint(DiffusionConfig(kind="diffusion", model=folder, quantization=quantization)).base
        for quantization in ("none", "auto", "nf4")
    )
    assert whole == unplanned and "quantization" not in whole.hashes  # as earlier releases stored it
    for first, second, name in ((whole, rounded, "none"), (rounded, unplanned, "nf4")):
        registry = Registry(redis, store, name)
        registry.open(first, [])
        registry.open(first, [])
        with pytest.raises(ConfigError, match=f'must round alike: set "{name}" for all'):
            registry.open(second, [])
        with pytest.raises(ConfigError, match="must round alike"):
            registry.last_known(second)
        require_fit(second, Origin(name, first, revision=None))  # a new name can learn from its archive


def test_a_merged_export_is_of_the_base_as_it_was_before_rounding(rig, rounds_on_a_cpu, tmp_path):
    rounded = rig(quantization="nf4")
    whole = DiffusionSampler(rounded.config.model_copy(update={"quantization": "none"}))
    version = rounded.shaken()
    for merged in (False, True):
        files = []
        for name, sampler in (("rounded", rounded.sampler), ("whole", whole)):
            folder = tmp_path / f"{name}-{merged}"
            folder.mkdir()
            sampler.write_folder(version, folder, merged)
            files.append({file.name: file.read_bytes() for file in folder.iterdir()})
        assert files[0] == files[1]
    loaded = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "rounded-True")
    assert type(loaded.proj_out) is torch.nn.Linear


def test_the_plan_counts_a_rounded_models_real_bytes(rig, rounds_on_a_cpu):
    rounded = rig(quantization="nf4")
    model = Checkpoint(rounded.config).load_rounded("transformer")
    states = [each.quant_state for each in model.parameters() if hasattr(each, "quant_state")]
    held = sum(each.nbytes for each in model.parameters())
    held += sum(each.nbytes for own in states for each in (own.absmax, own.state2.absmax, own.state2.code))
    planned = read_sizes(rounded.config, "float32").denoisers[0].rounded_weights
    assert states and held <= planned <= held + 2560 * len(states)


@pytest.mark.skipif(torch.cuda.is_available() or torch.mps.is_available(), reason="there is a GPU")
def test_rounding_without_a_gpu_is_refused(rig):
    with pytest.raises(ConfigError, match="GPU is needed"):
        rig(quantization="nf4")


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_offloading_changes_no_picture_and_no_gradient(rig, kind):
    own = rig(kind)
    version = own.shaken()
    runs = [own.run(seed, version) for seed in range(2)]
    offloading = DiffusionSampler(own.config, Holding(offloads_encoders=True))
    assert any(hasattr(part, "_diffusers_hook") for part in offloading.pipeline.text_encoder.modules())
    answer, frames = own.answer(weights=version)
    assert np.array_equal(offloading.generate(runs[0])[0], frames)
    assert len(list(offloading.generate_all(runs))) == 2

    plain = own.config.train.model_copy(update={"gradient_checkpointing": False})
    gradients = []
    for scorer in (
        own.scorer,
        make_scorer(own.config.model_copy(update={"train": plain}), own.store, Offloaded()),
    ):
        scorer.load(version)
        scorer.score([answer]).logprobs.sum().backward()
        gradients.append({name: each.grad for name, each in scorer.parameters().items()})
    torch.testing.assert_close(*gradients)


def test_only_a_holding_turns_tiles_on(rig):
    own = rig()
    assert not own.sampler.pipeline.vae.use_tiling
    assert DiffusionSampler(own.config, Holding(tiles=True)).pipeline.vae.use_tiling
