"""Vowpal Wabbit on the simulated shoppers, and the search that tunes it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.peers.shoppers import IMPRESSIONS, SCENARIOS, Floats, Indices, Shoppers


@dataclass(frozen=True)
class Settings:
    """The namespaces are `u` for the shopper, `a` for an item's numbers, `i` for its id and `p` its place."""

    exploration: str = "--squarecb --gamma_scale 100"
    rate: str = "--learning_rate 0.02"
    features: str = "--quadratic ua"
    wait: int = 1000  # impressions, after which one that has no click is a miss. A later click counts too
    weighs: bool = False  # an example by 1 / its probability, and not all alike

    @property
    def flags(self) -> str:
        return f"--cb_explore_adf -b 18 --quiet {self.exploration} {self.rate} {self.features}"


CANDIDATES: dict[str, list[Any]] = {
    "rate": [
        *(f"--learning_rate {rate}" for rate in (0.005, 0.01, 0.05)),
        *(f"--learning_rate {rate} --power_t 0" for rate in (0.001, 0.003, 0.006)),
        "--coin",
    ],
    "exploration": [
        *(f"--squarecb --gamma_scale {gamma}" for gamma in (30, 300, 1000, 3000)),
        *(f"--softmax --lambda {sharpness}" for sharpness in (100, 300)),
        "--epsilon 0.05",
    ],
    "features": ["--quadratic ua --quadratic aa", "--quadratic ua --quadratic ui"],
    "wait": [300, 2500],
    "weighs": [True],
}

# The best that were found on seeds 10 to 13.
_STEADY = Settings("--squarecb --gamma_scale 300", "--learning_rate 0.003 --power_t 0")
TUNED = {
    "one": _STEADY,
    "change": _STEADY,
    "list": replace(_STEADY, exploration="--squarecb --gamma_scale 1000"),
}


class Bandit:
    """It goes to the library's C++ binding, since the wrapper's objects would take most of the time."""

    def __init__(self, flags: str) -> None:
        import pylibvw
        import vowpalwabbit

        self._workspace = vowpalwabbit.Workspace(flags)
        self._binding = pylibvw.vw

    def predict(self, lines: Sequence[str]) -> Floats:
        examples = self._workspace._parse("\n".join(lines))
        self._binding.predict_multi(self._workspace, examples)
        chances = np.array(examples[0].get_action_scores())
        self._binding._finish_example_multi_ex(self._workspace, examples)
        return chances

    def learn(self, lines: Sequence[str]) -> None:
        examples = self._workspace._parse("\n".join(lines))
        self._binding.learn_multi(self._workspace, examples)
        self._binding._finish_example_multi_ex(self._workspace, examples)


def play(name: str, settings: Settings, seed: int) -> dict[str, float]:
    """It learns from each impression by itself, as soon as its wait is over."""
    world = Shoppers(SCENARIOS[name], seed)
    bandit = Bandit(settings.flags)
    chance = np.random.default_rng(seed)
    items = [f"|a {_numbers(own)} |i item{at}" for at, own in enumerate(world.items)]
    due: dict[int, list[list[str]]] = defaultdict(list)
    for now in range(IMPRESSIONS):
        for lines in due.pop(now, ()):
            bandit.learn(lines)
        shopper = f"shared |u {_numbers(world.shoppers[now])}"
        offered = [items[at] for at in world.offered[now].tolist()]
        chances = bandit.predict([shopper, *offered])
        places = _choose(chances, world.scenario.show, settings, chance)
        arrivals = {click.position: click.arrives for click in world.show(now, places)}
        for position, at in enumerate(places.tolist()):
            # The regression reads only the item that was shown. Its weight is 1 / this.
            probability = min(1.0, chances[at] * len(offered)) if settings.weighs else 1.0
            shown = f"{max(probability, 1e-3)} {offered[at]}" + f" |p place{position}" * (len(places) > 1)
            ripe = now + settings.wait
            is_in_time = arrivals.get(position, ripe + 1) <= ripe
            due[ripe].append([shopper, f"0:{-is_in_time}:{shown}"])
            if position in arrivals and not is_in_time:
                due[arrivals[position]].append([shopper, f"0:-1:{shown}"])
    return world.figures()


def tune(name: str, seeds: Sequence[int], start: Settings | None = None) -> Settings:
    """One setting at a time, for the most expected clicks."""

    @cache
    def merit(settings: Settings) -> float:
        mean = fmean(play(name, settings, seed)["expected"] for seed in seeds)
        print(f"{name}  {mean:.0f}  {settings}", flush=True)
        return mean

    best = start or Settings()
    for key, values in CANDIDATES.items():
        best = max([best, *(replace(best, **{key: value}) for value in values)], key=merit)
    return best


def _choose(chances: Floats, show: int, settings: Settings, chance: np.random.Generator) -> Indices:
    """A softmax draws every place. Otherwise the first is drawn, and the rest are the best of the others."""
    logs = np.log(np.maximum(chances, 1e-38))
    noisy = logs + chance.gumbel(size=len(logs))
    if "--softmax" in settings.exploration:
        return np.argsort(-noisy)[:show]
    logs[noisy.argmax()] = np.inf
    return np.argsort(-logs)[:show]


def _numbers(values: Floats) -> str:
    return " ".join(f"{at}:{value}" for at, value in enumerate(values.tolist()))
