"""Does every classic-control and toy-text environment start and train, and does Blackjack beat sticking?

One `liveloop up` serves them all, with no setting but `env` and the seed.
"""

import argparse
import json
import math
import time
from collections import defaultdict
from contextlib import closing
from statistics import fmean, variance

import gymnasium

from benchmarks.peers.servers import liveloop_up
from liveloop import Client
from liveloop.gym import drive
from tests.ports import reserved_port

BLACKJACK = "Blackjack-v1"
STEPS = 2400  # two batches and a little
MOST_STEPS = 48_000  # for a reward that random play seldom reaches
BLACKJACK_STEPS = 30_000
ENVIRONMENTS = 16
TABLES = 200
HANDS = 50  # at each table
JUDGING_SEED = 10**6
_STICK = 0
_PATIENCE = 300  # seconds; it only keeps a failure from hanging


def environments() -> list[str]:
    families = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
    return [name for name, spec in gymnasium.registry.items() if str(spec.entry_point).startswith(families)]


def newest_version(client: Client, policy: str) -> int:
    """Once the trainer has published one, and has no whole batch left."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        backlog = client.act(policy, []).backlog
        newest = max((own["version"] for own in client.versions(policy, limit=1)), default=0)
        if newest and backlog is not None and backlog < 1:
            return int(newest)
        time.sleep(0.5)
    return 0


def train(client: Client, policy: str, env: str, seed: int) -> int:
    """Returns the newest version. It plays on while no episode has earned anything."""
    steps = BLACKJACK_STEPS if env == BLACKJACK else STEPS
    for lap in range(max(1, MOST_STEPS // steps)):
        envs = gymnasium.make_vec(env, ENVIRONMENTS, "sync")
        episodes = list(drive(client, policy, envs, steps=steps, seed=1000 * seed + ENVIRONMENTS * lap))
        if not episodes or any(episode.total_reward for episode in episodes):
            break
    return newest_version(client, policy)


def winnings(client: Client, policy: str) -> list[float]:
    """Of the first hands at each table, so that short hands count no more than long ones."""
    tables: dict[int, list[float]] = defaultdict(list)
    envs = gymnasium.make_vec(BLACKJACK, TABLES, "sync")
    with closing(drive(client, policy, envs, seed=JUDGING_SEED, deterministic=True, capture=False)) as hands:
        for hand in hands:
            tables[hand.env].append(hand.total_reward)
            if len(tables) == TABLES and min(map(len, tables.values())) >= HANDS:
                break
    return [won for table in tables.values() for won in table[:HANDS]]


def winnings_by_sticking() -> list[float]:
    env = gymnasium.make(BLACKJACK)
    env.reset(seed=JUDGING_SEED)
    won = []
    for _ in range(TABLES * HANDS):
        won.append(float(env.step(_STICK)[1]))
        env.reset()
    return won


def run(seed: int) -> None:
    policies = {env.lower(): env for env in environments()}
    config = "".join(
        f'[policies.{name}]\nkind = "control"\nenv = "{env}"\ntrain.seed = {seed}\n'
        for name, env in policies.items()
    )
    port = reserved_port()
    with liveloop_up(config, port), Client(f"grpc://127.0.0.1:{port}") as client:
        versions = {}
        for name, env in policies.items():
            versions[env] = train(client, name, env, seed)
            print(json.dumps({"seed": seed, "env": env, "versions": versions[env]}), flush=True)
        ours = winnings(client, f"{BLACKJACK.lower()}@{versions[BLACKJACK]}")
    sticking = winnings_by_sticking()
    error = math.sqrt((variance(ours) + variance(sticking)) / len(ours))
    figures = {"a hand": fmean(ours), "by sticking": fmean(sticking), "error of the difference": error}
    print(
        json.dumps(
            {"seed": seed, "trained": sum(map(bool, versions.values())), "of": len(versions)} | figures
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for each in parser.parse_args().seeds:
        run(each)
