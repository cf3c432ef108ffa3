"""Held-out accuracy against thumbs given: `liveloop rehearse`, beside Vowpal Wabbit's contextual bandit.

--data is a folder with train.csv and test.csv. Both sides see the same rows in the same order, have the same
thumbs turned wrong, and are scored on the same held-out rows. liveloop has every default. The bandit reads an
input's words, learns after every thumb, and runs once for each seed of its exploration.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from liveloop_cli.main import _parser
from liveloop_cli.rehearse.command import read_plan
from liveloop_cli.rehearse.rehearsal import Plan
from liveloop_cli.rehearse.users import react, visits

SYSTEM = "Name the desk that should answer: top-up, exchange, cash, transfer or identity."
BANDITS = {"epsilon-greedy": "", "squarecb": "--squarecb"}  # each with Vowpal Wabbit's defaults
SIDES = ["liveloop", "shuffled", *BANDITS]


def rehearse_line(arguments: argparse.Namespace) -> list[str]:
    line = ["rehearse", str(arguments.data / "train.csv"), f"--test={arguments.data / 'test.csv'}"]
    shared = ("model", "input", "label", "system", "noise", "answers", "seed")
    return line + [f"--{flag}={getattr(arguments, flag)}" for flag in shared]


def ours(line: list[str]) -> dict:
    command = [sys.executable, "-m", "liveloop_cli", *line, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def bandit_run(plan: Plan, flags: str, seed: int) -> tuple[dict[int, float], float]:
    """The held-out accuracy by thumbs given, and the share of users who were served well."""
    import vowpalwabbit

    task = plan.task
    labels = task.options["structured_outputs"]["choice"]
    bandit = vowpalwabbit.Workspace(f"--cb_explore_adf --quadratic ua --quiet {flags}")
    chance = random.Random(seed)

    def describe(text: str) -> list[str]:
        words = " ".join(re.findall(r"\w+", text.lower()))
        return [f"shared |u {words}", *(f"|a label{at}" for at in range(len(labels)))]

    def accuracy() -> float:
        chances = (bandit.predict(describe(example.input)) for example in task.test)
        answers = (labels[own.index(max(own))] for own in chances)
        return fmean(map(task.score, answers, task.test))

    curve = {0: accuracy()}
    scores = []
    for count, visit in enumerate(visits(task, plan.users), 1):
        lines = describe(visit.example.input)
        chances = bandit.predict(lines)
        (shown,) = chance.choices(range(len(labels)), chances)
        scores.append(task.score(labels[shown], visit.example))
        thumb = react(visit, scores[-1], task, plan.users)["value"]
        lines[1 + shown] = f"0:{-thumb}:{chances[shown]} {lines[1 + shown]}"  # it takes a cost
        bandit.learn(lines)
        if count in (*plan.scored_at, plan.users.answers):
            curve[count] = accuracy()
    bandit.finish()
    return curve, fmean(scores)


def theirs(plan: Plan, flags: str, runs: int) -> dict:
    curves, served_well = zip(*(bandit_run(plan, flags, seed) for seed in range(runs)), strict=True)
    scores = {count: [curve[count] for curve in curves] for count in curves[0]}
    curve = [
        {"feedback": count, "score": round(fmean(own), 4), "low": min(own), "high": max(own)}
        for count, own in scores.items()
    ]
    return {"curve": curve, "served_well": round(fmean(served_well), 4)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input", default="text", metavar="COLUMN")
    parser.add_argument("--label", default="desk", metavar="COLUMN")
    parser.add_argument("--system", default=SYSTEM)
    parser.add_argument("--noise", type=float, default=0.1)
    parser.add_argument("--answers", type=int, default=1280)
    parser.add_argument("--seed", type=int, default=0, help="of the stream")
    parser.add_argument("--runs", type=int, default=10, help="of each bandit")
    arguments = parser.parse_args()
    line = rehearse_line(arguments)
    for side in arguments.sides:
        if side in BANDITS:
            result = theirs(read_plan(_parser().parse_args(line)), BANDITS[side], arguments.runs)
        else:
            result = ours([*line, "--shuffle-rewards"] if side == "shuffled" else line)
        print(f"{side}: {json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main()
