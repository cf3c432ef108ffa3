"""Waiting for the trainer. Real users come slower than it works, and simulated ones would come faster."""

import time
from typing import Any

from liveloop import Client, LiveloopError, RewardItem
from liveloop_cli.sandbox import MOST_FAILURES, Sandbox
from liveloop_core.config import DiffusionConfig, LanguageConfig

Status = dict[str, Any]

_POLL_SECONDS = 0.05
_SLOWEST_POLL_SECONDS = 0.5
_SPARE_SECONDS = 300.0  # beyond the config's own limits, for a restart and a swap
_NEVER_IN_A_BATCH = ("greedy", "undelivered", "no_reward")  # a greedy answer loses that fate once rewarded


class Pace:
    def __init__(
        self, sandbox: Sandbox, client: Client, name: str, policy: LanguageConfig | DiffusionConfig
    ) -> None:
        self._sandbox = sandbox
        self._client = client
        self._name = name
        self._policy = policy
        client.resume(name)  # a kept state may be pinned or paused
        self.status: Status = client.status(name)
        self._expected = _joined(self.status)
        self.wait()

    def teach(self, items: list[RewardItem]) -> None:
        """Sends the rewards, and returns once every full batch is learned from and its version released."""
        receipts = self._client.rewards(items)
        counted = {
            item["id"]
            for item, receipt in zip(items, receipts, strict=True)
            if receipt.status in ("accepted", "spooled") and not receipt.reason
        }
        self._expected += len(counted)
        self.wait()

    def wait(self) -> None:
        gate = self._policy.release.evaluation
        patience = self._policy.train.deadline + (gate.timeout if gate else 0) + _SPARE_SECONDS
        started = time.monotonic()
        restarts = self._sandbox.trainer_restarts()
        failures = set()
        while True:
            self.status = self._client.status(self._name)
            if self._has_learned() and self._has_released():
                return
            update = self.status["last_update"]
            if update and update["outcome"] == "failed":
                failures.add(update["time_ms"])
            crashes = self._sandbox.trainer_restarts() - restarts
            waited = time.monotonic() - started
            if len(failures) + crashes >= MOST_FAILURES or waited > patience:
                raise LiveloopError(
                    f"the trainer does not get through a batch. {self.status['diagnosis']} "
                    f"The log ends:\n{self._sandbox.log_tail()}",
                    status=503,
                )
            time.sleep(min(_POLL_SECONDS + waited / 20, _SLOWEST_POLL_SECONDS))

    def _has_learned(self) -> bool:
        """By the counts and not by the version, since a batch may teach nothing, or be refused."""
        status = self.status
        if status["paused"]:  # as a holdback may decide
            return True
        full = max(status["backlog"]["batch_size"], 2)  # one answer has nothing to be compared with
        return bool(_joined(status) >= self._expected and status["backlog"]["ready"] < full)

    def _has_released(self) -> bool:
        status = self.status
        released = status["released_version"]
        is_refused = any(replica["failed_version"] == released for replica in status["replicas"])
        if status["version"] != released and not is_refused:
            return False
        return released == status["latest_version"] or not self._is_being_evaluated()

    def _is_being_evaluated(self) -> bool:
        """Any other verdict needs traffic, time or a person, and so is not waited for."""
        release = self._policy.release
        if not release.evaluation or release.mode != "auto" or release.off_policy or release.min_interval:
            return False
        decisions = self._client.decisions(self._name, limit=8)
        refused = {own["version"] for own in decisions if own["action"] in ("skipped", "rolled_back")}
        return self.status["latest_version"] not in refused and not self.status["pinned"]


def dropped(status: Status) -> dict[str, int]:
    """By fate, the answers that had a reward and still taught nothing."""
    fates = status["inferences"]["dropped"]
    return {fate: count for fate, count in fates.items() if fate not in _NEVER_IN_A_BATCH}


def _joined(status: Status) -> int:
    """The answers that the trainer has put together with their feedback, whatever it then did with them."""
    return int(status["backlog"]["ready"] + status["inferences"]["trained"] + sum(dropped(status).values()))
