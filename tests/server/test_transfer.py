import io
import json
import re
import tarfile

import peft
import pytest
import safetensors.torch
import torch

from liveloop_cli.main import main
from liveloop_core.config import TrainConfig
from liveloop_server import transfer
from tests.policies.helpers import start_scorer
from tests.serving import ENDLESS, POLICY, largest_gap, publish, refusal
from tests.tiny_models import build_tiny_model, plain_model

FULL = {"train": {"lora_rank": 0}}


def shell(server, *arguments):
    return main([*map(str, arguments), "--url", server.url])


def gap(server, version, model):
    server.wait_for_version(version)
    return largest_gap(server.inference(server.chat(max_tokens=16, logit_bias=ENDLESS)["id"]), model)


def save_adapter(base, target, **options):
    torch.manual_seed(0)
    settings = {
        "r": 4,
        "lora_alpha": 2,
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "init_lora_weights": False,
    }
    model = peft.get_peft_model(plain_model(base), peft.LoraConfig(**settings | options)).eval()
    model.save_pretrained(target)
    return model


@pytest.mark.parametrize("settings", [{}, FULL])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_rslora": True, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"layers.1.mlp.down_proj": 5}}],
)
def test_an_imported_adapter_is_served_as_peft_computes_it(
    start_server, folder, tmp_path, options, settings, reference
):
    server, model = start_server(**settings), save_adapter(folder, tmp_path / "adapter", **options)
    assert shell(server, "import", POLICY, tmp_path / "adapter") == 0
    assert gap(server, 1, model) < 1e-4 < 0.1 < gap(server, 1, reference)
    assert server.versions()[1]["report"]["outcome"] == "imported"
    assert not list(tmp_path.glob("transfer-*"))


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "mixtral"])
def test_a_sharded_checkpoint_goes_in_and_comes_out(start_server, folder_of, tmp_path, architecture):
    server = start_server(model=folder_of(architecture), **FULL)
    model = plain_model(build_tiny_model(tmp_path / "other", architecture, seed=1))
    model.save_pretrained(tmp_path / "in", max_shard_size="30KB")
    assert shell(server, "import", POLICY, tmp_path / "in") == 0
    assert gap(server, 1, model) < 1e-4
    assert shell(server, "export", POLICY, 1, tmp_path / "out") == 0
    assert gap(server, 1, plain_model(tmp_path / "out")) < 1e-4
    exported, original = (
        safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("out", "other")
    )
    assert exported.keys() == original.keys()
    assert all(torch.equal(exported[name], original[name]) for name in original)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_an_exported_adapter_gives_the_served_logprobs_in_peft_and_merged(
    start_server, folder_of, tmp_path, architecture
):
    server = start_server(model=(folder := folder_of(architecture)))
    publish(server.policy, start_scorer(folder))
    assert shell(server, "export", POLICY, 1, tmp_path / "adapter") == 0
    assert shell(server, "export", POLICY, 1, tmp_path / "merged", "--merged") == 0
    models = [
        peft.PeftModel.from_pretrained(plain_model(folder), tmp_path / "adapter"),
        plain_model(tmp_path / "merged"),
    ]
    gaps = [gap(server, 1, model) for model in models]
    print(f"largest gap {max(gaps):.2g}")
    assert max(gaps) < 1e-4
    assert {"tokenizer.json", "generation_config.json"} <= {
        path.name for path in (tmp_path / "merged").iterdir()
    }


def test_a_version_made_of_deltas_is_exported_whole(start_server, folder, tmp_path):
    server, scorer = start_server(**FULL), start_scorer(folder, train=TrainConfig(lora_rank=0))
    for _ in range(3):
        publish(server.policy, scorer)
    assert shell(server, "export", POLICY, 3, tmp_path / "out") == 0
    assert gap(server, 3, plain_model(tmp_path / "out")) < 1e-4


def test_in_manual_mode_an_import_waits(start_server, folder, tmp_path, capsys):
    server = start_server(release={"mode": "manual"})
    save_adapter(folder, tmp_path / "adapter")
    assert shell(server, "import", POLICY, tmp_path / "adapter", "--json") == 0
    assert json.loads(capsys.readouterr().out) == {"policy": POLICY, "version": 1, "released": False}
    assert server.chat()["policy_version"] == 0


def change_tensors(change):
    def spoil(path):
        tensors = safetensors.torch.load_file(path)
        safetensors.torch.save_file(
            dict(change(name, tensor.clone()) for name, tensor in tensors.items()), path
        )

    return spoil


def change_config(name="adapter_config.json", **changes):
    def spoil(path):
        config = path.with_name(name)
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return spoil


SPOILERS = {
    "non-finite log-probabilities": change_tensors(
        lambda name, tensor: (name, tensor * (1e30 if re.search(r"lora|lm_head|\.norm", name) else 1))
    ),
    "int8": change_tensors(lambda name, tensor: (name, tensor.to(torch.int8))),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "non-finite": change_tensors(lambda name, tensor: (name, tensor / 0)),
    "shape": change_tensors(lambda name, tensor: (name, tensor[..., 1:].contiguous())),
    "binds to no|missing": change_tensors(lambda name, tensor: (name.replace("layers", "blocks"), tensor)),
}
CHECKPOINT_SPOILERS = {
    "in another file": lambda path: path.with_name("old.safetensors").write_bytes(path.read_bytes()),
    "hidden_act": change_config("config.json", hidden_act="gelu"),
}
ADAPTER_SPOILERS = {
    "binds nothing": lambda path: safetensors.torch.save_file({}, path),
    "use_dora": change_config(use_dora=True),
    "but r is 8": change_config(r=8),
    "lora_alpha": change_config(lora_alpha="high"),
    "not a LoRA config": change_config(rank_pattern=5),
    "is missing": lambda path: path.with_name("adapter_config.json").unlink(),
}


@pytest.mark.parametrize("kind", ["adapter", "checkpoint"])
def test_bad_weights_are_refused_with_the_reason(start_server, folder, tmp_path, capsys, kind):
    is_adapter = kind == "adapter"
    server = start_server(**{} if is_adapter else FULL)
    for number, (reasons, spoil) in enumerate(
        (SPOILERS | (ADAPTER_SPOILERS if is_adapter else CHECKPOINT_SPOILERS)).items()
    ):
        target = tmp_path / str(number)
        save_adapter(folder, target) if is_adapter else plain_model(folder).save_pretrained(target)
        spoil(next(target.glob("*.safetensors")))
        assert shell(server, "import", POLICY, target) == 1
        message = capsys.readouterr().err.splitlines()[-1]
        assert any(reason in message for reason in reasons.split("|")), message
    assert (server.status()["latest_version"], server.chat()["policy_version"]) == (0, 0)


def test_a_checkpoint_needs_a_policy_with_full_weights(server, folder, capsys):
    assert shell(server, "import", POLICY, folder) == 1
    assert "lora_rank = 0" in capsys.readouterr().err


def test_an_archive_is_never_trusted(server, tmp_path):
    route, archive = f"/admin/policies/{POLICY}/import", io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("../escaped.safetensors"), io.BytesIO())
    assert "no .safetensors" in refusal(server.http.post(route, content=archive.getvalue()), 400)["message"]
    assert not list(tmp_path.rglob("escaped*"))
    assert "tar archive" in refusal(server.http.post(route, content=b"not one"), 400)["message"]
    assert refusal(server.http.post(route, content=bytes(transfer.max_import_bytes(server.policy) + 1)), 413)
