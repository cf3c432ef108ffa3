"""How often the canary errs, and how much traffic it takes: `python -m benchmarks.canary`.

Simulated users meet the servers' own code for assigning, waiting and judging. Each user has a chance of being
pleased, drawn from Beta(2, 2) and scaled to a mean of 0.6, and sends a geometric number of requests, three on
average. Rewards are 0 or 1, and come late: a candidate's good ones five times later than any other, which
makes an equal candidate look worse to whoever counts rewards as they come. The verdict is asked for each
time that a user's outcome is final.
"""

import argparse
import heapq
import json
import math
import random
from collections import Counter
from dataclasses import dataclass
from statistics import median

from liveloop_core.config import CanaryConfig, RewardsConfig
from liveloop_core.gates.canary.arms import CANARY, Split
from liveloop_core.gates.canary.cohort import Cohort
from liveloop_core.gates.canary.sequential import Moments
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.gates.canary.verdicts import judge_canary
from liveloop_core.redis.keys import Keys
from liveloop_proto.v1.record_pb2 import Context, Output, Record

KEYS, REWARDS = Keys("simulated"), RewardsConfig(window=600)
USER_MS, REQUEST_MS, DELAY_MS = 2000, 5000, 20_000  # mean gaps


@dataclass(frozen=True)
class Result:
    verdict: str
    users: int  # who had come by then
    requests: int
    on_candidate: int
    naive_call: bool  # of a fixed-sample z-test on each reward as it comes


def events(chance: random.Random, split: Split, change: float, users: int, feedback: float):
    """Requests and rewards in the order of their times: (ms, number, user, is_canary, reward or None)."""
    due, began_ms, number = [], 0, 0
    for user in range(users):
        began_ms = asked_ms = began_ms + int(chance.expovariate(1 / USER_MS))
        while due and due[0][0] <= began_ms:
            yield heapq.heappop(due)
        is_canary = split.assign(f"user:{user}", 0).name == CANARY
        liking = 0.3 + 0.6 * chance.betavariate(2, 2) + change * is_canary
        while True:
            number, value = number + 1, float(chance.random() < liking)
            heapq.heappush(due, (asked_ms, number, user, is_canary, None))
            if chance.random() < feedback:
                delay_ms = min(chance.expovariate(1 / DELAY_MS), 5 * DELAY_MS) * (
                    5 if is_canary and value else 1
                )
                heapq.heappush(due, (asked_ms + 1 + int(delay_ms), number, user, is_canary, value))
            if chance.random() < 1 / 3:
                break
            asked_ms += int(chance.expovariate(1 / REQUEST_MS))


def simulate(seed: int, change: float, users: int, config: CanaryConfig, feedback: float = 1.0) -> Result:
    split = Split("simulated", trial=seed + 1, candidate=1, share=config.share)
    cohort, tally = Cohort(KEYS, REWARDS, config), Tally.begin(1, 0)
    counted, seen, naive, naive_call, verdict = set(), Counter(), (Moments(), Moments()), False, None
    record = Record(outputs=[Output(logprobs=[-1], delivered=1)])
    for now_ms, number, user, is_canary, value in events(random.Random(seed), split, change, users, feedback):
        if value is not None:
            fields = {b"slot:*:reward": b"1 %f" % value, b"rewarded": b"%d-0" % now_ms}
            cohort.hear(KEYS.inference(str(number)), fields)
            naive[is_canary].add(value)
            naive_call = naive_call or differ(*naive)
            continue
        seen.update(requests=1, on_candidate=is_canary)
        seen["users"] = max(seen["users"], user + 1)
        record.id = str(number)
        record.context.CopyFrom(Context(user=str(user)))
        if cohort.key_of(record) not in counted:
            cohort.add_record(f"{now_ms}-0", record, is_canary)
        for unit, metrics in cohort.close(now_ms):
            counted.add(unit.key)
            tally.add(unit.is_treated, unit.began_ms, metrics)
            if verdict := judge_canary(tally, config, 0):
                return Result(verdict.name, **seen, naive_call=naive_call)
    return Result("undecided", **seen, naive_call=naive_call)


def differ(first: Moments, second: Moments) -> bool:
    if min(first.count, second.count) < 50:
        return False
    error = math.sqrt(sum(arm.squares / (arm.count - 1) / arm.count for arm in (first, second)))
    return abs(first.mean - second.mean) > 1.96 * error


# The change in reward, the most users, the settings, and the share of answers that get a reward.
SCENARIOS = {
    "equal": (0.0, 4000, CanaryConfig(margin=0), 1.0),  # with no margin, nothing ends the looking early
    "worse": (-0.1, 20_000, CanaryConfig(), 1.0),
    "worse, sparse": (-0.1, 40_000, CanaryConfig(), 0.2),
    "better": (0.1, 20_000, CanaryConfig(), 1.0),
    "equal, margin 0.05": (0.0, 60_000, CanaryConfig(margin=0.05), 1.0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--only", choices=SCENARIOS, action="append")
    arguments = parser.parse_args()
    for name in arguments.only or SCENARIOS:
        results = [simulate(seed, *SCENARIOS[name]) for seed in range(arguments.runs)]
        figures = {"scenario": name, "verdicts": Counter(result.verdict for result in results)}
        figures["naive_calls"] = sum(result.naive_call for result in results)
        for kind in ("users", "requests", "on_candidate"):
            counts = sorted(getattr(result, kind) for result in results)
            figures[kind] = {"median": median(counts), "95%": counts[math.ceil(0.95 * len(counts)) - 1]}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
