"""Whether each family generates, passes parity, learns and swaps here, with its speed and peak memory.

The weights are random, so nothing is downloaded. Each check has a process of its own, so one that fails or
hangs costs only itself.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

CHECKS = ("chat", "choices", "diffusion", "pictures", "control", "camera")
SECONDS = {"chat": 190, "choices": 160, "diffusion": 170, "pictures": 170, "control": 30, "camera": 40}


def run_apart(check: str, size: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        figures = Path(scratch, "figures.json")
        figures.write_text("{}", encoding="utf-8")
        command = [sys.executable, "-m", "benchmarks.gpu_check.checks", check, size, str(figures)]
        try:
            status = subprocess.run(command, timeout=SECONDS[check]).returncode
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"stopped after {SECONDS[check]} s"
        return {"outcome": outcome, **json.loads(figures.read_text(encoding="utf-8"))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which also run without a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    arguments = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if not (has_gpu or arguments.tiny):
        parser.error(f"torch {torch.__version__} finds no CUDA device. --tiny runs toy sizes on the CPU")

    machine = {"device": torch.cuda.get_device_name() if has_gpu else "cpu"}
    report = {"machine": machine | {name: version(name) for name in ("torch", "transformers")}}
    for check in arguments.only:
        report[check] = run_apart(check, "tiny" if arguments.tiny else "real")
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2), encoding="utf-8")
    for name, figures in report.items():
        print(name)
        for figure, value in figures.items():
            print(f"  {figure:<28}{value:.4g}" if isinstance(value, float) else f"  {figure:<28}{value}")
    sys.exit(any(report[check]["outcome"] != "passed" for check in arguments.only))


if __name__ == "__main__":
    main()
