"""How far a catch-up has come, and what is in its way."""

from collections.abc import Sequence
from typing import NamedTuple

from liveloop_core.errors import NotFound
from liveloop_core.imports.jobs import DELETED, KNOWN, Job, Jobs
from liveloop_core.imports.selection import descends
from liveloop_core.versions.release import served
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.admin import Json
from liveloop_server.policy import Policy


class Obstacle(NamedTuple):
    code: str
    reason: str


def catch_up(policy: Policy, job_id: str) -> Json:
    job = Jobs(policy.client, policy.name).find(job_id)
    if job is None:
        raise NotFound(f"{policy.name} has no catch-up {job_id!r:.80}")
    return describe(policy, job)


def describe(policy: Policy, job: Job, notes: Sequence[str] = ()) -> Json:
    release = policy.registry.release()
    examples = job.examples
    left_out = dict(job.left_out)
    if job.base is not None:  # it takes again what a rollback has undone
        left_out.pop(KNOWN, None)
    if job.state == "ended":
        examples = job.seen
        if job.examples > job.seen and job.base is None:
            gone = "they left the archive first, by a deletion, archive.retention or archive.max_gib"
            left_out[gone] = job.examples - job.seen
    state = {
        "policy": policy.name,
        "id": job.id,
        "state": job.state,
        "examples": max(examples, job.seen),
        "seen": job.seen,
        "fates": job.fates,
        "left_out": left_out,
        "version": release.version if job.version is None else job.version,
        "served": False,
        "obstacle": None,
        "reason": None,
        "notes": [*notes, job.note] if job.note else list(notes),
    }
    if job.state != "ended":
        obstacle = obstacle_to(policy)
        return state | ({"obstacle": obstacle.code, "reason": obstacle.reason} if obstacle else {})
    if job.version is not None:
        return state | _release_of(policy, job.version, release)
    failure = _failure(job, left_out)
    return state | ({"state": "failed", "reason": failure} if failure else {"state": "done", "served": True})


def obstacle_to(policy: Policy) -> Obstacle | None:
    """What keeps the trainer from taking a step."""
    if policy.registry.release().paused:
        return Obstacle("paused", f"training of {policy.name} is paused until {_command(policy, 'resume')}")
    if policy.ledger.trainer_is_running():
        return None
    last = policy.ledger.reports().get("last_update") or {}
    cause = f"; the last one reported: {last['reason']}" if last.get("outcome") == "failed" else ""
    return Obstacle("no_trainer", f"no trainer runs for {policy.name}: {policy.launch.how_to_train}{cause}")


def _failure(job: Job, left_out: dict[str, int]) -> str | None:
    """Of one that made no version. A retraining has done its part without."""
    if job.is_retraining:
        return None
    # What did not fit an earlier run, or was limited then, is no news.
    has_failed = (
        job.fates.keys() - {"limited"} if KNOWN in job.left_out else job.fates or left_out.keys() - {DELETED}
    )
    if not (job.reason or has_failed):
        return None
    causes = [f"{count:,} dropped as {fate}" for fate, count in job.fates.items()]
    causes += [f"{count:,} left out: {reason}" for reason, count in left_out.items()]
    return f"nothing was learned: {'; '.join(filter(None, [job.reason, *causes]))}"


def _release_of(policy: Policy, version: int, release: Release) -> Json:
    registry = policy.registry
    if not descends(registry, release.head, version):
        reason = (
            f"version {version} was learned, and then rolled back: {_command(policy, 'decisions')} says why"
        )
        return {"state": "failed", "reason": reason}
    if not descends(registry, release.version, version):
        return {"state": "done", "obstacle": "held", "reason": _hold(policy, release)}
    behind = [own for own in policy.replicas.live() if (own.version or 0) < min(version, served(release))]
    refusals = [own.error for own in behind if (own.failed_version or 0) >= version]
    if refusals:
        return {"state": "failed", "reason": f"version {version} was learned, but {refusals[0]}"}
    return {"state": "releasing"} if behind else {"state": "done", "served": True}


def _hold(policy: Policy, release: Release) -> str:
    config = policy.config.own_release
    if release.pinned:
        return f"the policy is pinned to version {release.version} until {_command(policy, 'resume')}"
    if release.held:
        return f"no version is released after several rollbacks in a row, until {_command(policy, 'resume')}"
    if config.mode == "manual":
        return f'release.mode is "manual", so it waits for {_command(policy, "promote")}'
    if config.has_trials:
        status = _command(policy, "status")
        return f"it has to pass the release gates or the canary first, and {status} shows that trial"
    return "it waits for release.min_interval"


def _command(policy: Policy, verb: str) -> str:
    return policy.launch.command(verb, policy.name)
