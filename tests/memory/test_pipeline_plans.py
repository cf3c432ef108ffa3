"""Plans for published pipelines, from their configs alone."""

import json
from dataclasses import replace
from functools import cache

import pytest

from benchmarks.memory_plan.pipelines import save_configs
from liveloop_core.config import parse_config
from liveloop_core.errors import ConfigError, InvalidRequest
from liveloop_policies import families
from liveloop_policies.diffusion.abilities import Abilities, Wish
from liveloop_policies.diffusion.memory import skeletons
from liveloop_policies.diffusion.memory.needs import Base
from liveloop_policies.memory.cards import GIB, imagined_machine
from liveloop_policies.memory.offloading import Offloaded
from liveloop_policies.memory.start import make_wish, plan_for_one_process, require_plan
from tests.memory.test_doctor import doctor

FLUX, WAN = "FLUX.1-dev", "Wan-1.3B-I2V"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each pipeline's skeletons are built once, since that takes most of a second."""
    folder_of = cache(lambda name: str(save_configs(name, tmp_path_factory.mktemp("pipelines"))))
    read = skeletons.read_skeletons
    built = {}

    def read_once(config):
        if config.model not in built:
            built[config.model] = read(config)
        return built[config.model]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(skeletons, "read_skeletons", read_once)
        yield lambda name, **settings: {"kind": "diffusion", "model": folder_of(name)} | settings


def policies(**tables):
    return parse_config({"policies": tables}).policies


def plan_on(gib, cards=1, **tables):
    plan = require_plan(make_wish(policies(**tables), imagined_machine(gib, cards)))
    assert plan.budget.fits
    return plan


def test_the_sizes_are_the_published_ones(table):
    (flux,) = plan_on(80, a=table(FLUX)).pipelines
    (denoiser,) = flux.wish.sizes.denoisers
    assert denoiser.trained == 11_901_408_320
    assert flux.wish.sizes.encoders[1].weights // 2 == 4_762_310_656


@pytest.mark.parametrize(
    ("gib", "base", "offloads_encoders"),
    [(80, Base.WHOLE, False), (56, Base.WHOLE, True), (40, Base.OFFLOADED, True), (24, Base.ROUNDED, True)],
)
def test_flux_is_rounded_only_where_nothing_exact_fits(table, gib, base, offloads_encoders):
    (flux,) = plan_on(gib, a=table(FLUX)).pipelines
    assert (flux.base, flux.holding.offloads_encoders, flux.holding.tiles) == (base, offloads_encoders, False)
    served, trained = flux.sampler_config(), flux.scorer_config()
    assert served.quantization == trained.quantization == ("nf4" if base is Base.ROUNDED else "none")
    assert isinstance(flux.placement, Offloaded) == (base is Base.OFFLOADED)
    assert served.max_pixels >= 1024**2 and flux.holding.max_batch >= 2


def test_a_request_beyond_the_plan_is_refused_and_a_limit_that_is_set_is_kept(table):
    (flux,) = plan_on(24, a=table(FLUX)).pipelines
    _, models, pipeline = skeletons.read_skeletons(flux.wish.config)
    abilities = Abilities(pipeline, models["transformer"], flux.sampler_config())
    assert abilities.plan(Wish()).size == (1024, 1024)
    with pytest.raises(InvalidRequest, match="max_pixels is"):
        abilities.plan(Wish(size=(1536, 1536)))

    (flux,) = plan_on(48, a=table(FLUX, max_pixels=2048**2)).pipelines
    assert flux.sampler_config().max_pixels == 2048**2 and flux.base is not Base.ROUNDED
    assert flux.holding.tiles and "changes pixels" in flux.describe_serving()


def test_an_edit_may_refer_to_only_as_many_pictures_as_are_planned_for(table):
    (own,) = plan_on(80, a=table("FLUX.2-dev")).pipelines
    _, models, pipeline = skeletons.read_skeletons(own.wish.config)
    taken = Abilities(pipeline, models["transformer"], own.sampler_config()).max_images
    assert 1 <= taken == own.shape.images < 10
    further = replace(own, shape=replace(own.shape, images=taken + 1))
    assert further.training.working > own.training.working + GIB

    (own,) = plan_on(141, a=table("FLUX.2-dev", max_images=4)).pipelines
    assert own.sampler_config().max_images == own.shape.images == 4
    with pytest.raises(ConfigError, match=r"What would fit: .*max_images = 1"):
        plan_on(80, a=table("FLUX.2-dev", max_images=10))
    with pytest.raises(ConfigError, match="max_images has no effect"):
        plan_on(80, a=table(FLUX, max_images=2))


def test_a_pipeline_that_follows_its_picture_keeps_its_max_pixels(pipeline_of):
    """It takes no `width`, and makes any size all the same."""
    own = {"kind": "diffusion", "model": str(pipeline_of("sd-img2img")), "max_pixels": 512**2}
    (planned,) = plan_on(80, a=own).pipelines
    assert planned.sampler_config().max_pixels == 512**2


def test_a_workflow_fits_and_its_first_stage_is_planned_at_the_size_that_it_is_run_at(table):
    clip = {"kind": "workflow", "stages": ["still", "motion"]}
    still, motion = plan_on(80, still=table(FLUX), motion=table(WAN), clip=clip).pipelines
    assert Base.ROUNDED not in (still.base, motion.base) and not motion.holding.tiles
    assert motion.shape.frames >= 81 and motion.shape.pixels >= 832 * 480

    still, _ = plan_on(
        80, still=table(FLUX), motion=table(WAN, size="1280x1024", frames=5), clip=clip
    ).pipelines
    assert still.wish.pixels == 1280 * 1024


def test_of_two_pipelines_only_the_one_that_must_be_is_rounded(table):
    big, small = plan_on(40, big=table(FLUX), small=table(WAN, size="416x240", frames=5)).pipelines
    assert big.base is Base.ROUNDED and small.base is not Base.ROUNDED


def test_pipelines_and_language_policies_add_up(table, config_folder):
    chat = {"kind": "language", "model": config_folder("Qwen3-4B")}
    alone = plan_on(80, chat=chat)
    both = plan_on(80, chat=chat, still=table(FLUX))
    assert both.language.engines[0].bytes < alone.language.engines[0].bytes
    parts = both.language.engines[0].bytes + both.language.trainers[0].bytes
    parts += both.pipelines[0].serving.tensors + both.pipelines[0].training.tensors
    assert parts + GIB < 79.1 * GIB - both.budget.spare(0)
    with pytest.raises(ConfigError, match=r"Qwen3-4B and .*FLUX.1-dev cannot fit: .* a card of \d+ GB"):
        plan_on(24, chat=chat, still=table(FLUX))


def test_a_second_card_goes_to_the_trainer(table):
    (flux,) = plan_on(48, 2, a=table(FLUX)).pipelines
    assert (flux.sampler_config().device, flux.scorer_config().device) == ("cuda:0", "cuda:1")
    assert flux.base is Base.WHOLE


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"quantization": "none"}, 'quantization = "auto"'),
        ({"max_pixels": 2048**2}, "max_pixels and max_frames unset"),
        ({"train": {"lora_rank": 0}}, "lora_rank = 16"),
        ({"train": {"gradient_checkpointing": False}}, "gradient_checkpointing unset"),
        ({"train": {"micro_batch_steps": 4}}, "micro_batch_steps = 1"),
    ],
)
def test_a_refusal_says_what_would_fit(table, settings, remedy):
    with pytest.raises(ConfigError, match=f"cannot fit: .*What would fit: .*{remedy}"):
        plan_on(24, a=table(FLUX, **settings))


def test_both_processes_follow_one_plan_before_they_look_for_weights(table, install_cards, monkeypatch):
    install_cards(24)
    configs = policies(a=table(FLUX))
    monkeypatch.setattr("liveloop_policies.diffusion.sampler.DiffusionSampler", lambda *given: given)
    served, holding = families.make_samplers(configs)["a"]
    trained, _ = families.plan_scorers(configs)["a"]
    assert served.quantization == trained.quantization == "nf4" and holding.offloads_encoders
    assert trained.train.fingerprint() == configs["a"].train.fingerprint()


def test_a_process_alone_rounds_only_if_it_is_told_to(table, install_cards):
    """The other is on cards of its own, and might not."""
    install_cards(16)
    with pytest.raises(ConfigError, match='"nf4" for both the server and the trainer'):
        families.make_samplers(policies(a=table(FLUX)))
    (flux,) = plan_for_one_process(policies(a=table(FLUX, quantization="nf4")), serves=True).pipelines
    assert flux.base is Base.ROUNDED and not flux.wish.trains


def test_doctor_knows_a_pipeline_by_its_index(table, capsys):
    status, report, said = doctor(capsys, "--model", table(FLUX)["model"], "--gpu-memory", 24)
    assert (status, report["fits"], report["max_context"], report["problems"]) == (0, True, 0, [])
    assert min(report["serving_gib"], report["training_gib"]) > 6 and "rounded to 4 bits" in said
    assert report["serving_gib"] + report["training_gib"] <= 22

    status, report, _ = doctor(capsys, "--model", table(FLUX)["model"], "--gpu-memory", 16)
    assert (status, report["fits"]) == (1, False) and "a card of 24 GB" in report["problems"][0]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model_index.json", [], "no diffusers pipeline"),
        ("transformer/config.json", {"quantization_config": {"quant_method": "gguf"}}, "stored quantised"),
        ("transformer/config.json", {"num_layers": "many"}, "cannot read the sizes"),
        ("transformer/config.json", 7, "no config.json that can be read"),
    ],
)
def test_doctor_names_a_config_that_it_cannot_plan_for(tmp_path, capsys, file, content, cause):
    folder = save_configs(FLUX, tmp_path)
    (folder / file).write_text(json.dumps(content), "utf-8")
    status, report, _ = doctor(capsys, "--model", folder, "--gpu-memory", 80)
    assert status == 1 and cause in report["problems"][0]
