"""An update's report, as it is stored."""

import math
from itertools import islice
from statistics import fmean
from typing import Any

from liveloop_core.redaction import redact
from liveloop_core.units import now_ms
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.checks.guards import Parity
from liveloop_trainer.learner.result import UpdateResult

MAX_ENTRIES = 64  # in a table, such as a figure by task: a report stays long after its weights


def describe_update(
    batch: Batch, result: UpdateResult, parent: int, seconds: float, parity: Parity | None
) -> dict[str, Any]:
    # A pick between two versions is not on the scale of the policy's rewards.
    rewards = [own.reward for own in batch.samples if own.reward is not None and not own.is_pick]
    report = {
        "outcome": result.outcome,
        "time_ms": now_ms(),
        "seconds": seconds,
        "parent": parent,
        "samples": batch.size,
        "corrections": sum(bool(sample.correction) for sample in batch.samples),
        "silent": sum(sample.is_silent for sample in batch.samples),
        "fates": batch.count(result.fates),
        "reward_mean": fmean(rewards) if rewards else None,
        "reward_min": min(rewards, default=None),
        "reward_max": max(rewards, default=None),
        "parity_error": None,
        "parity_kl": None,
    }
    return as_json(report | (parity.figures if parity else {}) | result.report)


def describe_audit(parity: Parity) -> dict[str, Any]:
    report = {"outcome": "audited", "time_ms": now_ms(), "passed": parity.passed, "actions": parity.actions}
    return as_json(report | parity.figures | {"parity_kl_limit": parity.limit, "task": parity.task})


def describe_obstacle(reason: str) -> dict[str, Any]:
    """Of a trainer that can make no update."""
    return {
        "outcome": "failed",
        "reason": redact(reason),
        "time_ms": now_ms(),
        "version": None,
        "parity_error": None,
    }


def as_json(report: dict[str, Any]) -> dict[str, Any]:
    return {name: _plain(value) for name, value in islice(report.items(), MAX_ENTRIES)}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return as_json(value)
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN
