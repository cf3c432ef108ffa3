"""`liveloop doctor`."""

import json
import os
import tomllib
from pathlib import Path

import pytest
import tomlkit

from liveloop_cli.doctor import command, machine, trial
from liveloop_cli.main import main
from liveloop_core.config import parse_config
from tests.diffusion.pipelines import table
from tests.processes import write_config


def doctor(capsys, *arguments):
    """Its exit status, its JSON, and what it says."""
    try:
        status = main(["doctor", *map(str, arguments), "--json"])
    except SystemExit as ending:
        status = ending.code
    printed = capsys.readouterr()
    return status, json.loads(printed.out), printed.err


def test_it_plans_for_a_card_that_is_not_there(config_folder, capsys):
    assert os.listdir(config_folder("Qwen3-8B")) == ["config.json"]
    status, report, said = doctor(capsys, "--model", config_folder("Qwen3-8B"), "--gpu-memory", 24)
    assert (status, report["fits"], report["max_context"], report["problems"]) == (0, True, 4096, [])
    assert report["serving_gib"] > 15.3 and report["serving_gib"] + report["training_gib"] <= 22
    assert "served by vllm on cuda:0 in bfloat16" in said and "torch 2." in said

    status, report, said = doctor(capsys, "--model", config_folder("Qwen3-32B"), "--gpu-memory", 24)
    assert (status, report["fits"], report["max_context"]) == (1, False, 0) and report["serving_gib"] > 61
    assert "a card of 80 GB" in report["problems"][0] and report["problems"][0] in said


@pytest.mark.parametrize("flags", [["--gpu-memory", 80], []])
def test_it_names_a_quantised_checkpoint(config_folder, capsys, tmp_path, flags):
    settings = json.loads(Path(config_folder("Qwen3-8B"), "config.json").read_bytes())
    settings["quantization_config"] = {"quant_method": "awq"}
    (tmp_path / "config.json").write_text(json.dumps(settings), "utf-8")
    status, report, _ = doctor(capsys, "--model", tmp_path, *flags)
    assert (status, report["fits"]) == (1, False) and "AWQ" in report["problems"][0]


def test_no_secret_is_in_the_report(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-private-token")
    status, report, said = doctor(capsys, "--model", "/nowhere/a-private-token", "--gpu-memory", 24)
    assert status == 1 and "/nowhere/***" in said and "private" not in said + json.dumps(report)


def test_it_reads_the_drivers_own_tool(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(
        "#!/bin/sh\necho 'NVIDIA L4, 580.65.06, 512, 23034'\necho 'NVIDIA GB10, 580.65.06, [N/A], [N/A]'"
    )
    tool.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    first, second = machine.card_states()
    assert first == ("NVIDIA L4", "580.65.06", 512 << 20, 23034 << 20) and second.total == 0
    tool.unlink()
    assert machine.card_states() == []


@pytest.mark.long
def test_it_trains_and_swaps_in_a_sandbox(folder, tmp_path, capsys, monkeypatch):
    def as_on_a_card(sandbox, name, policy, fills_context):
        return trial.run_trial(sandbox, name, policy, fills_context=True)

    monkeypatch.setattr(command, "run_trial", as_on_a_card)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the sandbox's handlers would outlive the test
    monkeypatch.chdir(tmp_path)
    settings = {"device": "cpu", "max_context": 200, "release": {"mode": "manual"}}
    config = write_config(tmp_path / "liveloop.toml", folder, train={"learning_rate": 0}, **settings)
    status, report, said = doctor(capsys, config)
    assert (status, report["fits"], report["max_context"], report["problems"]) == (0, True, 200, []), said
    (tried,) = report["trials"].values()
    assert tried["version"] == 2 and tried["figures"]["parity_kl"] < 1e-4 and 190 < tried["longest"] <= 200
    assert tried["generated_per_second"] > 0 and tried["trained_per_second"] > 0
    assert report["serving_gib"] > 0.1 and report["training_gib"] > 0.1
    assert os.listdir(tmp_path) == ["liveloop.toml"]


def test_a_trial_keeps_the_algorithm_that_a_gate_chose_though_it_leaves_the_gate_out():
    gated = {"kind": "diffusion", "model": "any", "release": {"off_policy": {}}}
    written = trial.trial_config(parse_config({"policies": {"a": gated}}).policies)
    tried = parse_config(tomllib.loads(written)).policies["a"]
    assert tried.train.algorithm == "flow_grpo" and not tried.release.off_policy


@pytest.mark.long
def test_it_tries_a_workflow_whose_stages_learn_in_the_two_ways(pipeline_of, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    quick = {"device": "cpu", "train": {"micro_batch_steps": 8, "gradient_checkpointing": False}}
    tables = {
        "still": table(pipeline_of("flux"), "nft", **quick),
        "motion": table(pipeline_of("wan"), **quick),
        "clip": {"kind": "workflow", "stages": ["still", "motion"]},
    }
    tables["motion"]["train"]["passes"] = 2
    config = tmp_path / "liveloop.toml"
    config.write_text(tomlkit.dumps({"policies": tables}), "utf-8")
    status, report, said = doctor(capsys, config)
    assert (status, report["fits"], report["problems"]) == (0, True, []), said
    still, motion, clip = report["trials"].values()
    assert (still["version"], motion["version"], clip["version"]) == (2, 2, None)
    assert still["figures"]["kl"] > 0 and motion["figures"]["parity_kl"] < 1e-4
