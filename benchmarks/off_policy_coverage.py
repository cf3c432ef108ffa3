"""How often the off-policy gate's 95% intervals hold the true value, and what the gate then decides.

The task is tests/gates/known_task.py, with a new draw of it for each run. Run it from the repository's root:

    python -m benchmarks.off_policy_coverage
"""

import argparse
from collections import Counter
from itertools import product

import numpy as np

from liveloop_core.config import OffPolicyConfig
from liveloop_core.gates.importance import estimate
from liveloop_core.gates.off_policy import judge_estimate
from tests.gates.known_task import Task, covers

SHIFTS = (0.3, -0.6, 1.0, 2.0)
SIZES = (200, 500, 2000)


def measure(shift: float, size: int, runs: int) -> list[str]:
    noise, config = np.random.default_rng(size), OffPolicyConfig(samples=size)
    figures, outcomes, judged = [], Counter[str](), []
    for seed in range(runs):
        task = Task(seed)
        candidate, live = task.version(shift), task.version()
        found = estimate(task.log(noise, size, candidate, live))
        gain, finding = task.value(candidate) - task.value(live), judge_estimate(found, config)
        hits = covers(found.candidate, task.value(candidate)), covers(found.difference, gain)
        figures.append((task.divergence(candidate, live), gain, found.ess, *hits))
        outcomes["too little" if finding.evidence["too_little"] else finding.action] += 1
        judged += [] if finding.evidence["too_little"] else [hits[1]]
    divergence, gain, ess, *coverage = np.mean(figures, 0)
    shares = [outcomes[name] / runs for name in ("pass", "skip", "rollback", "too little")]
    return [
        *(f"{divergence:.2f}", f"{gain:+.3f}", str(size), f"{ess:.0f}"),
        *(f"{share:.1%}" for share in coverage),
        f"{np.mean(judged):.1%}" if len(judged) >= 100 else "",
        *(f"{share:.1%}" for share in shares),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    heading = ["KL", "true gain", "samples", "ESS", "value covered", "gain covered", "where judged"]
    heading += ["pass", "skip", "rollback", "too little"]
    print("|", " | ".join(heading), "|\n" + "|---" * len(heading) + "|")
    for shift, size in product(SHIFTS, SIZES):
        print("|", " | ".join(measure(shift, size, runs)), "|", flush=True)


if __name__ == "__main__":
    main()
