"""Plans for published models, from their configs alone."""

import logging

import pytest
import torch

from benchmarks.memory_plan.comparing import TARGETS
from liveloop_core.config import parse_config
from liveloop_core.errors import ConfigError
from liveloop_policies.families import make_samplers, plan_scorers
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.memory.offloading import Offloaded
from liveloop_policies.language.memory.training import Mode
from liveloop_policies.language.vllm.allowed import require_allowed
from liveloop_policies.language.vllm.arguments import engine_arguments
from liveloop_policies.memory.cards import GIB, imagined_machine
from liveloop_policies.memory.start import make_wish, plan_for_one_process, require_plan
from liveloop_policies.placement import WHOLE
from tests.policies.helpers import language_config


@pytest.fixture
def policies(config_folder):
    def parse(model, **tables):
        common = {"kind": "language", "model": config_folder(model)}
        tables = {name: own if "kind" in own else common | own for name, own in (tables or {"a": {}}).items()}
        return parse_config({"policies": tables}).policies

    return parse


def plan_on(configs, gib, cards=1):
    return require_plan(make_wish(configs, imagined_machine(gib, cards))).language


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
@pytest.mark.parametrize(("model", "gib", "context"), TARGETS)
def test_the_defaults_fit_and_whatever_is_served_can_be_trained_on(policies, model, gib, context, engine):
    plan = plan_on(policies(model, a={"engine": engine}), gib)
    (serving,), (training,) = plan.engines, plan.trainers
    assert plan.machine.cards[0].bytes < (gib - 0.5) * GIB and plan.budget.spare(0) >= 0
    served = serving.engine_config(plan.machine)
    require_allowed(served)
    assert served.max_context == training.context >= context
    cache = served.cache_tokens or served.vllm["kv_cache_memory_bytes"] // training.sizes.cache_per_token
    assert cache >= served.max_context


def test_vllm_runs_no_more_sequences_than_its_cache_has_recurrent_states_for(policies):
    plan = plan_on(policies("Qwen3.5-9B", a={"engine": "vllm"}), 24, cards=2)
    arguments = plan.engines[0].engine_config(plan.machine).vllm
    block = 528 * 8 * 2 * 4 * 256 * 2  # vLLM's: the tokens whose keys take as much room as a layer's state
    assert 16 <= arguments["max_num_seqs"] <= arguments["kv_cache_memory_bytes"] // block < 64


def test_as_much_as_fits_means_as_much_as_can_be_trained_on(policies):
    plan = plan_on(policies("Qwen3-4B", a={"engine": "vllm", "vllm": {"max_model_len": -1}}), 24)
    served = plan.engines[0].engine_config(plan.machine)
    assert served.max_context == plan.trainers[0].context and "max_model_len" not in served.vllm


def test_the_sizes_are_the_published_ones(policies):
    (trainer,) = plan_on(policies("Qwen3-8B"), 80).trainers
    assert trainer.sizes.parameters == 8_190_735_360
    assert trainer.sizes.cache_per_token == 36 * 2 * 8 * 128 * 2


def test_the_fastest_way_that_fits_is_taken(policies):
    def mode(model, gib, **settings):
        return plan_on(policies(model, a=settings), gib).trainers[0].mode

    assert mode("Qwen3-4B", 80, max_context=2048) is Mode.KEPT
    assert mode("Qwen3-8B", 80) is Mode.CHECKPOINTED
    assert mode("Qwen3-8B", 24) is Mode.OFFLOADED


def test_a_second_card_goes_to_the_trainer_unless_the_config_names_one(policies):
    def cards(count, **settings):
        plan = plan_on(policies("Qwen3-4B", a=settings), 48, count)
        return plan.engines[0].cards, plan.trainers[0].scorer_config().device

    assert cards(2) == ((0,), "cuda:1")
    assert cards(2, device="cuda:1") == ((1,), "cuda:1")
    assert cards(3, vllm={"tensor_parallel_size": 2}) == ((0, 1), "cuda:2")
    assert cards(2, vllm={"tensor_parallel_size": 2}) == ((0, 1), "cuda:1")
    assert cards(2, vllm={"device_ids": [1]}) == ((1,), "cuda:0")
    with pytest.raises(ConfigError, match="there are 1"):
        cards(1, vllm={"tensor_parallel_size": 2})


def test_what_the_config_sets_stays(policies):
    train = {"gradient_checkpointing": False, "micro_batch_tokens": 512}
    vllm = {"gpu_memory_utilization": 0.4, "max_loras": 1}
    plan = plan_on(policies("Qwen3-8B", a={"max_context": 3000, "train": train, "vllm": vllm}), 80)
    served = plan.engines[0].engine_config(plan.machine)
    assert served.max_context == 3000 and served.vllm.items() >= vllm.items()
    assert "kv_cache_memory_bytes" not in served.vllm
    assert plan.trainers[0].scorer_config().train.model_dump(include=set(train)) == train

    (trainer,) = plan_on(policies("Qwen3-8B", a={"train": {"micro_batch_tokens": 2048}}), 24).trainers
    assert (trainer.mode, trainer.micro_batch) == (Mode.OFFLOADED, 2048)
    (trainer,) = plan_on(policies("Qwen3-4B", a={"quantization": "none"}), 24).trainers
    assert trainer.mode is Mode.CHECKPOINTED and trainer.context < 8192


def test_policies_add_up_and_an_engine_that_they_share_counts_once(policies):
    short = {"max_context": 8192, "train": {"gradient_checkpointing": True}}
    one = plan_on(policies("Qwen3-4B", a=short), 80)
    two = plan_on(policies("Qwen3-4B", a=short, b=short), 80)
    assert [engine.names for engine in two.engines] == [("a", "b")]
    assert two.budget.training_bytes()[0] - one.budget.training_bytes()[0] == one.trainers[0].bytes
    apart = plan_on(policies("Qwen3-4B", a=short, b=short | {"max_running": 8}), 80)
    assert len(apart.engines) == 2 and apart.budget.spare(0) >= 0
    with pytest.raises(ConfigError, match="cannot fit"):
        plan_on(policies("Qwen3-8B", a={}, b={}), 24)


@pytest.mark.parametrize(
    ("model", "settings", "remedy"),
    [
        ("Qwen3-8B", {"max_context": 32_768}, "max_context = 4096"),
        ("Qwen3-8B", {"quantization": "none"}, 'quantization = "auto"'),
        ("Qwen3-8B", {"train": {"gradient_checkpointing": False}}, "gradient_checkpointing unset"),
        ("Qwen3-4B", {"train": {"lora_rank": 0}}, "lora_rank = 16"),
        ("Qwen3-4B", {"vllm": {"gpu_memory_utilization": 0.95}}, "left to the plan; one more such card"),
        ("Qwen3-4B", {"vllm": {"gpu_memory_utilization": 0.2}}, "left to the plan"),
        ("Qwen3-14B", {}, "a card of 40 GB; a model of up to about 8B"),
    ],
)
def test_a_refusal_says_what_would_fit(policies, model, settings, remedy):
    with pytest.raises(ConfigError, match=f"cannot fit: .*What would fit: .*{remedy}"):
        plan_on(policies(model, a=settings), 24)


def test_both_processes_refuse_before_they_look_for_weights(policies, install_cards):
    install_cards(24)
    with pytest.raises(ConfigError, match="cannot fit: at 2,048 tokens serving needs"):
        make_samplers(policies("Qwen3-32B"))
    with pytest.raises(ConfigError, match="cannot fit: at 2,048 tokens training needs"):
        plan_scorers(policies("Qwen3-32B", a={"train": {"lora_rank": 0}}))


def test_both_processes_reach_one_plan_which_leaves_the_fingerprint_alone(policies, install_cards):
    install_cards(24)
    configs = policies("Qwen3-8B")
    fingerprint = configs["a"].train.fingerprint()
    assert plan_for_one_process(configs, serves=True) == plan_for_one_process(configs, serves=False)
    planned, placement = plan_scorers(configs)["a"]
    assert isinstance(placement, Offloaded) and planned.train.micro_batch_tokens == 4096
    assert configs["a"].train.fingerprint() == fingerprint and "gradient_checkpointing" not in fingerprint


def test_a_server_or_a_trainer_may_have_its_card_to_itself(policies, install_cards, caplog):
    install_cards(24)
    configs = policies("Qwen3-8B", a={"vllm": {"gpu_memory_utilization": 0.9}})
    serving = plan_for_one_process(configs, serves=True).language
    assert not serving.trainers and serving.engines[0].context >= 8192
    assert "no trainer fits" in caplog.text
    training = plan_for_one_process(configs, serves=False).language
    assert not training.engines and training.trainers[0].mode is Mode.CHECKPOINTED


def test_vllm_gets_the_plans_sizes_and_no_room_for_adapters_on_experts(folder_of):
    config = language_config(folder_of("qwen3_moe"), device="auto", dtype="bfloat16")
    plan = plan_on({"a": config}, 24)
    checkpoint = Checkpoint(language_config(config.model))
    checkpoint.device = torch.device("cuda")
    arguments = engine_arguments(checkpoint, plan.engines[0].engine_config(plan.machine))
    assert arguments["kv_cache_memory_bytes"] == plan.engines[0].cache
    assert arguments["max_model_len"] == plan.trainers[0].context
    assert (arguments["max_loras"], arguments["max_lora_rank"], arguments["max_cpu_loras"]) == (4, 64, 16)
    assert arguments["lora_target_modules"] == ["k_proj", "o_proj", "q_proj", "v_proj"]


def test_on_a_cpu_nothing_is_changed_and_the_device_is_printed(folder, caplog):
    table = {"kind": "language", "model": str(folder), "device": "cpu"}
    configs = parse_config({"policies": {"a": table}}).policies
    with caplog.at_level(logging.INFO, "liveloop_policies"):
        assert plan_scorers(configs) == {"a": (configs["a"], WHOLE)}
        make_samplers(configs)["a"].close()
    assert "a: trained on cpu in float32" in caplog.text
    assert "a: served by transformers on cpu in float32, with a context of" in caplog.text
