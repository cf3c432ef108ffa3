"""What today's families need beyond a plain decoder: batches with recurrent state, towers, and names."""

import asyncio
import json
import shutil
from dataclasses import replace

import peft
import pytest
import safetensors.torch
import torch
import transformers

from liveloop_core.errors import BadVersion, ConfigError
from liveloop_policies import folders
from liveloop_policies.adapters import initial_adapter, tensor_name
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import COMPONENT, Checkpoint
from liveloop_policies.precision import probe_limit
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_trainer.learner.update import Learner
from tests.policies.helpers import (
    answers_of,
    assert_match_reference,
    finish,
    generate,
    language_config,
    logged,
    merged,
    paused,
    probes_of,
    prompt,
    random_weights,
    request,
    scored,
    start_scorer,
    watch_passes,
)
from tests.tiny_models import TODAYS, VISION, build_tiny_model, plain_model, reference_logprobs

HYBRIDS = ["qwen3_5", "lfm2", "nemotron_h"]


def uneven_requests():
    return [request(prompt(1 + 5 * at, at), max_tokens=3 + 2 * at, seed=at) for at in range(4)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", TODAYS)
def test_a_batch_is_generated_together_and_passes_parity(start_sampler, folder_of, architecture, dtype):
    options = {"dtype": dtype, "train": {"learning_rate": 0, "batch_size": 4, "algorithm": "reinforce"}}
    config = language_config(folder_of(architecture), **options)
    sampler = start_sampler(config.model, **options)
    passes = watch_passes(sampler._engine._network)
    records = generate(sampler, uneven_requests())
    # After the prompts, each pass makes a token for all that are still running.
    assert passes[-8:] == [4, 4, 3, 3, 2, 2, 1, 1]

    learner = Learner(start_scorer(config.model, **options), config.train)
    update = learner.update([Sample(Answer(record), at % 2, at) for at, record in enumerate(records)])
    assert update.outcome == "published", update.report
    assert update.report["parity_error"] < (1e-4 if dtype == "float32" else 0.1)


@pytest.mark.parametrize("architecture", [*HYBRIDS, "bloom", "mamba"])
@pytest.mark.parametrize("limits", [{"max_running": 3}, {"cache_tokens": 60}], ids=str)
def test_sequences_come_go_and_give_way_in_a_batch(start_sampler, folder_of, architecture, limits):
    folder = folder_of(architecture)
    sampler = start_sampler(folder, **limits)
    weights = random_weights(start_scorer(folder), 1)
    sampler.load(weights, [])
    records = generate(sampler, uneven_requests() * 2, [1, 0] * 4)
    assert_match_reference(records[1::2], plain_model(folder))
    assert_match_reference(records[::2], merged(folder, weights))
    assert sampler._engine._runner._batch is None


def test_a_sequence_that_is_dropped_leaves_the_others_as_they_were(start_sampler, folder_of):
    sampler = start_sampler(folder_of("qwen3_5"))

    async def run():
        with paused(sampler):
            dropped, kept = (sampler.begin(request(prompt(size), max_tokens=60), 0) for size in (30, 2))
        await anext(aiter(dropped.events()))
        dropped.close()
        return await finish(kept)

    assert_match_reference([asyncio.run(run())], plain_model(folder_of("qwen3_5")))


@pytest.mark.parametrize("architecture", TODAYS)
def test_recomputing_activations_gives_the_same_gradient(start_sampler, folder_of, architecture):
    folder = folder_of(architecture)
    answers = answers_of(generate(start_sampler(folder), uneven_requests()[2:]))
    gradients = []
    for recomputes in (False, True):
        scorer = start_scorer(folder, train={"gradient_checkpointing": recomputes})
        scorer.load(random_weights(scorer, 1))
        scorer.score(answers).logprobs.sum().backward()
        gradients.append({name: parameter.grad for name, parameter in scorer.parameters().items()})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", TODAYS)
def test_peft_loads_the_exported_adapter(start_sampler, folder_of, architecture, tmp_path):
    folder = folder_of(architecture)
    sampler = start_sampler(folder)
    weights = random_weights(start_scorer(folder), 1)
    sampler.load(weights, [])
    sampler.write_folder(weights, tmp_path, merged=False)
    loaded = peft.PeftModel.from_pretrained(plain_model(folder), tmp_path)
    assert_match_reference(generate(sampler, uneven_requests()[-1:], [1]), loaded)


@pytest.mark.parametrize("architecture", VISION)
def test_an_adapter_covers_the_language_model_alone(folder_of, architecture):
    names = start_scorer(folder_of(architecture)).parameters()
    assert names
    assert all(".model.language_model." in name or ".model.text_model." in name for name in names)


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3"])
def test_an_adapter_of_the_first_release_is_served_and_trained_on(
    start_sampler, folder_of, architecture, tmp_path
):
    """It had each linear layer of the causal class: Qwen3.5's text part alone, and Gemma 3's tower too."""
    folder = folder_of(architecture)
    causal = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    layers = {
        name: layer
        for name, layer in causal.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer is not causal.lm_head
    }
    adapter = initial_adapter(
        {name: (own.in_features, own.out_features) for name, own in layers.items()}, 4, 0
    )
    noise = torch.Generator().manual_seed(0)
    for name, layer in layers.items():
        if "vision" not in name:
            up = adapter.tensors[tensor_name(name, "B")].normal_(0, 0.1, generator=noise)
            layer.weight.data += adapter.scale * up @ adapter.tensors[tensor_name(name, "A")]
    weights = Weights(1, {COMPONENT: adapter})

    sampler, scorer = start_sampler(folder), start_scorer(folder)
    sampler.load(sampler.stage(weights), probes_of(scorer, weights))
    records = generate(sampler, uneven_requests(), [1] * 4)
    assert_match_reference(records, causal)
    assert scored(scorer, records) == pytest.approx(logged(records), abs=1e-4)
    # The optimiser's stored state goes by these names.
    assert set(scorer.parameters()) == {name for name in adapter.tensors if "vision" not in name}
    sampler.write_folder(weights, tmp_path, merged=False)
    assert_match_reference(records, peft.PeftModel.from_pretrained(plain_model(folder), tmp_path))


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3", "mistral3"])
def test_full_weights_of_a_vision_language_model_are_swapped(start_sampler, folder_of, architecture):
    folder = folder_of(architecture)
    sampler, scorer = (start(folder, train={"lora_rank": 0}) for start in (start_sampler, start_scorer))
    with torch.no_grad():
        for parameter in scorer.parameters().values():
            parameter.mul_(1.1)
    sampler.load(sampler.stage(Weights(1, scorer.weights())), scorer.probes())
    records = generate(sampler, uneven_requests(), [1] * 4)
    assert scored(scorer, records) == pytest.approx(logged(records), abs=1e-4)
    # Qwen3.5's stored versions have no tower.
    assert any("vision" in name or "visual" in name for name in scorer.parameters()) == (
        architecture != "qwen3_5"
    )
    assert not sampler.sight.sees


def test_qwen3_5_goes_from_an_adapter_to_full_weights_with_its_checkpoints_names(start_sampler, folder_of):
    folder = folder_of("qwen3_5")
    weights = random_weights(start_scorer(folder), 1)
    sampler = start_sampler(folder, train={"lora_rank": 0})
    sampler.load(staged := sampler.stage(weights), [])
    assert_match_reference(generate(sampler, uneven_requests()[-1:], [1]), merged(folder, weights))
    names = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for_vllm = sampler._checkpoint.whole_names(staged.components[COMPONENT].tensors)
    assert set(for_vllm) == {name for name in names if ".visual." not in name}


def test_an_imported_adapter_that_changes_a_tower_is_refused(start_sampler, folder_of, tmp_path):
    folder = folder_of("gemma3")
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(plain_model(folder), settings).save_pretrained(tmp_path)
    with pytest.raises(BadVersion, match="changes a vision or audio tower"):
        start_sampler(folder).read_folder(tmp_path)


def test_a_layer_under_two_names_is_refused(start_sampler, folder_of):
    weights = random_weights(start_scorer(folder_of("qwen3_5")), 1)
    adapter = weights.components[COMPONENT]
    twice = {name.replace(".language_model.", "."): tensor for name, tensor in adapter.tensors.items()}
    doubled = ComponentWeights(adapter.tensors | twice, adapter.lora)
    with pytest.raises(BadVersion, match="binds to no layer"):
        start_sampler(folder_of("qwen3_5")).load(replace(weights, components={COMPONENT: doubled}), [])


def with_quantisation(folder, settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "FP8"),
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
    ],
)
def test_a_quantised_checkpoint_is_refused_by_name_before_its_download(
    folder, tmp_path, monkeypatch, settings, name
):
    shutil.copy(folder / "config.json", tmp_path)
    with_quantisation(tmp_path, settings)
    wanted = []
    monkeypatch.setattr(
        folders,
        "snapshot_download",
        lambda *_, allow_patterns, **__: wanted.extend(allow_patterns) or tmp_path,
    )
    with pytest.raises(ConfigError, match=f"someone/model is quantised with {name}"):
        Checkpoint(language_config("someone/model"))
    assert wanted == ["config.json"]


def test_gpt_oss_is_served_and_trained_from_its_mxfp4_checkpoint(start_sampler, tmp_path):
    folder = build_tiny_model(tmp_path, "gpt_oss")
    reference = plain_model(folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    noise = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=noise)
        # Two numbers to a byte, and a power of two for each 32 of them.
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        reference.get_parameter(name).data = torch.cat([sizes, -sizes])[codes].flatten(2).mT / 16
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with_quantisation(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})

    sampler, scorer = start_sampler(folder), start_scorer(folder)
    records = generate(sampler, uneven_requests())
    assert_match_reference(records, reference)
    scorer.score(answers_of(records)).logprobs.sum().backward()
    assert all(own.grad.any() for name, own in scorer.parameters().items() if "lora_B" in name)

    sampler.write_folder(Weights(), exported := tmp_path / "exported", merged=True)
    tokens = prompt(6)
    found, expected = (reference_logprobs(own, [1], tokens) for own in (plain_model(exported), reference))
    assert found == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ConfigError, match="needs an adapter"):
        start_scorer(folder, train={"lora_rank": 0})


def test_in_bfloat16_the_probes_allow_rounding_and_refuse_an_adapter_that_binds_nothing(
    start_sampler, folder
):
    """The trainer is in float32, and so rounds otherwise than the engine."""
    sampler, scorer = start_sampler(folder, dtype="bfloat16"), start_scorer(folder)
    weights = random_weights(scorer, 1, size=0.1)
    probes = probes_of(scorer, weights)
    sampler.load(weights, probes)
    with pytest.raises(BadVersion, match="its probes are"):
        sampler.load(Weights(2), probes)
    assert (probe_limit("float32"), probe_limit("float32", "bfloat16")) == (0.001, 0.25)
