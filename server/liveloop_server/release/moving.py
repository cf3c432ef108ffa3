"""Moving the fleet to another version, and entering that in the audit log. Every function blocks."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace

from liveloop_core.config import WorkflowConfig
from liveloop_core.errors import Conflict, InvalidRequest
from liveloop_core.redis.transaction import Change
from liveloop_core.versions import release as releases
from liveloop_core.versions import workflows
from liveloop_core.versions.decisions import Decision, Json
from liveloop_core.versions.replicas import HEARTBEAT_SECONDS
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.policy import Policy

logger = logging.getLogger(__name__)

SWAP_SECONDS = 120.0

Step = Callable[[Release], Release]


class Overtaken(Conflict):
    """A person, or another replica, has decided first."""


def reload(policy: Policy, version: int) -> Json:
    """A workflow pins its stages too, which keeps their weights from being collected."""
    why = Decision("pinned", "admin", version)
    reply = release(policy, version, lambda now: releases.pin(now, version), why)
    for name, its_version in stage_versions(policy, version).items():
        reload(policy.stages[name], its_version)
    return reply


def promote(policy: Policy, version: int | None = None) -> Json:
    if version is None and policy.stages and policy.config.release.mode == "manual":
        for stage in policy.stages.values():
            if (own := stage.registry.release()).head != own.version:
                promote(stage)
        _compose(policy)
    before = policy.registry.release()
    chosen = (before.trial.candidate or before.head) if version is None else version

    def step(now: Release) -> Release:
        return releases.promote(releases.without_comparison(now), chosen, policy.config.own_release)

    return release(policy, chosen, step, Decision("promoted", "admin", chosen))


def rollback(policy: Policy, to: int | None = None, stage: str | None = None) -> Json:
    if stage is not None:
        return _roll_back_stage(policy, stage, to)
    before = policy.registry.release()
    version = releases.previous(before) if to is None else to
    undone = before.trial.candidate if version == before.version else before.version
    after = roll_back_to(policy, version, Decision("rolled_back", "admin", undone or None), tries_first=True)
    for own in policy.stages.values():
        _wait_for_replicas(own, own.registry.release().version)
    return _describe(policy, after, _wait_for_replicas(policy, after.version))


def roll_back_to(
    policy: Policy,
    version: int,
    why: Decision,
    check: Step = lambda now: now,
    *,
    then: Step = lambda now: now,
    tries_first: bool = False,
) -> Release:
    """It waits for no replica, as one that is broken must not keep a bad version on the others.

    `check` raises if the release is no longer the one that the decision is about.
    `then` changes the release further, in the same write.
    """

    def step(now: Release) -> Release:
        after = releases.roll_back(check(now), version)
        # Pinned meanwhile, so that no request meets some stages rolled back and others not.
        return then(releases.pin(after, version) if policy.stages else after)

    unpins = bool(policy.stages) and not policy.registry.release().pinned
    after = _lead(policy, version, step, why) if tries_first else decide(policy, step, why)
    try:
        for name, its_version in stage_versions(policy, version).items():
            own = policy.stages[name].registry.release()
            if {own.version, own.head} != {its_version}:
                its_why = Decision(why.action, why.by, own.head, f"with the workflow {policy.name}")
                roll_back_to(policy.stages[name], its_version, its_why, tries_first=tries_first)
    finally:
        if unpins:
            _compose(policy)
            after = decide(policy, lambda now: releases.resume(now, policy.config.own_release), None)
    return after


def pause(policy: Policy, why: Decision | None = None) -> Json:
    why = why or Decision("paused", "admin")
    for stage in policy.stages.values():
        pause(stage, replace(why, version=None, evidence={}))
    after = decide(policy, lambda now: releases.with_pause(now, True), why)
    return _describe(policy, after, list(map(asdict, policy.replicas.live())))


def resume(policy: Policy) -> Json:
    for stage in policy.stages.values():
        resume(stage)
    decide(policy, releases.unhalt, None)
    return _unpin(policy, Decision("resumed", "admin"))


def decide(policy: Policy, step: Step, why: Decision | None) -> Release:
    """Unlike `release`, this neither tries a version first nor waits for the replicas."""
    after = policy.registry.decide(_audited(policy, step, why))
    _log(policy, why)
    return after


def release(policy: Policy, version: int, step: Step, why: Decision | None) -> Json:
    after = _lead(policy, version, step, why)
    return _describe(policy, after, _wait_for_replicas(policy, after.version))


def wait_for_release(policy: Policy) -> None:
    """Until every replica serves what is released, after a decision that was taken elsewhere."""
    policy.follower.sync()
    _wait_for_replicas(policy, policy.registry.release().version)


def stage_versions(policy: Policy, version: int) -> dict[str, int]:
    return workflows.stage_versions(policy.registry.manifest(version), policy.stages) if policy.stages else {}


def _lead(policy: Policy, version: int, step: Step, why: Decision | None) -> Release:
    after = policy.follower.lead(version, _audited(policy, step, why))
    _log(policy, why)
    return after


def _audited(policy: Policy, step: Step, why: Decision | None) -> Callable[[Release, Change], Release]:
    def transition(before: Release, change: Change) -> Release:
        after = step(before)
        if why:
            why.enter(change, policy.name, after.version)
        return after

    return transition


def _log(policy: Policy, why: Decision | None) -> None:
    if why:
        logger.info("%s", why.describe(policy.name))


def _describe(policy: Policy, now: Release, replicas: list[Json]) -> Json:
    state = {"version": now.version, "pinned": now.pinned, "paused": now.paused}
    return {"policy": policy.name, **state, "replicas": replicas}


def _unpin(policy: Policy, why: Decision | None = None) -> Json:
    def unpin(now: Release) -> Release:
        return releases.resume(now, policy.config.own_release)

    _compose(policy)
    return release(policy, unpin(policy.registry.release()).version, unpin, why)


def _roll_back_stage(policy: Policy, stage: str, to: int | None) -> Json:
    if stage not in policy.stages:
        known = f"its stages are {', '.join(policy.stages)}" if policy.stages else "it is no workflow"
        raise InvalidRequest(f"{policy.name} has no stage {stage!r:.80}: {known}", param="stage")
    before, own = policy.registry.release(), policy.stages[stage]
    if not policy.config.own_release.has_trials:
        rollback(own, to)
        _compose(policy)
        after = policy.registry.release()
        return reload(policy, after.head) if after.pinned else _unpin(policy)
    # The stages have run ahead of what the workflow serves, and their later versions have not earned traffic.
    served = stage_versions(policy, before.version)
    earlier = (stage_versions(policy, version)[stage] for version in reversed(before.history))
    to = next((version for version in earlier if version != served[stage]), 0) if to is None else to
    rollback(policy, before.version)
    rollback(own, to)
    _compose(policy)
    return promote(policy, policy.registry.release().head)


def _compose(policy: Policy) -> None:
    if isinstance(policy.config, WorkflowConfig):
        registries = {name: stage.registry for name, stage in policy.stages.items()}
        workflows.compose(policy.registry, policy.replicas, policy.config, registries)


def _wait_for_replicas(policy: Policy, version: int) -> list[Json]:
    started, released, fewest = time.monotonic(), {version}, math.inf
    while True:
        replicas = policy.replicas.live()
        # The trainer may have moved the fleet on already.
        released.add(releases.served(policy.registry.release()))
        behind = [replica for replica in replicas if replica.version not in released]
        if not behind:
            return list(map(asdict, replicas))
        if len(behind) < fewest:  # full weights roll through the fleet, which takes longer the larger it is
            started, fewest = time.monotonic(), len(behind)
        waited = time.monotonic() - started
        # A failure in a heartbeat may be from an earlier attempt, so it is given time to clear.
        all_failed = all(replica.failed_version in released for replica in behind)
        if waited > (2 * HEARTBEAT_SECONDS if all_failed else SWAP_SECONDS):
            reasons = "; ".join(f"{replica.id}: {replica.error or 'still loading'}" for replica in behind)
            raise Conflict(f"version {version} is released, but not served by {reasons}", code="swap_failed")
        time.sleep(0.02)
