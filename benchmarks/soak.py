"""Whether memory, descriptors, Redis and the disk stay flat under steady traffic, training and swaps.

    python -m benchmarks.soak [--minutes 30] [--dir DIR]

Two replicas and a trainer serve a tiny language model, lone steps and episodes. Records are kept for a
minute and 32 versions are remembered, so that the run reaches a steady state. Its first third is the warm-up.
A measure is flat if its mean over the last third passes that over the middle third by no more than its
allowance. Redis's files are rewritten from time to time, so their peaks are compared instead.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean

from benchmarks.fleet import CONTROL, Fleet, clean_up_on_sigterm, key_sizes, tiny_language
from benchmarks.traffic import Traffic
from liveloop_core.redis.connection import connect
from tests.redis_server import RedisServer

ALLOWED_SHARES = {"memory": 0.02, "Redis": 0.05, "disk": 0.05, "Redis's files": 0.1}
ALLOWED_DESCRIPTORS = 2

_SAMPLE_SECONDS = 10
_CRITIC = ", critic_epochs = 5"
_RATES = {"text": 2, "steps": 2, "episodes": 2}
_TABLE = """
capture.retention = "1m"
rewards.window = "30s"
release = {{ keep = 8, remember = 32 }}
train = {{ batch_size = {}, passes = 1, minibatches = 2, learning_rate = 1e-4{} }}
"""


def sample(fleet, client, redis_folder):
    """By measure and part. Those that no allowance names only explain the others."""
    found = {"Redis": {"all": client.info("memory")["used_memory"]}}
    found["memory"] = {daemon.name: daemon.process.memory_info().rss for daemon in fleet.daemons}
    found["descriptors"] = {daemon.name: daemon.process.num_fds() for daemon in fleet.daemons}
    files = _file_sizes(fleet.disk)
    found["disk"], found["Redis's files"] = {"all": files.total()}, {"all": _file_sizes(redis_folder).total()}
    return found | {"files": files, "keys": key_sizes(client)}


def judge(samples):
    """Rows of measure, part, the middle third's figure, the last's, and whether that is flat."""
    third = len(samples) // 3
    for measure, parts in samples[-1].items():
        summary = max if measure == "Redis's files" else fmean
        for part in sorted(parts):
            before, after = (
                summary(each[measure].get(part, 0) for each in span)
                for span in (samples[-2 * third : -third], samples[-third:])
            )
            allowances = {name: share * before for name, share in ALLOWED_SHARES.items()}
            allowed = (allowances | {"descriptors": ALLOWED_DESCRIPTORS}).get(measure)
            yield measure, part, before, after, None if allowed is None else after - before <= allowed


def _file_sizes(folder):
    """By the name of the folder that holds them."""
    sizes = Counter()
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                sizes[Path(parent).name] += Path(parent, name).stat().st_size
    return sizes


def soak(folder, seconds):
    policies = {
        "text": tiny_language(folder / "model") + _TABLE.format(12, ""),
        "steps": CONTROL + _TABLE.format(12, _CRITIC),
        "episodes": CONTROL + _TABLE.format(40, _CRITIC),
    }
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(folder / "redis"))
        client = stack.enter_context(connect(redis.url))
        client.config_set("auto-aof-rewrite-min-size", "4mb")  # 64 would take longer than the run
        fleet = stack.enter_context(Fleet(folder, redis.url, policies, replicas=2))
        log = stack.enter_context((folder / "samples.jsonl").open("w"))
        samples, began = [], time.monotonic()
        used = sum(daemon.cpu_seconds() for daemon in fleet.daemons)
        with Traffic(fleet, _RATES, 0, text=["text"], episodes=["episodes"]) as traffic:
            for turn in range(1, int(seconds / _SAMPLE_SECONDS) + 1):
                time.sleep(max(0, began + turn * _SAMPLE_SECONDS - time.monotonic()))
                samples.append(sample(fleet, client, folder / "redis"))
                print(json.dumps(samples[-1]), file=log, flush=True)
        used = sum(daemon.cpu_seconds() for daemon in fleet.daemons) - used
        print(
            f"{traffic.calls} calls, of which {len(traffic.failures)} failed; {used / seconds:.0%} of a core"
        )
        for policy in policies:
            status = fleet.status(policy)
            print(f"{policy}: version {status['version']}, {status['inferences']}")
    return samples, traffic.failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--dir", type=Path, help="a new folder, in which the samples and the logs stay")
    arguments = parser.parse_args()
    clean_up_on_sigterm()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.dir:
            arguments.dir.mkdir(parents=True)
        samples, failures = soak((arguments.dir or Path(scratch)).resolve(), 60 * arguments.minutes)
    print(f"{'measure':14} {'part':16} {'middle third':>14} {'last third':>14}")
    for measure, part, before, after, is_flat in (rows := list(judge(samples))):
        verdict = {True: "flat", False: "GROWS", None: ""}[is_flat]
        growth = after / (before or 1) - 1
        print(f"{measure:14} {part:16} {before:14,.1f} {after:14,.1f} {growth:+8.1%} {verdict}")
    sys.exit(bool(failures) or any(row[-1] is False for row in rows))


if __name__ == "__main__":
    main()
