"""Clicks from simulated shoppers, through `liveloop up`, beside a tuned Vowpal Wabbit on the same stream.

Both see the same shoppers, stock, features and delays. liveloop gets no setting but its spaces, and is sent
only the clicks. Time is counted in impressions, and the shoppers wait for the trainer after every round. So
load does not change which clicks a version has seen, though liveloop measures their delays by the clock.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.peers import shop_vowpal
from benchmarks.peers.servers import liveloop_up
from benchmarks.peers.shoppers import IMPRESSIONS, ITEM_FEATURES, SCENARIOS, SHOPPER_FEATURES, Click, Shoppers
from liveloop import Client
from tests.ports import reserved_port

# In impressions. A real trainer would update far more often, but each update costs the benchmark seconds.
FIRST_ROUND = 200
LONGEST_ROUND = 700
TUNING_SEEDS = (10, 11)
_PATIENCE = 600  # seconds; it only keeps a failure from hanging
_POLL = 0.6
_SIDES = ["liveloop", "vowpal"]


def config_of(name: str) -> str:
    scenario = SCENARIOS[name]
    return f"""
[policies.{name}]
kind = "control"
observation_space = {{ type = "box", shape = [{SHOPPER_FEATURES}] }}
candidates.features = {{ item = "category", numbers = {{ type = "box", shape = [{ITEM_FEATURES}] }} }}
candidates.max = {scenario.offered}
{f"candidates.show = {scenario.show}" if scenario.show > 1 else ""}
"""


def schedule() -> Iterator[range]:
    """A round is a sixth of all that came before it, within the limits."""
    start = 0
    while start < IMPRESSIONS:
        end = min(IMPRESSIONS, start + min(LONGEST_ROUND, max(FIRST_ROUND, start // 6)))
        yield range(start, end)
        start = end


def rounds(client: Client, name: str, world: Shoppers) -> Iterator[int]:
    """Each is served, and then the clicks that have arrived by its end are sent. Yields their number."""
    names = np.array([f"item{at}" for at in range(len(world.items))])
    ids: list[str] = []
    coming: list[Click] = []
    for visits in schedule():
        steps: list[Any] = [
            {"observation": shopper, "candidates": {"item": names[own].tolist(), "numbers": world.items[own]}}
            for shopper, own in zip(world.shoppers[visits], world.offered[visits], strict=True)
        ]
        for at, action in zip(visits, client.act(name, steps).steps, strict=True):
            ids.append(action.id)
            coming += world.show(at, np.atleast_1d(action.action))
        arrived = [click for click in coming if click.arrives <= visits.stop]
        coming = [click for click in coming if click.arrives > visits.stop]
        rewards: list[Any] = [{"id": ids[click.impression], "value": 1} for click in arrived]
        if world.scenario.show > 1:
            rewards = [own | {"index": click.position} for own, click in zip(rewards, arrived, strict=True)]
        if rewards and any(receipt.status != "accepted" for receipt in client.rewards(rewards)):
            raise RuntimeError("a click was not accepted")
        yield len(rewards)


def play(names: Sequence[str], seed: int) -> dict[str, dict[str, float]]:
    """The scenarios are policies of one server, so that they wait for their trainers together."""
    worlds = {name: Shoppers(SCENARIOS[name], seed) for name in names}
    port = reserved_port()
    with liveloop_up("".join(map(config_of, names)), port) as server:
        with Client(f"grpc://127.0.0.1:{port}") as client:
            updated_ms = dict.fromkeys(names, 0)
            for sent in zip(*(rounds(client, name, world) for name, world in worlds.items()), strict=True):
                for name, clicks in zip(names, sent, strict=True):
                    if clicks > 1:  # a lone one makes no batch, and waits for the next round's
                        updated_ms[name] = _await_update(client, name, updated_ms[name])
            for name in names:
                print(name, json.dumps(client.status(name)["inferences"]), file=sys.stderr)
        print(f"liveloop took {server.cpu_seconds():.0f} s of CPU", file=sys.stderr)
    return {name: world.figures() for name, world in worlds.items()}


def _await_update(client: Client, name: str, last_ms: int) -> int:
    """Until the trainer has taken every click, and its version is served. Returns that update's time."""
    probe: Any = {"observation": [0] * SHOPPER_FEATURES, "candidates": [{"numbers": [0] * ITEM_FEATURES}]}
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        acted = client.act(name, [probe], capture=False)
        update = client.status(name)["last_update"] if acted.backlog == 0 else None
        is_new = update and update["outcome"] != "audited" and update["time_ms"] > last_ms
        if update and is_new and (acted.steps[0].policy_version or 0) >= (update["version"] or 0):
            if update["outcome"] not in ("published", "no_signal"):
                print(f"{name}: an update was {update['outcome']}: {update.get('reason')}", file=sys.stderr)
            return int(update["time_ms"])
        time.sleep(_POLL)
    raise TimeoutError(f"the trainer of {name} made no update")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=_SIDES, default=_SIDES)
    parser.add_argument(
        "--tune", action="store_true", help="search for the peer's settings again, on other seeds"
    )
    arguments = parser.parse_args()
    names = arguments.scenarios
    tuned = shop_vowpal.TUNED
    if arguments.tune:
        tuned = {name: shop_vowpal.tune(name, TUNING_SEEDS) for name in names}

    found: dict[tuple[str, str], list[dict[str, float]]] = defaultdict(list)
    for seed in arguments.seeds:
        for side in arguments.sides:
            if side == "liveloop":
                played = play(names, seed)
            else:
                played = {name: shop_vowpal.play(name, tuned[name], seed) for name in names}
            for name, figures in played.items():
                found[name, side].append(figures)
    print("| scenario | side | clicks | by seed | mean |\n|---|---|---|---|---|")
    for (name, side), runs in sorted(found.items()):
        for figure in runs[0]:
            values = [run[figure] for run in runs]
            by_seed = ", ".join(f"{value:.0f}" for value in values)
            print(f"| {name} | {side} | {figure} | {by_seed} | {fmean(values):.0f} |")


if __name__ == "__main__":
    main()
