"""All that the trainer tells Prometheus. It imports no torch, so that it can answer while the models load."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter

from liveloop_core.log.ledger import Ledger
from liveloop_core.metrics import Json, Statuses, make_registry
from liveloop_core.redis.connection import Redis

_updates = Counter(
    "liveloop_trainer_updates", "Updates that this trainer made.", ["policy", "outcome"], registry=None
)
_busy = Counter("liveloop_trainer_busy_seconds", "Time spent in updates.", ["policy"], registry=None)
# A series that begins at 1 shows no increase, and the first refusal is the one to alert on.
_OUTCOMES = ("published", "no_signal", "stale", "rejected", "invalid", "evicted", "audited", "failed")


def count_update(policy: str, report: Json) -> None:
    _updates.labels(policy, report["outcome"]).inc()
    _busy.labels(policy).inc(report["seconds"])


def trainer_registry(client: Redis, policies: Iterable[str]) -> CollectorRegistry:
    ledgers = {policy: Ledger(client, policy) for policy in policies}
    for policy in ledgers:
        _busy.labels(policy)
        for outcome in _OUTCOMES:
            _updates.labels(policy, outcome)
    statuses = Statuses(lambda: [_status(policy, ledger) for policy, ledger in ledgers.items()])
    return make_registry(_updates, _busy, statuses)


def _status(policy: str, ledger: Ledger) -> Json:
    """The trainer's part of what a server reports."""
    books = ledger.books()
    reports = ledger.reports()
    return {
        "policy": policy,
        "trainer_running": ledger.trainer_is_running(),
        "inferences": books.inferences,
        "backlog": {"ready": books.counts["ready"]},
        "last_update": reports.get("last_update") or reports.get("audit"),
        "last_audit": reports.get("audit"),
    }
