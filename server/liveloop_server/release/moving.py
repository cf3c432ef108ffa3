"""Moving the fleet to another version, and entering that in the audit log. Every function blocks."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

from liveloop_core.config import WorkflowConfig
from liveloop_core.errors import BadVersion, Conflict, InvalidRequest, NotFound
from liveloop_core.redis.transaction import Change
from liveloop_core.versions import release as releases
from liveloop_core.versions import workflows
from liveloop_core.versions.decisions import Decision, Json, enter_ended_trial
from liveloop_core.versions.registry import Transition
from liveloop_core.versions.replicas import HEARTBEAT_SECONDS
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.policy import Policy
from liveloop_server.release.conditions import UNCONDITIONAL, Conditions

logger = logging.getLogger(__name__)

SWAP_SECONDS = 120.0

Step = Callable[[Release], Release]
# An entry for the audit log, or what makes one from the release that the step is applied to.
Why = Decision | Callable[[Release], Decision] | None


class Overtaken(Conflict):
    """A person, or another replica, has decided first."""


def reload(policy: Policy, version: int, conditions: Conditions = UNCONDITIONAL) -> Json:
    """A workflow pins its stages too, which keeps their weights from being collected."""
    why = Decision("pinned", "admin", version)
    reply = release(policy, version, lambda now: releases.pin(conditions.require(now, version), version), why)
    for name, its_version in stage_versions(policy, version).items():
        reload(policy.stages[name], its_version)
    return reply


def promote(policy: Policy, version: int | None = None, conditions: Conditions = UNCONDITIONAL) -> Json:
    if version is None and policy.stages and policy.config.release.mode == "manual":
        if conditions.are_given:
            message = "this promotes each stage in turn, and takes no condition: promote a stage by its name"
            raise InvalidRequest(message, param="version")
        for stage in policy.stages.values():
            if (own := stage.registry.release()).head != own.version:
                promote(stage)
        _compose(policy)
    before = policy.registry.release()
    chosen = (before.trial.candidate or before.head) if version is None else version
    conditions.require(before, chosen)  # the choice rests on this release too

    def step(now: Release) -> Release:
        conditions.require(now, chosen)
        return releases.promote(releases.without_comparison(now), chosen, policy.config.own_release)

    return release(policy, chosen, step, Decision("promoted", "admin", chosen))


def rollback(
    policy: Policy,
    to: int | None = None,
    stage: str | None = None,
    pin: bool = False,
    conditions: Conditions = UNCONDITIONAL,
) -> Json:
    if stage is not None:
        if pin or conditions.are_given:
            message = "with stage, a rollback takes no pin and no condition: name the stage as the policy"
            raise InvalidRequest(message, param="stage")
        return _roll_back_stage(policy, stage, to)
    version = to
    if version is None:
        before = policy.registry.release()
        # First, so that a repeated call hears what has changed, and not that nothing is left to undo.
        conditions.require(before, before.history[-1] if before.history else before.version)
        version = releases.previous(before)

    def why(now: Release) -> Decision:
        undone = now.trial.candidate if version == now.version else now.version
        reason = f"serving was pinned to version {version} with it" if pin else ""
        return Decision("rolled_back", "admin", undone or None, reason)

    check = partial(conditions.require, target=version)
    after = roll_back_to(policy, version, why, check, tries_first=True, pins=pin)
    for own in policy.stages.values():
        _wait_for_replicas(own, own.registry.release().version)
    return _describe(policy, after, _wait_for_replicas(policy, after.version))


def roll_back_to(
    policy: Policy,
    version: int,
    why: Decision | Callable[[Release], Decision],
    check: Step = lambda now: now,
    *,
    then: Step = lambda now: now,
    tries_first: bool = False,
    pins: bool = False,
) -> Release:
    """It waits for no replica, as one that is broken must not keep a bad version on the others.

    `check` raises if the release is no longer the one that the decision is about.
    `then` changes the release further, in the same write.
    """
    before = Release()  # as the write that succeeded found it

    def step(now: Release) -> Release:
        before.CopyFrom(now)
        after = releases.roll_back(check(now), version)
        # A workflow is pinned meanwhile, so that no request meets some stages rolled back and others not.
        return then(releases.pin(after, version) if pins or policy.stages else after)

    after = _lead(policy, version, step, why) if tries_first else decide(policy, step, why)
    cause = why(before) if callable(why) else why
    try:
        for name, its_version in stage_versions(policy, version).items():
            stage = policy.stages[name]
            own = stage.registry.release()
            if {own.version, own.head} != {its_version}:
                its_why = Decision(cause.action, cause.by, own.head, f"with the workflow {policy.name}")
                roll_back_to(stage, its_version, its_why, tries_first=tries_first, pins=pins)
            elif pins:
                reload(stage, its_version)
    finally:
        if policy.stages and not (pins or before.pinned):
            _compose(policy)
            after = decide(policy, lambda now: releases.resume(now, policy.config.own_release), None)
    return after


def pause(policy: Policy, why: Decision | None = None) -> Json:
    why = why or Decision("paused", "admin")
    for stage in policy.stages.values():
        pause(stage, replace(why, version=None, evidence={}))
    after = decide(policy, lambda now: releases.with_pause(now, True), why)
    return _describe(policy, after, list(map(asdict, policy.replicas.live())))


def resume(policy: Policy, conditions: Conditions = UNCONDITIONAL) -> Json:
    config = policy.config.own_release
    why = Decision("resumed", "admin")

    def unhalt(now: Release) -> Release:
        return releases.unhalt(conditions.require(now, releases.resume(now, config).version))

    if not policy.stages:
        try:
            return _unpin(policy, why, unhalt)
        except (BadVersion, NotFound):
            decide(policy, unhalt, None)  # training may go on, though its newest version cannot be served
            raise
    # The pin goes last, so that no request meets some stages resumed and others not.
    seen = decide(policy, unhalt, None)
    for stage in policy.stages.values():
        resume(stage)
    same_pin = Conditions(if_pinned=seen.pinned, if_live=seen.version if seen.pinned else None)
    rest = same_pin if conditions.are_given else UNCONDITIONAL
    return _unpin(policy, why, partial(rest.require, target=seen.version))


def decide(policy: Policy, step: Step, why: Why) -> Release:
    """Unlike `release`, this neither tries a version first nor waits for the replicas."""
    return _write(policy, policy.registry.decide, step, why)


def release(policy: Policy, version: int, step: Step, why: Decision | None) -> Json:
    after = _lead(policy, version, step, why)
    return _describe(policy, after, _wait_for_replicas(policy, after.version))


def wait_for_release(policy: Policy) -> None:
    """Until every replica serves what is released, after a decision that was taken elsewhere."""
    policy.follower.sync()
    _wait_for_replicas(policy, policy.registry.release().version)


def stage_versions(policy: Policy, version: int) -> dict[str, int]:
    return workflows.stage_versions(policy.registry.manifest(version), policy.stages) if policy.stages else {}


def _lead(policy: Policy, version: int, step: Step, why: Why) -> Release:
    return _write(policy, partial(policy.follower.lead, version), step, why)


def _write(policy: Policy, apply: Callable[[Transition], Release], step: Step, why: Why) -> Release:
    """Applies the step, with its entries in the audit log."""
    entry: Decision | None = None

    def transition(before: Release, change: Change) -> Release:
        nonlocal entry
        after = step(before)
        entry = why(before) if callable(why) else why
        if entry:
            entry.enter(change, policy.name, after.version)
        enter_ended_trial(change, policy.name, before, after, entry)
        return after

    after = apply(transition)
    if entry:
        logger.info("%s", entry.describe(policy.name))
    return after


def _describe(policy: Policy, now: Release, replicas: list[Json]) -> Json:
    state = {"version": now.version, "pinned": now.pinned, "paused": now.paused}
    return {"policy": policy.name, **state, "replicas": replicas}


def _unpin(policy: Policy, why: Decision | None = None, first: Step = lambda now: now) -> Json:
    def unpin(now: Release) -> Release:
        return releases.resume(first(now), policy.config.own_release)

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
