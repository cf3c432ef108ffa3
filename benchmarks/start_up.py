"""How long the commands that load no model take, from the start of the process to its end.

python -m benchmarks.start_up

The admin commands call a port that refuses them, so their time is all that comes before a server's reply.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
ADMIN = [
    "status",
    "versions p",
    "reload p 1",
    "rollback p",
    "resume p",
    "promote p",
    "pause p",
    "decisions p",
    "lineage p 1",
    "log p log.jsonl",
    "delete p --user u",
    "learn p --from q",
    "retire p",
    "import p adapter",
    "export p 1 out",
]


def cases() -> dict[str, tuple[list[str], int]]:
    """By name: Python's arguments, and the exit status that they should give."""
    command = ["-m", "liveloop_cli"]
    return {
        "python alone": (["-c", ""], 0),
        "import liveloop": (["-c", "import liveloop"], 0),
        "--help": ([*command, "--help"], 0),
        "--version": ([*command, "--version"], 0),
        "check": ([*command, "check", "--model", "any"], 0),
        "check, a workflow": ([*command, "check", str(EXAMPLES / "video" / "wan2.2.toml")], 0),
        "check, a reward function": ([*command, "check", str(EXAMPLES / "dataset" / "liveloop.toml")], 0),
        "drive": ([*command, "drive", str(EXAMPLES / "dataset" / "prompts.jsonl")], 1),
        **{line.split()[0]: ([*command, *line.split()], 1) for line in ADMIN},
    }


def seconds(arguments: list[str], status: int, folder: Path, url: str) -> float:
    environment = os.environ | {"LIVELOOP_URL": url, "PYTHONDONTWRITEBYTECODE": ""}
    began = time.perf_counter()
    result = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    taken = time.perf_counter() - began
    if result.returncode != status or (status and url not in result.stderr):
        raise SystemExit(f"{' '.join(arguments)} ended with {result.returncode}: {result.stderr}")
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each, after one that caches its bytecode")
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        folder, url = Path(name), f"http://127.0.0.1:{refusing.getsockname()[1]}"
        (folder / "adapter").mkdir()
        (folder / "adapter" / "adapter_model.safetensors").touch()
        print("| command | median, s | slowest, s |\n|---|---|---|")
        for case, (arguments, status) in cases().items():
            _, *times = (seconds(arguments, status, folder, url) for _ in range(runs + 1))
            print(f"| {case} | {statistics.median(times):.2f} | {max(times):.2f} |", flush=True)


if __name__ == "__main__":
    main()
