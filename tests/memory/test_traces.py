"""The plan against the trainer's real code on fake tensors."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.memory_plan import diffusion
from benchmarks.memory_plan.comparing import TARGETS, compare, compare_serving, plan_on
from benchmarks.memory_plan.fake_card import Peak
from benchmarks.memory_plan.models import save_config
from benchmarks.memory_plan.pipelines import save_configs
from liveloop_core.config import LanguageConfig
from liveloop_policies.language.memory.training import Mode


def assert_holds(config, gib):
    (trainer,) = plan_on(config, gib).trainers
    result = compare(trainer)
    assert result.traced <= result.planned <= 1.15 * result.traced
    return trainer


@pytest.mark.parametrize(
    ("model", "gib", "mode"), [("Qwen3-8B", 80, Mode.CHECKPOINTED), ("Qwen3-30B-A3B", 9, Mode.OFFLOADED)]
)
def test_two_layers_of_real_width(tmp_path, model, gib, mode):
    folder = save_config(model, tmp_path, num_hidden_layers=2)
    settings = {"max_context": 4096, "train": {"gradient_checkpointing": True}}
    assert assert_holds(LanguageConfig(kind="language", model=str(folder), **settings), gib).mode is mode


def test_the_transformers_engine(tmp_path):
    folder = save_config("Qwen3-8B", tmp_path, num_hidden_layers=2)
    config = LanguageConfig(kind="language", model=str(folder), engine="transformers", max_context=8192)
    result = compare_serving(plan_on(config, 24))
    assert result.traced <= result.planned <= 1.15 * result.traced


@pytest.mark.long
@pytest.mark.parametrize(("model", "gib", "context"), TARGETS)
def test_whole_models(config_folder, model, gib, context):
    assert assert_holds(LanguageConfig(kind="language", model=config_folder(model)), gib).context >= context


def test_the_count_is_what_an_allocator_sees():
    def run():
        weights = [torch.ones(256, 256, requires_grad=True) for _ in range(3)]
        hidden = torch.ones(1024, 256)
        for weight in weights:
            hidden = (hidden @ weight).tanh()
        hidden.square().sum().backward()

    with Peak(torch.device("cpu")) as counted:
        run()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        run()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert counted.bytes == pytest.approx(torch.tensor(changes).cumsum(0).max().item(), rel=0.01)


def assert_never_under(plan):
    for pipeline in plan.pipelines:
        for process, result in diffusion.compare(pipeline):
            assert result.traced <= result.planned, (pipeline.wish.name, process)


def test_one_block_of_flux_in_four_bits(tmp_path):
    folder = save_configs(
        "FLUX.1-dev",
        tmp_path,
        transformer={"num_layers": 0, "num_single_layers": 1},
        text_encoder={"num_hidden_layers": 1},
        text_encoder_2={"num_layers": 1},
        vae={"layers_per_block": 1},
    )
    assert_never_under(diffusion.plan_on([folder], 24, quantization="nf4"))


@pytest.mark.long
@pytest.mark.parametrize("train", [{"gradient_checkpointing": False}, {"lora_rank": 0}])
def test_six_blocks_of_wan_trained_in_other_ways(tmp_path, train):
    layers = {"transformer": {"num_layers": 6}, "text_encoder": {"num_layers": 1}}
    folder = save_configs("Wan-1.3B-I2V", tmp_path, image_encoder={"num_hidden_layers": 1}, **layers)
    assert_never_under(diffusion.plan_on([folder], 80, frames=9, max_frames=9, train=train))


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", ["flux", "workflow"])
def test_whole_pipelines(tmp_path, case):
    stages, gib = diffusion.CASES[case]
    assert_never_under(diffusion.plan_on([save_configs(name, tmp_path) for name in stages], gib))
