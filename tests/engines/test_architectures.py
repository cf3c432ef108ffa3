"""Today's families in vLLM's own classes, and through `liveloop up`."""

import json
import os
import subprocess
import sys
from itertools import count
from statistics import fmean

import pytest

from tests.engines.driving import NEEDS_VLLM
from tests.loop.users import liking, visit, wait_until_settled
from tests.policies.helpers import mean_gap
from tests.processes import Up
from tests.tiny_models import TODAYS, build_tiny_model

NEEDS_A_GPU = {"qwen3_5", "gpt_oss", "nemotron_h"}  # the rig lacks a kernel of theirs
TRAIN = {"batch_size": 32, "learning_rate": 5e-3, "lora_rank": 4, "max_wait": "3s"}
ROUNDS = 12


@pytest.mark.long
@pytest.mark.parametrize("architecture", [pytest.param(name, marks=NEEDS_VLLM) for name in TODAYS])
def test_vllm_binds_an_adapter_and_computes_what_the_trainer_does(architecture, tmp_path):
    runs = architecture not in NEEDS_A_GPU
    command = [sys.executable, "-m", "tests.engines.one_architecture", tmp_path, architecture, str(runs)]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    result = json.loads(output.splitlines()[-1])
    assert result["unbound"] == []
    if runs:
        assert result["vllm"] == pytest.approx(result["trainer"], abs=1e-4)
        assert mean_gap(result["vllm"], result["base"]) > 0.05


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("architecture", TODAYS)
def test_a_rewarded_token_is_learned_through_up(architecture, tmp_path):
    """The control is the same traffic with one reward for all, which must leave the model as it is."""
    seeds = count()

    def liked_share(rounds, **options):
        """Of the last three rounds."""
        ids = []
        for _ in range(rounds):
            ids += visit(up, TRAIN["batch_size"], next(seeds), max_tokens=1, **options)[0]
            wait_until_settled(up)
        return fmean(liking(up, each) for each in ids[-3 * TRAIN["batch_size"] :])

    model = build_tiny_model(tmp_path / "model", architecture, hidden_size=64)
    with Up(tmp_path, model, engine="transformers", train=TRAIN) as up:
        control = liked_share(3, reward=lambda *_: 0.0)
        assert up.status()["version"] == 0
        if control > 0.5:  # the rarer kind of token is rewarded, so that there is something to learn
            control = 1 - control
            learned = 1 - liked_share(ROUNDS, reward=lambda *answer: 1 - liking(*answer))
        else:
            learned = liked_share(ROUNDS)
    print(f"\n{architecture}: {control:.2f} to {learned:.2f}")
    assert learned > control + 0.2
