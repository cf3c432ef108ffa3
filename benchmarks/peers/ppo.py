"""PPO at equal steps: `liveloop up` with its defaults, beside Stable-Baselines3's and the Zoo's settings.

Each side's last policy plays the same 20 new episodes, with its likeliest actions (greedy) and with sampled
ones. The runs take hours on two cores, so each is kept in `--results`, and is not made again.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from benchmarks.peers.apart import apart
from benchmarks.peers.pairs import Figures
from benchmarks.peers.ppo_task import STEPS

SIDES = ["liveloop", "defaults", "zoo"]


def figures_of(side: str, env: str, seed: int, results: Path) -> Figures:
    folder = results / f"{side}-{env}-{seed}"
    path = folder / "figures.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if side == "liveloop":
            figures = apart("ppo_liveloop", "train", env, seed)
        else:
            figures = apart("ppo_sb3", "train", env, seed, side == "zoo", folder)
        path.write_text(json.dumps(figures), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True, metavar="DIR")
    parser.add_argument("--envs", nargs="+", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    for env in arguments.envs:
        for side in arguments.sides:
            runs = [figures_of(side, env, seed, arguments.results) for seed in arguments.seeds]
            for measure in ("greedy", "sampled"):
                returns = [run[measure] for run in runs]
                each = ", ".join(f"{own:,.0f}" for own in returns)
                print(f"{env:15} {side:9} {measure:8} {fmean(returns):7,.0f}  ({each})", flush=True)


if __name__ == "__main__":
    main()
