"""A trial and the holdback, as the status shows them. Every function blocks."""

import json

from liveloop_core.gates.canary.arms import HOLDBACK
from liveloop_core.gates.canary.experiment import read_tally, read_trial_tally
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.gates.canary.verdicts import describe_canary, describe_lift, seconds_to_verdict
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
