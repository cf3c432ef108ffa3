"""The check of a GPU, at toy sizes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
WITHOUT_THE_SERVERS_LIBRARIES = """
import sys
from pathlib import Path

sys.modules |= dict.fromkeys(["av", "fastapi", "grpc", "pyarrow", "redis", "tomlkit", "vllm"])
from benchmarks.gpu_check import checks

for name in sys.argv[2:]:
    (folder := Path(sys.argv[1], name)).mkdir()
    getattr(checks, name)(checks.Rounds(folder / "figures.json"), folder / "model", is_tiny=True)
"""


def gpu_check(*arguments):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "scripts/gpu-check", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.long
def test_each_model_swaps_twice_with_none_of_the_servers_libraries(tmp_path):
    names = ["chat", "choices", "diffusion", "pictures", "camera"]
    command = [sys.executable, "-c", WITHOUT_THE_SERVERS_LIBRARIES, tmp_path, *names]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    for name in names:
        figures = json.loads((tmp_path / name / "figures.json").read_text())
        assert figures["version"] == 2 and figures["kl"] > 0
        assert figures["parity_error"] is None if name == "pictures" else figures["parity_error"] < 1e-4


@pytest.mark.long
def test_the_script_reports_a_check(tmp_path):
    done = gpu_check("--tiny", "--only", "control", "--json", tmp_path / "figures.json")
    assert done.returncode == 0, done.stderr
    control = json.loads((tmp_path / "figures.json").read_text())["control"]
    assert (control["outcome"], control["version"]) == ("passed", 2)


def test_real_sizes_are_refused_without_a_gpu():
    done = gpu_check()
    assert done.returncode == 2 and "finds no CUDA device" in done.stderr
