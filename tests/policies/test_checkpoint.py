"""Finding and fingerprinting a base model, and saying what is wrong with a bad one."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from liveloop_core.errors import ConfigError, InvalidRequest
from liveloop_policies import precision
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.precision import choose_device
from tests.policies.helpers import (
    END_OF_TEXT_ID,
    END_OF_TURN_ID,
    assert_match_reference,
    generate,
    language_config,
    merged,
    probes_of,
    random_weights,
    request,
    start_scorer,
)
from tests.tiny_models import build_tiny_model


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_tensor(folder):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del tensors["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def drop_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


DAMAGE = {
    "no folder": shutil.rmtree,
    "pickled weights": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "broken weights": lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
    "a missing tensor": drop_tensor,
    "other shapes": lambda folder: edit_config(folder, intermediate_size=48),
    "no config": lambda folder: (folder / "config.json").unlink(),
    "broken config": lambda folder: (folder / "config.json").write_text("{"),
    "unknown architecture": lambda folder: edit_config(folder, model_type="unheard_of"),
    "not a language model": lambda folder: edit_config(folder, model_type="vit"),
    "no tokenizer": drop_tokenizer,
    "broken tokenizer": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    "broken generation config": lambda folder: (folder / "generation_config.json").write_text("{"),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_bad_folder_is_a_config_error_that_names_it(start_sampler, copy, fault):
    DAMAGE[fault](copy)
    for start in (start_sampler, start_scorer):
        with pytest.raises(ConfigError, match=str(copy)):
            start(copy)


def test_an_empty_tokenizer_made_up_from_the_architecture_is_refused(folder_of, tmp_path):
    drop_tokenizer(copy := shutil.copytree(folder_of("qwen2"), tmp_path / "copy"))
    with pytest.raises(ConfigError, match="tokenizer"):
        Checkpoint(language_config(copy))


@pytest.mark.parametrize("unknown", ["<unk>", "absent"])
def test_a_vocabulary_of_digits_is_served_and_trained(start_sampler, copy, unknown):
    words = ["<s>", "<unk>", *"0123456789"]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unknown))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<unk>"])
    drop_tokenizer(copy)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(copy)
    sampler, scorer = start_sampler(copy), start_scorer(copy)
    assert sampler.prompts.completion("1 2", None) == [3, 4]
    weights = random_weights(scorer, 1)
    sampler.load(weights, probes_of(scorer, weights))
    (record,) = generate(sampler, [request([3, 4])], [1])
    assert_match_reference([record], merged(copy, weights))
    if unknown == "absent":
        with pytest.raises(InvalidRequest, match="the tokenizer cannot read prompt"):
            sampler.prompts.completion("a", None)


def test_hashes_follow_the_content_and_not_the_place(folder, copy, tmp_path):
    other = build_tiny_model(tmp_path / "other", seed=1)
    first, moved, reseeded = (Checkpoint(language_config(each)).base.hashes for each in (folder, copy, other))
    assert dict(first) == dict(moved)
    assert first["tokenizer"] == reseeded["tokenizer"]
    assert first["weights"] != reseeded["weights"]


def test_end_tokens_come_from_every_file_that_names_one(copy):
    assert Checkpoint(language_config(copy)).end_token_ids() == {END_OF_TEXT_ID, END_OF_TURN_ID}
    (copy / "generation_config.json").unlink()
    edit_config(copy, eos_token_id=5)
    assert Checkpoint(language_config(copy)).end_token_ids() == {END_OF_TEXT_ID, 5}


def test_a_gpu_that_cannot_be_used_is_an_error_unless_the_cpu_is_asked_for(monkeypatch, tmp_path):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(precision, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidiactl").touch()
    assert choose_device("auto").type != "cuda"

    (tmp_path / "nvidia3").touch()
    for name in ("auto", "cuda:0"):
        with pytest.raises(ConfigError, match=r"cannot use: The NVIDIA driver .* too old\. To run"):
            choose_device(name)
    assert choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type != "cuda"


@pytest.mark.parametrize(("cards", "name"), [(0, "cuda"), (1, "cuda:1")])
def test_a_device_that_is_not_there_is_a_config_error(monkeypatch, cards, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    with pytest.raises(ConfigError, match="no such device"):
        choose_device(name)
