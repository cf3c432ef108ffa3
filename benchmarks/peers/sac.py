"""Steps to a return of -200 on Pendulum-v1: SAC under `liveloop up`, beside Stable-Baselines3's.

Both sides have their defaults and one environment. Every 250 steps the policy in use is judged, greedily, on
the same 20 starts, and the figure is the first count of steps at which their mean return is -200 or more.
Those episodes are not trained on. liveloop runs again after `liveloop learn` has been given ten episodes of a
hand-written controller, whose 2,000 steps are not counted.
"""

from benchmarks.peers.apart import apart
from benchmarks.peers.pairs import Report, parser_for

_SIDES = {
    "stable-baselines3": ("sac_sb3", "steps_to_goal"),
    "liveloop": ("sac_liveloop", "steps_to_goal"),
    "demonstrations": ("sac_liveloop", "steps_to_goal_after_demonstrations"),
}


def main() -> None:
    parser = parser_for(__doc__, pairs=3)
    parser.add_argument("--sides", nargs="+", choices=list(_SIDES), default=list(_SIDES), help="(all)")
    parser.add_argument("--first-seed", type=int, default=0, help="(0)")
    parser.add_argument(
        "--robot", action="store_true", help="only liveloop, for 4,000 steps at 50 Hz, unpaced"
    )
    arguments = parser.parse_args()
    report = Report(arguments)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.pairs)
    if arguments.robot:
        returns = [apart("sac_liveloop", "return_in_real_time", seed) for seed in seeds]
        report.note("Pendulum-v1", "mean return after 4,000 steps at 50 Hz", liveloop=returns)
        return
    steps = {side: [apart(*_SIDES[side], seed) for seed in seeds] for side in arguments.sides}
    report.note("Pendulum-v1", "steps to a mean return of -200", **steps)


if __name__ == "__main__":
    main()
