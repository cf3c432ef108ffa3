"""What operators can see of a policy. Every function blocks."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from liveloop_core.errors import InvalidRequest
from liveloop_core.graders.grading import failed_count, graded_count, last_failures, ungraded_requests
from liveloop_core.log.queries import EventKind
from liveloop_core.monitoring.changes import Changes
from liveloop_core.monitoring.trail import longest_delay_ms
from liveloop_core.versions.publishing import blobs_of
from liveloop_core.versions.release import served
from liveloop_core.versions.standings import last_served_before, standing_with_stages
from liveloop_core.versions.workflows import stage_versions
from liveloop_proto.v1.version_pb2 import Manifest
from liveloop_server.control.policy import ControlPolicy
from liveloop_server.monitoring import judge_and_teacher
from liveloop_server.monitoring.diagnosis import diagnose
from liveloop_server.monitoring.evidence import Evidence
from liveloop_server.monitoring.observer import read_trail
from liveloop_server.monitoring.verdict import describe_verdict
from liveloop_server.policy import Policy
from liveloop_server.release.progress import describe_holdback, describe_trial, describe_watch
from liveloop_server.service import Service

Json = dict[str, Any]

MAX_VERSIONS_LISTED = 1000
MAX_EVENTS_LISTED = 1000
DEFAULT_EVENTS_LISTED = 100
_DEAD_LETTERS_LISTED = 10


def status(service: Service, name: str) -> Json:
    policy = service.find(name)
    service.outbox.send([]).result()  # so that a caller sees its own requests
    rewards = policy.config.rewards
    # Before the books, so that a request which moves on in between is counted twice, and not missed.
    ungraded = ungraded_requests(policy.client, policy.name) if rewards.graders else 0
    unread = judge_and_teacher.waiting(policy)
    evidence = _evidence(service, policy)
    books = evidence.books
    release = evidence.release
    serving = release.version if policy.versions.live is None else policy.versions.live
    manifest = policy.registry.manifest(serving)
    trial = describe_trial(policy, release)
    watch = describe_watch(policy, release)
    changes = Changes.read(policy.client, policy.name)
    return {
        "policy": policy.name,
        "verdict": describe_verdict(policy, evidence, changes),
        "changes": changes.listed,
        "version": serving,
        "components": _components(policy, manifest),
        "released_version": served(release),
        "latest_version": release.latest,
        "previous_version": last_served_before(release),
        "pinned": release.pinned,
        "paused": release.paused,
        "mode": policy.config.release.mode,
        "holds_one_version": policy.sampler.holds_one_version,
        "trial": trial,
        "holdback": describe_holdback(policy),
        "watch": watch,
        "replicas": list(map(asdict, evidence.replicas)),
        "trainer_running": evidence.trainer_is_running,
        "inferences": books.inferences,
        "rewards": {kind: books.counts[f"rewards:{kind}"] for kind in ("accepted", "too_late", "orphan")},
        "reward_names": list(rewards.weights),
        "graders": {
            reward: {
                "answers": books.counts[graded_count(reward)],
                "failures": books.counts[failed_count(reward)],
                "last_failure": evidence.grader_failures.get(reward),
            }
            for reward in rewards.graders
        },
        **judge_and_teacher.describe(books.counts, evidence.reports, unread),
        "backlog": {
            "ungraded_requests": ungraded,
            "ready": books.counts["ready"],
            "batch_size": policy.config.train.batch_size,
        },
        "episodes": evidence.episodes,
        "stages": {
            stage: _stage_status(policy.stages[stage], version, evidence.stages[stage])
            for stage, version in stage_versions(manifest, policy.stages).items()
        }
        or None,
        "last_update": evidence.last_update or evidence.audit,
        "last_audit": evidence.audit,
        "set_aside": {
            "count": books.counts["set_aside"],
            "latest": policy.queries.dead_letters(_DEAD_LETTERS_LISTED),
        },
        "diagnosis": diagnose(replace(evidence, trial=trial, watch=watch)),
    }


def versions(policy: Policy, limit: int = MAX_VERSIONS_LISTED, before: int | None = None) -> Json:
    release = policy.registry.release()
    stages = {name: stage.registry.release() for name, stage in policy.stages.items()}
    return {
        "versions": [
            {
                "version": manifest.version,
                "parent": manifest.parent if manifest.HasField("parent") else None,
                "created_ms": manifest.created_ms,
                "components": _components(policy, manifest),
                "stage_versions": stage_versions(manifest, policy.stages),
                "bytes": _size(manifest),
                "stored": not manifest.version or manifest.version in release.stored,
                "standing": standing_with_stages(release, manifest, stages),
                "report": json.loads(manifest.report or "null"),
            }
            for manifest in policy.registry.manifests(limit, before)
        ]
    }


def events(
    policy: Policy,
    kind: EventKind,
    limit: int = DEFAULT_EVENTS_LISTED,
    after: str | None = None,
    before: str | None = None,
) -> Json:
    if not 1 <= limit <= MAX_EVENTS_LISTED:
        raise InvalidRequest(f"limit must be from 1 to {MAX_EVENTS_LISTED}", param="limit")
    for name, bound in {"after": after, "before": before}.items():
        if bound is not None and not re.fullmatch(r"[0-9]{1,19}(-[0-9]{1,19})?", bound):
            raise InvalidRequest(f"{name} must be the id of an event, or 0 for the oldest", param=name)
    if after is not None and before is not None:
        raise InvalidRequest("give after or before, and not both", param="before")
    if before is not None and not before.strip("0-"):  # nothing is older, and Redis refuses that bound
        return {kind: []}
    return {kind: policy.queries.events(kind, limit, after, before)}


def _evidence(service: Service, policy: Policy) -> Evidence:
    # The books first, so that the release and the reports hold whatever they count as trained.
    books, trail, now_ms = read_trail(policy)
    stages = {name: _evidence(service, stage) for name, stage in policy.stages.items()}
    release = policy.registry.release()
    reports = policy.ledger.reports()
    return Evidence(
        config=policy.config,
        books=books,
        recent=policy.ledger.since_mark(books),
        release=release,
        replicas=policy.replicas.live(),
        trainer_is_running=policy.ledger.trainer_is_running(),
        last_update=reports.get("last_update") or _newest(own.last_update for own in stages.values()),
        audit=reports.get("audit") or _newest(own.audit for own in stages.values()),
        log_trouble=service.outbox.trouble(),
        grader_failures=last_failures(policy.config.rewards, reports),
        episodes=policy.queries.episode_returns() if isinstance(policy, ControlPolicy) else None,
        stages=stages,
        reports=reports,
        cannot_learn=getattr(policy.sampler, "cannot_learn", None),  # only a pipeline's says so
        policy=policy.name,
        launch=policy.launch,
        trail=trail,
        now_ms=now_ms,
        longest_delay_ms=partial(longest_delay_ms, policy.client, policy.name),
    )


def _newest(reports: Iterable[Json | None]) -> Json | None:
    return max(filter(None, reports), key=lambda report: report["time_ms"], default=None)


def _stage_status(stage: Policy, version: int, evidence: Evidence) -> Json:
    return {
        "version": version,
        "components": _components(stage, stage.registry.manifest(version)),
        "latest_version": evidence.release.latest,
        "last_update": evidence.last_update or evidence.audit,
    }


def _components(policy: Policy, manifest: Manifest) -> dict[str, int]:
    """A workflow's are its stages', each named `stage.component`."""
    found = {name: component.version for name, component in manifest.components.items()}
    for name, version in stage_versions(manifest, policy.stages).items():
        its_parts = policy.stages[name].registry.manifest(version).components
        found |= {f"{name}.{part}": component.version for part, component in its_parts.items()}
    return found


def _size(manifest: Manifest) -> int:
    """What a replica that holds the parent has to fetch."""
    changed = (part for part in manifest.components.values() if part.version == manifest.version)
    return sum(blob.size for part in changed for blob in blobs_of(part)[-1:])
