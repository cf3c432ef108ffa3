"""Prints the pipelines' tables of docs/memory.md. It exits 1 if one does not fit, or is under its trace."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.memory_plan.comparing import Comparison
from benchmarks.memory_plan.pipeline_tracing import trace_server, trace_trainer
from benchmarks.memory_plan.pipelines import PIPELINES, save_configs
from liveloop_core.config import parse_config
from liveloop_policies.diffusion.memory.needs import Base
from liveloop_policies.diffusion.memory.plan import PipelinePlan
from liveloop_policies.memory.cards import GIB, gib, imagined_machine
from liveloop_policies.memory.plan import Plan, Wish, find_plan
from liveloop_policies.memory.start import make_wish

# The stages, and a card that the defaults must fit them on.
CASES = {
    "flux": (["FLUX.1-dev"], 24),
    "workflow": (["FLUX.1-dev", "Wan-1.3B-I2V"], 80),
    "sdxl": (["SDXL"], 24),
    "sd3": (["SD3-medium"], 24),
    "z-image": (["Z-Image"], 24),
    "qwen-image": (["Qwen-Image"], 80),
    "flux2": (["FLUX.2-dev"], 80),
}
_CARDS = [(16, 1), (24, 1), (32, 1), (40, 1), (48, 1), (80, 1), (80, 2)]  # their size, and how many


def plan_on(folders: list[Path], size: float, **settings: Any) -> Plan | None:
    return find_plan(_wish(folders, size, settings))


def _wish(folders: list[Path], size: float, settings: dict[str, Any]) -> Wish:
    """Several are the stages of a workflow."""
    tables = {folder.name: {"kind": "diffusion", "model": str(folder)} | settings for folder in folders}
    if len(folders) > 1:
        tables["workflow"] = {"kind": "workflow", "stages": list(tables)}
    wish = make_wish(parse_config({"policies": tables}).policies, imagined_machine(size))
    assert wish
    return wish


def compare(plan: PipelinePlan) -> Iterator[tuple[str, Comparison]]:
    dtype = {"dtype": plan.wish.dtype}
    served = plan.sampler_config().model_copy(update=dtype)
    yield "server", Comparison(plan.serving.tensors, trace_server(served, plan.holding, plan.wish.requests))
    limits = {"max_pixels": served.max_pixels, "max_frames": served.max_frames}
    trained = plan.scorer_config().model_copy(update=dtype | limits)
    yield "trainer", Comparison(plan.training.tensors, trace_trainer(trained, plan.placement))


def print_cards(folder: Path) -> None:
    print(
        "| |", " | ".join(f"{size} GB" if count == 1 else f"{count} x {size}" for size, count in _CARDS), "|"
    )
    print("|---" * (len(_CARDS) + 1) + "|")
    for stages in [*([name] for name in PIPELINES), CASES["workflow"][0]]:
        wish = _wish([save_configs(name, folder) for name in stages], 80, {})
        plans = [find_plan(wish.on(imagined_machine(size, count).cards)) for size, count in _CARDS]
        cells = [", ".join(map(_summary, plan.pipelines)) if plan else "no" for plan in plans]
        print(f"| {' to '.join(stages)} |", " | ".join(cells), "|", flush=True)


def print_traces(folder: Path, cases: list[str]) -> bool:
    print("| pipeline | card | plan | | planned GiB | traced GiB | excess |")
    print("|---" * 7 + "|")
    holds = True
    for case in cases:
        stages, size = CASES[case]
        plan = plan_on([save_configs(name, folder) for name in stages], size)
        if plan is None:
            print(f"| {case} | {size} GB | does not fit |")
            holds = False
            continue
        for pipeline in plan.pipelines:
            card = f"{size} GB, with {gib(plan.budget.spare(0))} spare"
            for process, result in compare(pipeline):
                holds &= result.traced <= result.planned
                figures = f"{result.planned / GIB:.2f} | {result.traced / GIB:.2f} | {result.excess:+.1%}"
                name = pipeline.wish.name + " in the workflow" * (len(stages) > 1)
                print(f"| {name} | {card} | {_summary(pipeline)} | {process} | {figures} |", flush=True)
    return holds


def _summary(plan: PipelinePlan) -> str:
    frames = f" x {plan.shape.frames}" if plan.wish.sizes.makes_video else ""
    marks = {
        "e": plan.holding.offloads_encoders,
        "h": plan.base is Base.OFFLOADED,
        "t": plan.holding.tiles,
        "q": plan.base is Base.ROUNDED,
    }
    letters = "".join(letter for letter, applies in marks.items() if applies)
    return f"{plan.shape.pixels / 2**20:.2g}{frames} {letters}".strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"trace only these, of {', '.join(CASES)}")
    parser.add_argument("--cards", action="store_true", help="print what fits on which card, with no traces")
    arguments = parser.parse_args()
    for name in set(arguments.cases) - CASES.keys():
        parser.error(f"{name} is none of {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.cards:
            print_cards(Path(folder))
        elif not print_traces(Path(folder), arguments.cases or list(CASES)):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
