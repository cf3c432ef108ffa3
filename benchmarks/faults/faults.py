"""The faults. Each waits for a sign that it has struck, and then for the fleet to train again.

Unlike the checker, they may look inside: to find the moment when they hurt most.
"""

import re
import time
from collections import defaultdict
from contextlib import suppress

from redis import RedisError

from benchmarks.fleet import PATIENCE
from liveloop_core.redis.connection import connect
from liveloop_core.redis.keys import Keys
from tests.waiting import wait_for

_SPOOLED = 10  # rewards that an outage must have sent to the spools
_LAG_SECONDS = 3


class Faults:
    def __init__(self, fleet, redis, disk, traffic):
        self.corrupted = defaultdict(set)  # versions, by policy
        self._fleet, self._redis, self._disk, self._traffic = fleet, redis, disk, traffic

    def kill_replica(self, place, noise):
        """Just as it has answered, and the reward goes to another."""
        victim = self._fleet.replicas[place]
        answer = self._traffic.ask(noise.choice(self._fleet.policies), noise, victim)
        victim.kill()
        successor = self._fleet.start_replica(place)
        if answer:
            self._traffic.reward(answer, noise)
        successor.wait_until_ready()

    def kill_trainer(self, noise):
        self._wait_for_an_update(noise)
        self._fleet.trainer.kill()
        self._fleet.start_trainer()
        self._wait_for_new_versions()

    def freeze_trainer(self, noise):
        """It thaws in the middle of an update that a standby has since made."""
        frozen = self._fleet.trainer
        self._wait_for_an_update(noise)
        frozen.process.suspend()
        standby = self._fleet.start_trainer()
        for policy in self._fleet.policies:
            standby.wait_for(lambda policy=policy: f"{policy}@" in standby.said(), "a version")
        heard = len(frozen.said())
        frozen.process.resume()
        frozen.wait_for(lambda: "another trainer holds" in frozen.said()[heard:], "the waiting")
        self._wait_for_new_versions()
        frozen.was_ended = True
        frozen.process.terminate()
        assert frozen.process.wait(PATIENCE) == 0, frozen.said()

    def restart_redis(self, noise, seconds=0):
        """The primary and its replica, so that the data comes back from their files."""
        self._wait_for_an_update(noise)
        nodes = self._primary_and_copy()
        for node in nodes:
            node.kill()
        time.sleep(seconds)
        self._wait_for_spooling()
        for node in nodes:
            node.start()
        self._wait_for_new_versions()

    def lose_redis_for_a_minute(self, noise):
        self.restart_redis(noise, 60)

    def freeze_redis(self, noise):
        """Calls time out and are carried out later, by a primary that has been replaced meanwhile."""
        self._wait_for_an_update(noise)
        primary, copy = self._primary_and_copy()
        primary.freeze()
        self._wait_for_spooling()
        wait_for(lambda: self._redis.primary() is copy, "a new primary", PATIENCE)
        primary.thaw()
        self._wait_for_new_versions()

    def fail_over(self, noise):
        """To a replica that has missed the last seconds, and with them the trainer's last commits."""
        self._wait_for_an_update(noise)
        primary, copy = self._primary_and_copy()
        copy.freeze()
        primary.admin.client_kill_filter(_type="replica")  # or the writes would wait in its socket
        time.sleep(_LAG_SECONDS)
        primary.kill()
        copy.thaw()
        wait_for(lambda: self._redis.primary() is copy, "a new primary", PATIENCE)
        primary.start()
        primary.admin.replicaof("127.0.0.1", copy.port)  # which the Sentinels would take 8 s to do
        self._wait_for_new_versions()

    def fill_redis(self, noise):
        self._wait_for_an_update(noise)
        admin = self._primary_and_copy()[0].admin
        limit = admin.config_get("maxmemory")["maxmemory"]
        admin.config_set("maxmemory", 1)  # so that the trainer keeps the records, which the checker needs
        self._wait_for_spooling()
        admin.config_set("maxmemory", limit)
        self._wait_for_new_versions()

    def fill_disk(self, noise):
        self._wait_for_an_update(noise)
        with self._disk.filled(self._fleet.running) as top_up:

            def has_failed(status):
                top_up()
                return "the store fails" in ((status["last_update"] or {}).get("reason") or "")

            for policy in self._fleet.policies:
                self._fleet.wait_for_status(policy, has_failed, "a failed write")
        self._wait_for_new_versions()

    def corrupt_version(self, noise):
        """One bit of its weights, after the trainer has written them and before any replica can read them."""
        policy = noise.choice(self._fleet.policies)
        wait_for(lambda: self._corrupt_next_version(policy, noise), "a version to corrupt", PATIENCE)
        self._wait_for_new_versions()

    def _corrupt_next_version(self, policy, noise):
        fleet, folder = self._fleet, self._fleet.store / policy / "weights"
        known = set(folder.glob("[0-9]*"))
        deadline = time.monotonic() + PATIENCE
        while not (written := set(folder.glob("[0-9]*")) - known) and time.monotonic() < deadline:
            time.sleep(0.001)
        fleet.trainer.process.suspend()
        try:
            time.sleep(0.1)  # for a commit that is on its way
            with connect(self._redis.url()) as client:
                committed = b"".join(client.hvals(Keys(policy).versions))
            if (path := min(written)).name.encode() in committed:
                return False
            data = bytearray(path.read_bytes())
            data[noise.randrange(len(data))] ^= 1 << noise.randrange(8)
            path.write_bytes(data)
        finally:
            fleet.trainer.process.resume()
        refusal = re.compile(rf"{policy}@(\d+) is refused: \S*{re.escape(path.name)} is corrupt")
        latest = fleet.wait_for_status(policy, bool, "a status")["latest_version"]
        fleet.wait_for_status(policy, lambda status: status["version"] > latest + 1, "a later version")
        # A replica that is slow may have gone straight to the version after.
        refused = {int(number) for daemon in fleet.daemons for number in refusal.findall(daemon.said())}
        self.corrupted[policy] |= refused
        return refused

    def _primary_and_copy(self):
        (copy,) = wait_for(lambda: self._redis.replicas(None), "a replica of Redis", PATIENCE)
        (primary,) = (node for node in self._redis.nodes if node is not copy)
        return primary, copy

    def _wait_for_an_update(self, noise):
        """Returns just after one of its optimiser steps."""
        events = Keys(noise.choice(self._fleet.policies)).events

        def has_stepped():
            with suppress(RedisError), connect(self._redis.url()) as client:
                return client.xread({events: "$"}, block=1000)

        self._fleet.trainer.wait_for(has_stepped, "an update")
        time.sleep(noise.uniform(0, 0.02))

    def _wait_for_spooling(self):
        enough = self._traffic.receipts("spooled") + _SPOOLED
        wait_for(lambda: self._traffic.receipts("spooled") >= enough, "spooled rewards", PATIENCE)

    def _wait_for_new_versions(self):
        """And for every live replica to log to Redis again, since a spool needs the disk."""
        for policy in self._fleet.policies:
            before = self._fleet.wait_for_status(policy, bool, "a status")["latest_version"]
            self._fleet.wait_for_status(policy, lambda now, old=before: now["version"] > old, "a new version")

        def is_direct():
            spooled = self._traffic.receipts("spooled")
            time.sleep(1)
            return spooled == self._traffic.receipts("spooled")

        wait_for(is_direct, "the end of spooling", PATIENCE)
