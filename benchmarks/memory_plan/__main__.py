"""Prints the tables of docs/memory.md. It exits 1 if a target does not fit, or a plan misses its trace."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import transformers

from benchmarks.memory_plan.comparing import TARGETS, Comparison, compare, compare_serving, plan_on
from benchmarks.memory_plan.models import MODELS, save_config
from liveloop_core.config import LanguageConfig
from liveloop_policies.language.memory.training import Mode
from liveloop_policies.memory.cards import GIB

_CARDS = [(24, 1), (24, 2), (32, 1), (40, 1), (48, 1), (80, 1), (80, 2)]  # their size, and how many
_OTHERS: list[tuple[str, int, dict[str, Any]]] = [
    ("Qwen3-4B", 80, {"max_context": 2048}),
    ("Qwen3-0.6B", 48, {"train": {"lora_rank": 0}}),
    ("Llama-3.1-8B", 48, {}),
    ("Qwen3.5-9B", 32, {}),
    ("Gemma-3-12B", 48, {}),
    ("Gemma-4-E4B", 24, {}),
    ("gpt-oss-20b", 80, {}),
    ("Mistral-Small-3.1-24B", 80, {}),
    ("LFM2-1.2B", 24, {}),
    ("Nemotron-H-8B", 40, {}),
]


def print_cards(folder: Path) -> None:
    print(
        "| |", " | ".join(f"{size} GB" if count == 1 else f"{count} x {size}" for size, count in _CARDS), "|"
    )
    print("|---" * (len(_CARDS) + 1) + "|")
    for name in MODELS:
        config = LanguageConfig(kind="language", model=str(save_config(name, folder)))
        cells = []
        for size, count in _CARDS:
            plan = plan_on(config, size, count)
            trainer = plan.trainers[0] if plan else None
            cells.append(f"{trainer.context // 1024}k{' h' * bool(trainer.host)}" if trainer else "no")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def print_traces(folder: Path, names: list[str]) -> bool:
    print("| model | card | tokens | | planned GiB | traced GiB | excess |")
    print("|---" * 7 + "|")
    holds = True
    cases = [(name, size, {}, context) for name, size, context in TARGETS]
    for name, size, settings, least in [*cases, *((*case, 0) for case in _OTHERS)]:
        if names and name not in names:
            continue
        plan = plan_on(
            LanguageConfig(kind="language", model=str(save_config(name, folder)), **settings), size
        )
        if plan is None or plan.trainers[0].context < least:
            print(f"| {name} | {size} GB | does not fit |")
            holds = False
            continue
        (trainer,) = plan.trainers
        result = compare(trainer)
        holds &= result.holds
        mode = "activations kept" if trainer.mode is Mode.KEPT else trainer.mode.name.lower()
        if not trainer.config.train.lora_rank:
            mode += ", full weights"
        _print_row(name, size, trainer.context, f"the trainer, {mode}", result)
    for name, size, least in TARGETS:
        if names and name not in names:
            continue
        config = LanguageConfig(kind="language", model=str(save_config(name, folder)), engine="transformers")
        plan = plan_on(config, size)
        assert plan and plan.engines[0].context >= least
        result = compare_serving(plan)
        holds &= result.holds
        _print_row(name, size, plan.engines[0].context, "the transformers engine", result)
    return holds


def _print_row(name: str, size: int, tokens: int, traced: str, result: Comparison) -> None:
    figures = f"{result.planned / GIB:.2f} | {result.traced / GIB:.2f} | {result.excess:+.1%}"
    print(f"| {name} | {size} GB | {tokens:,} | {traced} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="trace only these")
    parser.add_argument("--cards", action="store_true", help="print what fits on which card, with no traces")
    arguments = parser.parse_args()
    for name in set(arguments.models) - MODELS.keys():
        parser.error(f"{name} is none of {', '.join(MODELS)}")
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.cards:
            print_cards(Path(folder))
        elif not print_traces(Path(folder), arguments.models):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
