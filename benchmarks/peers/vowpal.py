"""Vowpal Wabbit's contextual bandit on a rehearsal's users, and the search that tunes it."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

from liveloop_cli.rehearse.rehearsal import Plan
from liveloop_cli.rehearse.users import react, visits


@dataclass(frozen=True)
class Settings:
    """The defaults are Vowpal Wabbit's own for SquareCB, where the search starts."""

    costs: tuple[int, int] = (-1, 0)  # of a thumb up and a thumb down. An untried label is taken to cost 0
    exploration: str = "--squarecb"
    rate: str = ""
    features: str = ""
    update: str = ""

    @property
    def flags(self) -> str:
        return " ".join(filter(None, [self.exploration, self.rate, self.features, self.update]))


STEMS = r"--affix +4u --quadratic \x84a"  # each word's first four letters, in the namespace of affixes
TWO_STEMS = r"--affix +3u,+5u --quadratic \x84a"
CANDIDATES = {
    "costs": [(-1, 0), (0, 1), (-1, 1)],
    "exploration": [
        *(f"--squarecb --gamma_scale {gamma}" for gamma in (3, 100, 1000)),
        *(f"--epsilon {epsilon}" for epsilon in (0, 0.05, 0.2)),
        *(f"--epsilon 0.1 --cb_type {kind}" for kind in ("dr", "ips")),
        *(f"--softmax --lambda {sharpness}" for sharpness in (10, 40)),
        "--bag 4 --greedify",
        "--cover 3 --nounif --psi 0.1",
        "--regcbopt --cb_min_cost -1 --mellowness 0.001",
    ],
    "rate": [f"--learning_rate {rate}" for rate in (0.15, 0.5, 1.5, 4, 12)],
    "features": [
        "",
        "--ngram u2",  # pairs of words
        STEMS,
        f"{STEMS} --ignore_linear u",
        f"{STEMS} --ngram u2",
        TWO_STEMS,
    ],
    "update": ["", "--power_t 0.25", "--coin"],
}


def play(plan: Plan, settings: Settings, seed: int) -> tuple[dict[int, float], float]:
    """The held-out accuracy by thumbs given, and the share of users who were served well."""
    import vowpalwabbit

    task = plan.task
    labels = task.options["structured_outputs"]["choice"]
    actions = [f"|a label{at}" for at in range(len(labels))]
    bandit = vowpalwabbit.Workspace(f"--cb_explore_adf --quadratic ua -b 20 --quiet {settings.flags}")
    chance = random.Random(seed)

    def accuracy() -> float:
        chances = (bandit.predict([_context(example.input), *actions]) for example in task.test)
        answers = (labels[own.index(max(own))] for own in chances)
        return fmean(map(task.score, answers, task.test))

    curve = {}
    scores = []
    for count, visit in enumerate(visits(task, plan.users), 1):
        lines = [_context(visit.example.input), *actions]
        chances = bandit.predict(lines)
        (shown,) = chance.choices(range(len(labels)), chances)
        scores.append(task.score(labels[shown], visit.example))
        is_up = react(visit, scores[-1], task, plan.users)["value"] == 1
        cost = settings.costs[0] if is_up else settings.costs[1]
        lines[1 + shown] = f"0:{cost}:{chances[shown]} {actions[shown]}"
        bandit.learn(lines)
        if count in (*plan.scored_at, plan.users.answers):
            curve[count] = accuracy()
    bandit.finish()
    return curve, fmean(scores)


def tune(plans: Sequence[Plan]) -> Settings:
    """One setting at a time, for the best mean accuracy along the curve. Two are tried again at the end."""

    @cache
    def merit(settings: Settings) -> float:
        curves = [play(plan, settings, seed=0)[0] for plan in plans]
        mean = fmean(score for curve in curves for score in curve.values())
        print(f"{mean:.3f}  {settings}", flush=True)
        return mean

    best = Settings()
    for name in ("costs", "rate", "features", "exploration", "update", "costs", "rate"):
        best = max([best, *(replace(best, **{name: value}) for value in CANDIDATES[name])], key=merit)
    return best


@cache
def _context(text: str) -> str:
    words = re.findall(r"\w+", text.lower())
    return f"shared |u {' '.join(words)}"
