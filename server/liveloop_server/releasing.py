"""Moving the fleet to another version. Every function blocks."""

import time
from collections.abc import Callable
from dataclasses import asdict

from liveloop_core import release as releases
from liveloop_core import workflows
from liveloop_core.config import WorkflowConfig
from liveloop_core.errors import Conflict, InvalidRequest
from liveloop_core.replicas import HEARTBEAT_SECONDS
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.admin import Json
from liveloop_server.policy import Policy

SWAP_SECONDS = 120.0


def reload(policy: Policy, version: int) -> Json:
    """A workflow pins its stages too, which keeps their weights from being collected."""
    reply = _release(policy, version, lambda release: releases.pin(release, version))
    for name, its_version in _stage_versions(policy, version).items():
        reload(policy.stages[name], its_version)
    return reply


def rollback(policy: Policy, to: int | None = None, stage: str | None = None) -> Json:
    if stage is not None:
        return _roll_back_stage(policy, stage, to)
    before = policy.registry.release()
    version = releases.previous(before) if to is None else to
    if not policy.stages:
        return _release(policy, version, lambda release: releases.roll_back(release, version))
    # Pinned meanwhile, so that no request meets some stages rolled back and others not.
    reply = _release(policy, version, lambda now: releases.pin(releases.roll_back(now, version), version))
    try:
        for name, its_version in _stage_versions(policy, version).items():
            its_release = policy.stages[name].registry.release()
            if {its_release.version, its_release.head} != {its_version}:
                rollback(policy.stages[name], its_version)
    finally:
        reply = reply if before.pinned else _unpin(policy)
    return reply


def resume(policy: Policy) -> Json:
    for stage in policy.stages.values():
        resume(stage)
    return _unpin(policy)


def _unpin(policy: Policy) -> Json:
    def unpin(release: Release) -> Release:
        return releases.resume(release, workflows.RELEASE if policy.stages else policy.config.release)

    _compose(policy)
    return _release(policy, unpin(policy.registry.release()).version, unpin)


def _roll_back_stage(policy: Policy, stage: str, to: int | None) -> Json:
    if stage not in policy.stages:
        known = f"its stages are {', '.join(policy.stages)}" if policy.stages else "it is no workflow"
        raise InvalidRequest(f"{policy.name} has no stage {stage!r:.80}: {known}", param="stage")
    rollback(policy.stages[stage], to)
    _compose(policy)
    release = policy.registry.release()
    return reload(policy, release.head) if release.pinned else _unpin(policy)


def _compose(policy: Policy) -> None:
    if isinstance(policy.config, WorkflowConfig):
        registries = {name: stage.registry for name, stage in policy.stages.items()}
        workflows.compose(policy.registry, policy.replicas, policy.config, registries)


def _stage_versions(policy: Policy, version: int) -> dict[str, int]:
    return workflows.stage_versions(policy.registry.manifest(version), policy.stages) if policy.stages else {}


def _release(policy: Policy, version: int, decision: Callable[[Release], Release]) -> Json:
    release = policy.follower.lead(version, decision)
    replicas = _wait_for_replicas(policy, release.version)
    return {"policy": policy.name, "version": release.version, "pinned": release.pinned, "replicas": replicas}


def _wait_for_replicas(policy: Policy, version: int) -> list[Json]:
    started, released = time.monotonic(), {version}
    while True:
        replicas = policy.replicas.live()
        released.add(policy.registry.release().version)  # the trainer may have moved the fleet on already
        behind = [replica for replica in replicas if replica.version not in released]
        if not behind:
            return list(map(asdict, replicas))
        waited = time.monotonic() - started
        # A failure in a heartbeat may be from an earlier attempt, so it is given time to clear.
        all_failed = all(replica.failed_version in released for replica in behind)
        if waited > (2 * HEARTBEAT_SECONDS if all_failed else SWAP_SECONDS):
            reasons = "; ".join(f"{replica.id}: {replica.error or 'still loading'}" for replica in behind)
            raise Conflict(f"version {version} is released, but not served by {reasons}", code="swap_failed")
        time.sleep(0.02)
