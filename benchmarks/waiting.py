"""What records that wait for their rewards cost the trainer: memory, CPU time, and the time to restart.

    python -m benchmarks.waiting [--records 1000000]

One lone step is served, and copies of its record with new ids go through the servers' own `Log`, in ten
parts. After each part the trainer has to have filed them all, and then trains on a batch of the oldest.
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.fleet import CONTROL, Fleet, clean_up_on_sigterm
from liveloop_core.config import RewardsConfig
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import connect, server_time_ms
from liveloop_core.redis.keys import RECORDS_GROUP, Keys
from liveloop_proto.v1.record_pb2 import Record
from tests.redis_server import RedisServer

MAX_GROWTH, MAX_RESTART_SECONDS = 0.2, 30  # of memory and of the time for a record, from first part to last

_POLICY, _PARTS, _BATCH, _RECORDS_PER_WRITE = "steps", 10, 32, 250
_TABLE = f'rewards.window = "1d"\ntrain = {{ batch_size = {_BATCH}, passes = 1, minibatches = 1 }}'


class Waiting:
    def __init__(self, fleet, client):
        self._fleet, self._client, self._keys = fleet, client, Keys(_POLICY)
        self._replica, self._noise = fleet.replicas[0], random.Random(0)
        self._oldest = []
        reply = self._replica.http.post(
            f"/v1/policies/{_POLICY}/act", json={"steps": [{"observation": [0] * 4}]}
        )
        served, ledger = reply.raise_for_status().json()["steps"][0]["id"], Ledger(client, _POLICY)
        self._replica.get(f"/admin/inferences/{served}")
        self._record = ledger.look_up(served, RewardsConfig())[0]

    def add(self, count):
        log = Log(self._client)
        for start in range(0, count, _RECORDS_PER_WRITE):
            records = [self._copy() for _ in range(min(_RECORDS_PER_WRITE, count - start))]
            log.append([(_POLICY, record) for record in records])
            if len(self._oldest) < (_PARTS + 1) * _BATCH:
                self._oldest += [record.id for record in records]
        self._fleet.trainer.wait_for(self._is_filed, "the filing", seconds=3600)

    def train(self):
        """Reward a batch of the oldest, and wait until a version that has learned from them is served."""
        before = self._fleet.status(_POLICY)["version"]
        rewards = [{"id": self._oldest.pop(0), "value": self._noise.random()} for _ in range(_BATCH)]
        receipts = self._replica.http.post("/v1/rewards", json=rewards).raise_for_status().json()
        assert {receipt["status"] for receipt in receipts} <= {"accepted", "spooled"}, receipts
        self._fleet.wait_for_status(_POLICY, lambda status: status["version"] > before, "a version")

    def _copy(self):
        record, own = Record(), InferenceId(_POLICY)
        record.CopyFrom(self._record)
        record.id, record.created_ms = str(own), own.created_ms
        return record

    def _is_filed(self):
        """Each has been read, and then looked at and put off until its window ends."""
        time.sleep(0.1)
        groups = self._client.xinfo_groups(self._keys.records)
        (group,) = [group for group in groups if group["name"] == RECORDS_GROUP.encode()]
        ((newest, _),) = self._client.xrevrange(self._keys.records, count=1)
        is_read = group["last-delivered-id"] == newest and not group["pending"]
        return is_read and not self._client.zcount(self._keys.due, "-inf", server_time_ms(self._client))


def measure(folder, records):
    """Says whether the targets are met."""
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(folder / "redis"))
        client = stack.enter_context(connect(redis.url))
        client.config_set("appendonly", "no", "maxmemory", 0)
        fleet = stack.enter_context(Fleet(folder, redis.url, {_POLICY: CONTROL + _TABLE}, replicas=1))
        waiting, server, part = Waiting(fleet, client), psutil.Process(redis.process.pid), records // _PARTS
        memory, times = [], []
        print("  waiting  trainer MB  trainer CPU µs a record  Redis CPU µs a record  Redis MB", flush=True)
        for _ in range(_PARTS):
            own, its = fleet.trainer.cpu_seconds(), sum(server.cpu_times()[:2])
            waiting.add(part)
            own, its = fleet.trainer.cpu_seconds() - own, sum(server.cpu_times()[:2]) - its
            waiting.train()
            waiting.add(_BATCH)  # in place of those
            memory.append(fleet.trainer.process.memory_info().rss / 1e6)
            times.append(own / part * 1e6)
            count, size = fleet.status(_POLICY)["inferences"]["waiting"], client.info("memory")["used_memory"]
            of_redis = f"{its / part * 1e6:21.1f}  {size / 1e6:8.1f}"
            print(f"{count:9,}  {memory[-1]:10.1f}  {times[-1]:23.1f}  {of_redis}", flush=True)
        fleet.trainer.kill()
        killed = time.monotonic()
        fleet.start_trainer()
        waiting.train()
        restart, trainer = time.monotonic() - killed, fleet.trainer
        used, size = trainer.cpu_seconds(), trainer.process.memory_info().rss / 1e6
    print(f"from kill -9 to a new version being served: {restart:.1f} s, {used:.1f} s of CPU, {size:.1f} MB")
    growths = [figures[-1] / figures[0] - 1 for figures in (memory, times)]
    print("from the first part to the last: memory {:+.1%}, time for a record {:+.1%}".format(*growths))
    return max(growths) <= MAX_GROWTH and restart <= MAX_RESTART_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--records", type=int, default=1_000_000, help="at least 4,000")
    arguments = parser.parse_args()
    clean_up_on_sigterm()
    with tempfile.TemporaryDirectory() as scratch:
        is_met = measure(Path(scratch), arguments.records)
    print("the targets are met" if is_met else "a target is missed")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
