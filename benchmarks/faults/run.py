"""One run: three replicas and a trainer under traffic, with the faults in a seeded order."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.faults import checker
from benchmarks.faults.disk import Disk
from benchmarks.faults.faults import Faults
from benchmarks.fleet import CONTROL, Fleet, tiny_language
from benchmarks.traffic import Traffic
from tests.redis_fleets import SentinelFleet

QUICK_FAULTS = (
    "kill_trainer",
    "freeze_trainer",
    "restart_redis",
    "fail_over",
    "fill_redis",
    "fill_disk",
    "corrupt_version",
)
FAULTS = (*QUICK_FAULTS, "freeze_redis", "lose_redis_for_a_minute")
REPLICAS = 3

_TABLE = """
capture.retention = "1d"
rewards.window = "1d"
train.batch_size = 16
train.max_wait = "2s"
train.learning_rate = 1e-4
train.passes = 1
train.minibatches = 2
train.checkpoint_interval = 0  # so that an update that is cut short is taken up after its first step
"""
_RATES = {"steps": 20, "text": 6}
_KILL_GAP = (5, 15)  # seconds between two replicas' deaths


class Run:
    def __init__(self, folder, seed, with_text=False, may_mount=True, wait_replicas=1):
        self.struck = Counter()
        self._folder, self._seed, self._with_text, self._may_mount = folder, seed, with_text, may_mount
        self._wait_replicas, self._began = wait_replicas, time.monotonic()

    def strike(self, faults, rounds=1):
        """In each round every fault strikes once, and meanwhile every replica is killed once."""
        noise, victims = random.Random(self._seed), random.Random(f"{self._seed} replicas")
        for _ in range(rounds):
            with ThreadPoolExecutor(1) as pool:
                killing = pool.submit(self._kill_replicas, victims, is_over := threading.Event())
                try:
                    for fault in noise.sample(faults, len(faults)):
                        self._note(fault)
                        getattr(self._faults, fault)(random.Random(noise.random()))
                finally:
                    is_over.set()
            killing.result()

    def settle(self):
        """End the traffic, and wait until the fleet has nothing left to do, or has stopped doing it."""
        self.traffic.stop()
        noise = random.Random(f"{self._seed} last")
        for policy in self.fleet.policies:
            last, since = None, time.monotonic()
            while time.monotonic() - since < 30:
                status = self.fleet.wait_for_status(policy, bool, "a status")
                if self._is_settled(status):
                    break
                if status["inferences"] != last:
                    last, since = status["inferences"], time.monotonic()
                elif status["backlog"]["ready"] == 1:  # a lone answer waits for another to be compared with
                    self.traffic.reward(self.traffic.ask(policy, noise), noise)
                time.sleep(0.5)

    def observe(self, policy):
        return checker.observe(self.fleet.replicas, policy, self.answers(policy))

    def judge(self, policy, view):
        findings = checker.judge(view, self.answers(policy), self.traffic.failures, self.corrupted[policy])
        ended = [daemon.name for daemon in self.fleet.running() if daemon.process.poll() is not None]
        return findings | ({"ended by themselves": ended} if ended else {})

    def answers(self, policy):
        return [answer for answer in self.traffic.answers if answer.policy == policy]

    def _is_settled(self, status):
        books, answers = status["inferences"], self.answers(status["policy"])
        settled = books["logged"] - books["waiting"] - books["dropped"].get("undelivered", 0)
        served = [replica["version"] for replica in status["replicas"]]
        is_done = books["logged"] >= len(answers) and settled >= sum(bool(a.receipts) for a in answers)
        return is_done and served == [status["latest_version"]] * REPLICAS

    def _kill_replicas(self, noise, is_over):
        for place in noise.sample(range(REPLICAS), REPLICAS):
            is_over.wait(noise.uniform(*_KILL_GAP))
            self._note("kill_replica")
            self._faults.kill_replica(place, random.Random(noise.random()))

    def _note(self, fault):
        self.struck[fault] += 1
        print(f"{time.monotonic() - self._began:6.1f} s  {fault}", flush=True)

    def __enter__(self):
        policies = {"steps": CONTROL + _TABLE + "train.critic_epochs = 2\n"}
        if self._with_text:
            policies["text"] = tiny_language(self._folder / "model") + _TABLE
        with ExitStack() as stack:
            self.redis = stack.enter_context(
                SentinelFleet(self._folder / "redis", replicas=1, down_after_ms=2000)
            )
            self.disk = stack.enter_context(Disk(self._folder / "disk", self._may_mount))
            url = self.redis.url(wait_replicas=self._wait_replicas)
            fleet = Fleet(self._folder, url, policies, REPLICAS, self.disk.folder)
            self.fleet = stack.enter_context(fleet)
            rates = {policy: _RATES[policy] for policy in policies}
            self.traffic = stack.enter_context(Traffic(fleet, rates, self._seed, text=["text"]))
            self._stack = stack.pop_all()
        self._faults = Faults(fleet, self.redis, self.disk, self.traffic)
        self.corrupted = self._faults.corrupted
        return self

    def __exit__(self, *details):
        self._stack.__exit__(*details)
