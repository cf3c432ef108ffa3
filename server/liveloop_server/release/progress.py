"""A trial, the holdback and the watch, as the status shows them. Every function blocks."""

import json

from liveloop_core.gates.canary.arms import HOLDBACK
from liveloop_core.gates.canary.experiment import read_tally, read_trial_tally
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.gates.canary.verdicts import describe_canary, describe_lift, seconds_to_verdict
from liveloop_core.gates.decline.watch import Watch, read_watch
from liveloop_core.versions.decisions import Json
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.policy import Policy


def describe_trial(policy: Policy, release: Release) -> Json | None:
    trial = release.trial
    config = policy.config.release.canary
    if not (trial.number and policy.config.own_release.has_trials):
        return None
    stored = read_trial_tally(policy.client, policy.name, trial)
    tally = stored or Tally.begin(trial.number, trial.canary_ms)
    return {
        "number": trial.number,
        "candidate": trial.candidate,
        "phase": "canary" if trial.share else "gates",
        "share": trial.share,
        "began_ms": trial.began_ms,
        "timeout_ms": trial.canary_ms + int(config.timeout * 1000) if trial.share else None,
        "gates": json.loads(trial.gates or "{}"),
        "min_units": config.min_units,
        "waiting": tally.waiting,
        "eta_seconds": seconds_to_verdict(tally, config),
        **describe_canary(tally, config),
    }


def describe_holdback(policy: Policy) -> Json | None:
    config = policy.config.release
    if not config.holdback.share:
        return None
    tally = read_tally(policy.client, policy.name, HOLDBACK) or Tally.begin(0, policy.started_ms)
    heading = {"share": config.holdback.share, "began_ms": tally.began_ms, "last_period": tally.before}
    return heading | describe_lift(tally, config.canary)


def describe_watch(policy: Policy, release: Release) -> Json:
    watch = read_watch(policy.client, policy.name) or Watch()
    comparison = watch.comparison
    # The stored watch learns of a rollback only later, and not at all under a pin.
    good = watch.good.version if watch.good and watch.good.version in (0, *release.good) else None
    compared = None
    if comparison and comparison.number == release.comparison.number:
        compared = {
            "version": comparison.version,
            "earned": comparison.earned,
            "began_ms": comparison.began_ms,
            "takes_turns": policy.sampler.holds_one_version,
        } | comparison.judge(watch.trend.window.is_crowded).describe()
    return {
        "rewards": watch.rewards,
        "trend": watch.trend.describe(),
        "good_version": good,
        "kept_versions": list(release.good),
        "comparison": compared,
        "last_rollback": watch.last_rollback,
        "rests_for": max(0, watch.rest_until - watch.rewards) if release.held else 0,
    }
