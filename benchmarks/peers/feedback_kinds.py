"""What each kind of feedback teaches on the E2E set: the facts that are stated, and those that are invented.

  before  the base model, which is scored once for all the others
  score   a thumb for stating every fact and nothing else
  edit    a wrong answer is replaced by a person's own description, one that would earn the thumb if any does
  text    a wrong answer gets a thumb down, and a complaint that names its faults

A right answer always gets a thumb up. Each run is added to RESULTS/kinds.jsonl, with its held-out answers,
and is not made twice. Flags that are not listed here go to `liveloop rehearse`.
"""

import argparse
import csv
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.peers import e2e
from liveloop_cli.main import _parser
from liveloop_cli.rehearse.command import read_plan
from liveloop_cli.rehearse.rehearsal import MOST_AT_ONCE, Plan, Rehearsal
from liveloop_cli.rehearse.settings import rehearsal_config
from liveloop_cli.rehearse.task import Example
from liveloop_cli.sandbox import config_place, running

FEEDBACK = {"before": "thumb", "score": "thumb", "edit": "edit", "text": "text"}
FLAGS = [
    *("--input=mr", "--label=ref", f"--system={e2e.SYSTEM}", "--max-tokens=80"),
    *(f"--score={e2e.__file__}:states_the_facts", "--answers=320", "--test-rows=100"),
]


def run(case: str, plan: Plan) -> dict[str, Any]:
    answers: dict[str, str] = {}  # held out, by their list of facts
    held_out = set(map(id, plan.task.test))

    def score(answer: str, example: Example) -> float:
        if id(example) in held_out:
            answers[example.input] = answer
        return plan.task.score(answer, example)

    watched = replace(plan, task=replace(plan.task, score=score), scored_at=())
    with (
        config_place(None, "rehearsal.toml") as place,
        running(place, rehearsal_config(plan.name, plan.policy)) as sandbox,
        sandbox.client() as client,
        ThreadPoolExecutor(MOST_AT_ONCE) as pool,
    ):
        rehearsal = Rehearsal(sandbox, client, pool, watched)
        if case == "before":
            rehearsal.score()
            return {"answers": answers}
        drift = rehearsal.prepare_drift()

        def show_hints() -> bool:
            for report in rehearsal.hints[-1:]:
                print(report, flush=True)
            return False

        (last,) = rehearsal.play(is_over=show_hints)
        return {
            "answers": answers,
            "served_well": rehearsal.served_well / rehearsal.answers,
            "drift": drift.of(f"{plan.name}@{last.version}"),
            "version": last.version,
            "hints": rehearsal.hints,
        }


def with_training(plan: Plan, replay: float | None) -> Plan:
    """A busy machine must not cut updates short. With the default micro-batch, a trainer takes 8 GB."""
    settings = {"deadline": 86_400.0, "micro_batch_tokens": 512}
    if replay is not None:
        settings["replay"] = replay
    train = plan.policy.train.model_copy(update=settings)
    return replace(plan, policy=plan.policy.model_copy(update={"train": train}))


def figures(answers: dict[str, str]) -> dict[str, float]:
    pairs = [e2e.facts_and_stated(answer, mr) for mr, answer in answers.items()]
    covered = sum(len(facts & stated) for facts, stated in pairs)
    return {
        "coverage": covered / sum(len(facts) for facts, _ in pairs),
        "invented an answer": fmean(len(stated - facts) for facts, stated in pairs),
        "thumbs up": fmean(not e2e.find_faults(answer, mr) for mr, answer in answers.items()),
        "words": fmean(len(answer.split()) for answer in answers.values()),
    }


def one_row_a_list(source: Path, folder: Path) -> Path:
    """The file has a row for each person's description. The first with the fewest faults is kept."""
    best: dict[str, tuple[int, str]] = {}
    with source.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            faults = len(e2e.find_faults(row["ref"], row["mr"]))
            if row["mr"] not in best or faults < best[row["mr"]][0]:
                best[row["mr"]] = faults, row["ref"]
    path = folder / f"best-{source.name}"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("mr", "ref"), *((mr, ref) for mr, (_, ref) in best.items())])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="FOLDER", help="holds e2e/")
    add("--results", type=Path, required=True, help="a folder, for one series with the same flags")
    add("--cases", nargs="*", choices=FEEDBACK, default=list(FEEDBACK), help="none only shows the figures")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--replay", type=float, help="in place of the default. At 0 a run takes under half as long")
    arguments, flags = parser.parse_known_args()

    arguments.results.mkdir(parents=True, exist_ok=True)
    log = arguments.results / "kinds.jsonl"
    log.touch()
    train = one_row_a_list(arguments.data / "e2e" / "devset.csv", arguments.results)
    test = one_row_a_list(arguments.data / "e2e" / "testset_w_refs.csv", arguments.results)
    line = ["rehearse", f"--model={arguments.model}", str(train), f"--test={test}", *FLAGS]
    for case in arguments.cases:
        if any(json.loads(own)["case"] == case for own in log.read_text().splitlines()):
            continue
        print(f"\n== {case}", flush=True)
        began = time.monotonic()
        plan = read_plan(_parser().parse_args([*line, f"--feedback={FEEDBACK[case]}", *flags]))
        plan = with_training(plan, arguments.replay)
        result = {"case": case, **run(case, plan), "minutes": (time.monotonic() - began) / 60}
        with log.open("a") as file:
            print(json.dumps(result), file=file)

    for result in map(json.loads, log.read_text().splitlines()):
        shown = figures(result["answers"])
        shown |= {name: result[name] for name in ("served_well", "drift", "minutes") if name in result}
        print(f"{result['case']:<8}", ", ".join(f"{name} {value:.3g}" for name, value in shown.items()))


if __name__ == "__main__":
    main()
