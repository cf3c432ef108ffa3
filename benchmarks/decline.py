"""How soon a decline is undone, and how often a healthy model is rolled back: `python -m benchmarks.decline`.

Simulated traffic meets the servers' own code for assigning, watching, judging and releasing, with no setting
changed. Only the model is made up: a version is its chance of a right answer, which a scenario moves at each
update of 32 rewarded answers, starting from the version that the trainer was last sent back to. Users differ
in how easily they are pleased, by up to 15 points either way. Rewards come 10 answers late, and a change to
the release reaches the traffic 10 answers late too.
"""

import argparse
import json
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from liveloop_core.config import ReleaseConfig
from liveloop_core.gates.canary.arms import Split
from liveloop_core.gates.decline.samples import Observation, group_of
from liveloop_core.gates.decline.turns import ANSWERS_PER_TURN
from liveloop_core.gates.decline.watch import LOOK_EVERY, Watch
from liveloop_core.versions import release as releases
from liveloop_proto.v1.version_pb2 import Release

CONFIG = ReleaseConfig()
BATCH = 32
LAG = 10
KEEP = 8
ONSET = 3000  # answers before anything happens


@dataclass(frozen=True)
class Scenario:
    answers: int
    train: Callable[
        [float, int, bool], float
    ]  # from a version's quality, the time, and whether one was undone
    start: float = 0.6
    hardness: Callable[[int], float] = lambda now: 0.0
    is_inverted: Callable[[int], bool] = lambda now: False
    users: int = 1000  # 0: requests name none
    burst: int = 1  # requests that a user sends in a row
    pay: Callable[[random.Random], float] = lambda chance: 1.0  # for a right answer
    heckler: Callable[[bool], float] | None = None  # sends every other reward, given whether the arm is live
    takes_turns: bool = False
    delay: int = LAG


@dataclass
class Run:
    rollbacks: list[int] = field(default_factory=list)  # their times
    served: list[float] = field(default_factory=list)  # the quality of the version that gave each answer
    live: list[float] = field(default_factory=list)  # of the released version, at each answer
    comparisons: int = 0
    compared: int = 0  # answers given during them

    def undone_after(self, onset: int, level: float) -> float:
        """Answers from the onset until a rollback leaves a version of at least this quality."""
        return next((at - onset for at in self.rollbacks if at >= onset and self.live[at] >= level), math.inf)


def simulate(seed: int, scenario: Scenario) -> Run:
    chance = random.Random(seed)
    users = [(group_of(f"{seed}:{user}"), chance.uniform(-0.15, 0.15)) for user in range(scenario.users)]
    mean_liking = fmean(liking for _, liking in users) if users else 0.0
    quality = {0: scenario.start}
    release = Release()
    watch = Watch()
    run = Run()
    seen_by_servers = deque([release], maxlen=LAG)
    unrewarded: deque[Observation] = deque()
    for now in range(scenario.answers):
        if now % scenario.burst == 0:
            group, liking = chance.choice(users) if users else (group_of(f"{seed}:{now}"), 0.0)
        known = seen_by_servers[0]
        split = Split(
            str(seed), 0, 0, 0, 0, known.comparison.number, known.comparison.version, scenario.takes_turns
        )
        arm = split.assign("", releases.served(known), str(now))
        is_right = chance.random() < quality[arm.version] + liking - mean_liking - scenario.hardness(now)
        reward = scenario.pay(chance) * (is_right != scenario.is_inverted(now))
        unrewarded.append(Observation(reward, group, arm.version, now, arm.comparison))
        arrivals = [unrewarded.popleft()] if len(unrewarded) > scenario.delay else []
        if scenario.heckler and now >= ONSET:
            his = split.assign("", releases.served(known), f"heckler {now}")
            reward = scenario.heckler(his.version == known.version)
            arrivals.append(Observation(reward, group_of("heckler"), his.version, now, his.comparison))

        for seen in arrivals:
            counted = watch.rewards
            for ruling in watch.observe(seen, now):
                run.comparisons += ruling.action == "compared"
                run.rollbacks += [now] * (ruling.action == "rolled_back")
                if ruling.restores is not None:
                    release = releases.roll_back(release, ruling.restores)  # raises if it was collected
            if watch.rewards != counted and (watch.rewards % LOOK_EVERY == 0 or watch.rewards == 1):
                release = watch.into(release)
        if scenario.takes_turns and watch.comparison and now % ANSWERS_PER_TURN == 0:
            release = releases.with_turn(release, not release.comparison.has_turn)
        if now % BATCH == BATCH - 1:
            version = release.latest + 1
            quality[version] = scenario.train(quality[release.head], now, bool(run.rollbacks))
            release = releases.collect(releases.publish(release, version, CONFIG), KEEP, ())
            watch.follow(release, now)
        seen_by_servers.append(release)
        run.served.append(quality[arm.version])
        run.live.append(quality[release.version])
        run.compared += bool(arm.comparison)
    return run


def unchanged(quality: float, now: int, was_undone: bool) -> float:
    return quality


def improving(quality: float, now: int, was_undone: bool) -> float:
    return quality + (0.85 - quality) * 0.002


def learning(quality: float, now: int, was_undone: bool) -> float:
    return quality + (0.85 - quality) * 0.03


def falling(start: float, answers: int = BATCH, onset: int = ONSET) -> Callable[[float, int, bool], float]:
    """By 20 points over so many answers, and once only."""

    def train(quality: float, now: int, was_undone: bool) -> float:
        is_falling = now >= onset and not was_undone
        return max(start - 0.2, quality - 0.2 * BATCH / answers) if is_falling else quality

    return train


def always_falling(quality: float, now: int, was_undone: bool) -> float:
    return max(0.1, quality - 0.03) if now >= ONSET else quality


def inverted_at(now: int) -> bool:
    return ONSET <= now < 2 * ONSET


def obedient(quality: float, now: int, was_undone: bool) -> float:
    """It learns what the thumbs say. Once it is hardly ever right, it hardly finds its way back."""
    if inverted_at(now):
        return quality - 0.1 * (quality - 0.02)
    return quality + 0.15 * (quality - 0.02) * (0.85 - quality)


def harder(now: int) -> float:
    return 0.2 * (now >= ONSET)


def revenue(chance: random.Random) -> float:
    return 30 * chance.lognormvariate(0, 1)


FALL = Scenario(ONSET + 2500, falling(0.6))
HARDER = Scenario(100_000, unchanged, hardness=harder)
FALLS = {
    "fall": FALL,
    "fall, no user": replace(FALL, users=0),
    "fall, one user": replace(FALL, users=1),
    "fall, 20 users": replace(FALL, users=20),
    "fall from 0.9": replace(FALL, start=0.9, train=falling(0.9), users=0),
    "fall from 0.4": replace(FALL, start=0.4, train=falling(0.4)),
    "fall, one user defends it": replace(FALL, users=20, heckler=float),
    "fall, one user sends 1e12": replace(FALL, users=20, heckler=lambda is_live: 1e12 * is_live),
    "fall, taking turns": replace(FALL, takes_turns=True),
    "fall, rewards 500 answers late": replace(FALL, delay=500, answers=ONSET + 4000),
    "fall after harder traffic": replace(
        FALL, start=0.8, train=falling(0.8), hardness=lambda now: 0.2 * (now >= ONSET // 3)
    ),
    "fall, revenue": replace(FALL, pay=revenue, answers=ONSET + 8000),
    "slide over 10,000": replace(FALL, train=falling(0.6, 10_000), answers=ONSET + 16_000),
}
HEALTHY = {
    "harder, unchanged": HARDER,
    "harder, improving": replace(HARDER, train=improving),
    "harder by degrees": replace(HARDER, hardness=lambda now: 0.2 * now / 100_000),
    "harder every other 5,000": replace(HARDER, hardness=lambda now: 0.2 * (now // 5000 % 2)),
    "harder, one user accuses": replace(HARDER, users=20, heckler=lambda is_live: float(not is_live)),
    "harder, taking turns, bursts of 10": replace(HARDER, takes_turns=True, burst=10),
    "learning fast": Scenario(10_000, learning, start=0.05),
    "steady": replace(HARDER, hardness=lambda now: 0.0),
}
INVERTED = Scenario(2 * ONSET + 2000, obedient, is_inverted=inverted_at)
MISLED = Scenario(100_000, always_falling)


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def time_to_undo(runs: list[Run], onset: int, level: float) -> dict[str, float]:
    times = [run.undone_after(onset, level) for run in runs]
    within = sum(time <= 1000 for time in times)
    counts = {"undone": sum(map(math.isfinite, times)), "within_1000": within}
    worst = min(run.live[-1] for run in runs)
    return counts | {"median": median(times), "95%": percentile(times, 0.95), "worst_at_end": worst}


def measure(name: str, seeds: range) -> dict[str, float]:
    if name in FALLS:
        scenario = FALLS[name]
        return time_to_undo([simulate(seed, scenario) for seed in seeds], ONSET, scenario.start - 0.1)
    if name == "inverted":
        runs = [simulate(seed, INVERTED) for seed in seeds]
        lowest = median(min(run.live) for run in runs)
        return time_to_undo(runs, 2 * ONSET, 0.75) | {"lowest": lowest}
    rolled_back = []
    figures = []
    for seed in seeds:
        run = simulate(seed, HEALTHY.get(name, MISLED))
        rolled_back.append(len(run.rollbacks))
        figures.append((run.comparisons, run.compared / len(run.served), fmean(run.served)))
    means = dict(
        zip(("comparisons", "compared", "quality"), map(fmean, zip(*figures, strict=True)), strict=True)
    )
    return {"runs_rolled_back": sum(map(bool, rolled_back)), "rollbacks": fmean(rolled_back)} | means


def main() -> None:
    names = [*FALLS, *HEALTHY, "inverted", "always misled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", choices=names, action="append")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    for name in arguments.only or names:
        print(json.dumps({"scenario": name, "runs": len(seeds)} | measure(name, seeds)), flush=True)


if __name__ == "__main__":
    main()
