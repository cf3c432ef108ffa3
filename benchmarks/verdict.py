"""How often the verdict against the base model is wrong, on simulated thumbs: `python -m benchmarks.verdict`.

Each run is looked at 40 to 120 times, and counts as wrong if it is so at any look.
"""

import argparse
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean, median

from liveloop_core.gates.canary.arms import draw
from liveloop_core.gates.decline.samples import Observation, group_of
from liveloop_core.gates.lift.before_and_after import Lift, measure
from liveloop_core.gates.lift.earnings import Earnings

PER_VERSION = 32


@dataclass(frozen=True)
class Scenario:
    liked: Callable[[int], float]  # by version: the share of thumbs that are up, over all users
    base: int = 36  # rewards that the base model gets
    rewards: int = 400  # that later versions get
    users: int = 0  # 0: requests name none
    strictness: float = 0.0  # each user's share lies so far above or below
    turnover: bool = False  # the later users are others, and each is strict or lenient by chance
    heavy: float = 0.0  # the share of the later feedback that comes from one user who likes everything
    late: bool = False  # half of the base model's rewards come among the later ones
    look_every: int = 10


SCENARIOS = {
    "no change": Scenario(lambda _: 0.5),
    "no change, 10% liked": Scenario(lambda _: 0.1),
    "no change, late rewards": Scenario(lambda _: 0.5, base=60, late=True),
    "no change, 12 unlike users": Scenario(lambda _: 0.5, users=12, strictness=0.3),
    "no change, 12 other users since": Scenario(lambda _: 0.5, users=12, strictness=0.3, turnover=True),
    "no change, one user sends 80%": Scenario(
        lambda _: 0.5, rewards=1000, users=50, heavy=0.8, look_every=25
    ),
    "no change, 1,000 and 4,000 rewards": Scenario(lambda _: 0.5, base=1000, rewards=4000, look_every=50),
    "no change, 6 of base": Scenario(lambda _: 0.5, base=6),
    "0.4 to 0.8 in 8 versions": Scenario(lambda version: min(0.8, 0.4 + 0.05 * version)),
    "0.5 to 0.7 at once": Scenario(lambda version: 0.7 if version else 0.5),
    "0.5 to 0.65 at once, 200 of base": Scenario(lambda version: 0.65 if version else 0.5, 200, 1200),
}


@dataclass(frozen=True)
class Look:
    rewards: int  # since the base model
    lift: Lift
    truth: float  # for the versions that are pooled

    @property
    def misses(self) -> bool:
        found = self.lift.interval
        return found is not None and not found.low <= self.truth <= found.high

    @property
    def tells(self) -> bool:
        found = self.lift.interval
        return found is not None and not found.low <= 0 <= found.high


def simulate(seed: int, scenario: Scenario) -> Iterator[Look]:
    chance = random.Random(seed)
    earnings = Earnings()
    served: list[int] = []

    def rate(version: int) -> None:
        liked = scenario.liked(version)
        name = f"{seed}:{chance.random()}"
        if version and chance.random() < scenario.heavy:
            name = "heavy"
            liked = 1.0
        elif scenario.turnover:
            name = f"{seed}:{chance.randrange(scenario.users)}:{bool(version)}"
            liked += scenario.strictness * (1 if draw("strictness", name) < 0.5 else -1)
        elif scenario.users:
            user = chance.randrange(scenario.users)
            name = f"{seed}:{user}"
            liked += scenario.strictness * (1 if user % 2 else -1)
        earnings.add(Observation(float(chance.random() < liked), group_of(name), version, len(served)))

    owed = scenario.base // 2 if scenario.late else 0
    for _ in range(scenario.base - owed):
        rate(0)
    for count in range(1, scenario.rewards + 1):
        live = 1 + count // PER_VERSION
        served.append(live)
        rate(live)
        if count % 5 == 0 and count <= 5 * owed:
            rate(0)
        if count % scenario.look_every == 0:
            lift = measure(earnings, live, {})
            first = lift.versions[0] if lift.versions else live
            pooled = fmean(scenario.liked(version) for version in served if version >= first)
            yield Look(count, lift, pooled - scenario.liked(0))


def forecasts(looks: list[Look], at: int) -> tuple[int, int | None] | None:
    """How many more rewards it was said to take after so many, and how many it took. None if nothing was."""
    said = next(look for look in looks if look.rewards >= at)
    if not said.lift.interval or not said.lift.more:
        return None
    told = next((look for look in looks if look.rewards > said.rewards and look.tells), None)
    return said.lift.more, told and told.rewards - said.rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1000, help="of the first run; the tests use those from 0")
    arguments = parser.parse_args()
    runs = arguments.runs
    print("| traffic | ever misses | ever tells | tells at the end | median rewards until it does |")
    for name, scenario in SCENARIOS.items():
        results = [list(simulate(arguments.seed + run, scenario)) for run in range(runs)]
        missed = fmean(any(look.misses for look in looks) for looks in results)
        firsts = [next((look.rewards for look in looks if look.tells), None) for looks in results]
        told = [first for first in firsts if first]
        at_end = fmean(looks[-1].tells for looks in results)
        until = f"{median(told):.0f}" if 2 * len(told) > runs else ""
        print(f"| {name} | {missed:.1%} | {len(told) / runs:.1%} | {at_end:.1%} | {until} |", flush=True)
        pairs = [pair for pair in (forecasts(looks, 100) for looks in results) if pair]
        if until and pairs:
            ratios = [took / said if took else float("inf") for said, took in pairs]
            close = fmean(ratio <= 2 for ratio in ratios)
            print(
                f"  {len(pairs)} forecasts: it took a median {median(ratios):.2f} times; {close:.0%} within 2"
            )


if __name__ == "__main__":
    main()
