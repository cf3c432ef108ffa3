"""Running two sides by turns, and reporting their ratio with a paired interval."""

import argparse
import json
import math
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import fmean, geometric_mean, stdev
from typing import Any

Figures = dict[str, float]
Side = Callable[[int], Figures]  # takes the pair's number, which both sides use as their seed

_PACKAGES = ["torch", "transformers", "diffusers", "vllm", "trl", "stable-baselines3", "sb3-contrib"]


def parser_for(doc: str | None, pairs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=_pair_count, default=pairs, help=f"runs of each side ({pairs})")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every run's figures here too")
    return parser


def _pair_count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


@dataclass(frozen=True)
class Ratio:
    """Ours over theirs: a geometric mean over pairs, with Student's 95% interval of its logarithm."""

    name: str
    ours: Sequence[float]
    theirs: Sequence[float]

    @property
    def value(self) -> float:
        return math.exp(fmean(self._logs))

    @property
    def interval(self) -> tuple[float, float] | None:
        if len(logs := self._logs) < 2:
            return None
        margin = student_95(len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
        return self.value / math.exp(margin), self.value * math.exp(margin)

    @property
    def _logs(self) -> list[float]:
        return [math.log(ours / theirs) for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    def __str__(self) -> str:
        interval = "{:.3g} to {:.3g}".format(*self.interval) if self.interval else "one pair"
        ours, theirs = (f"{geometric_mean(side):,.6g}" for side in (self.ours, self.theirs))
        return f"{self.name}: {ours} beside {theirs}, ratio {self.value:.3g} ({interval})"


def student_95(freedom: int) -> float:
    """The two-sided quantile, by bisection on the density's integral over the angle."""

    def mass(angle: float, parts: int = 2000) -> float:
        return angle * fmean(math.cos((at + 0.5) * angle / parts) ** (freedom - 1) for at in range(parts))

    low, high, wanted = 0.0, math.pi / 2, 0.95 * mass(math.pi / 2)
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if mass(middle) < wanted else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


class Report:
    """Prints each comparison as it ends, and keeps the JSON file up to date."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._pairs, self._path = arguments.pairs, arguments.json
        self._written: dict[str, Any] = {"arguments": sys.argv[1:], "hardware": hardware(), "ratios": []}
        print(", ".join(f"{name} {value}" for name, value in self._written["hardware"].items()), flush=True)

    def compare(self, work: str, ours: Side, theirs: Side) -> None:
        """Who goes first changes with each pair, so that a drifting machine favours neither."""
        runs: tuple[list[Figures], list[Figures]] = [], []
        for pair in range(self._pairs):
            for side in (1, 0) if pair % 2 else (0, 1):
                runs[side].append((ours, theirs)[side](pair))
        print(f"\n{work}", flush=True)
        for name in runs[0][0] | runs[1][0]:
            mine, its = ([run[name] for run in side if name in run] for side in runs)
            if mine and its and min(*mine, *its) > 0:
                self._add(work, Ratio(name, mine, its))
            else:
                self.note(work, name, ours=mine, theirs=its)

    def note(self, work: str, name: str, **series: Sequence[float]) -> None:
        """Figures that have no ratio."""
        for side, values in series.items():
            if values:
                print(f"  {name}, {side}: {', '.join(f'{value:,.4g}' for value in values)}", flush=True)
        self._written.setdefault("figures", []).append({"work": work, "name": name, **series})
        self._write()

    def _add(self, work: str, ratio: Ratio) -> None:
        print(f"  {ratio}", flush=True)
        entry = {"work": work, **vars(ratio), "ratio": ratio.value, "interval": ratio.interval}
        self._written["ratios"].append(entry)
        self._write()

    def _write(self) -> None:
        if self._path:
            self._path.write_text(json.dumps(self._written, indent=1))


def hardware() -> dict[str, Any]:
    import torch

    found: dict[str, Any] = {"processor": _processor(), "cores": cores()}
    found["GPU"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _processor() -> str:
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text(encoding="utf-8")):
            return named[1]
    return platform.processor() or platform.machine()
