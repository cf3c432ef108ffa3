"""Comparing all that is served with the base model, period by period, while one lease is held. Blocks."""

from contextlib import suppress
from functools import partial

from liveloop_core.errors import BadVersion, NotFound
from liveloop_core.gates.canary.arms import CANARY, HOLDBACK, LIVE
from liveloop_core.gates.canary.experiment import Experiment, begin_experiment, read_tally
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.gates.canary.verdicts import describe_lift, judge_holdback
from liveloop_core.redis.lease import Lease
from liveloop_core.versions import release as releases
from liveloop_core.versions.decisions import Decision, Json
from liveloop_proto.v1.record_pb2 import Assignment
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.policy import Policy
from liveloop_server.release import moving


class Holdback:
    def __init__(self, policy: Policy, lease: Lease) -> None:
        self._policy = policy
        self._config = policy.config.release
        self._lease = lease
        tally = read_tally(policy.client, policy.name, HOLDBACK)
        if tally:
            self._open(tally)
        else:
            self._begin_period(None, ended_well=False)

    def step(self, release: Release) -> bool:
        """Says whether there is more to read at once."""
        if release.version < self._experiment.tally.number:  # the evidence is about what has been undone
            self._begin_period(self._experiment.tally.before, ended_well=False)
        experiment = self._experiment
        tally = experiment.tally
        tally.number = release.version
        self._lease.apply(experiment.look())
        verdict = judge_holdback(tally, self._config, experiment.seconds_counted)
        if verdict:
            lift = describe_lift(tally, self._config.canary)
            if verdict.action == "rollback" and release.version:
                self._decline(release, verdict.reason, lift)
            self._begin_period(lift | {"version": release.version}, ended_well=verdict.action == "pass")
        return experiment.is_behind

    def _decline(self, release: Release, reason: str, lift: Json) -> None:
        why = partial(Decision, by=HOLDBACK, version=release.version, reason=reason, evidence=lift)
        action = "report" if release.pinned else self._config.holdback.on_decline  # a pin is a person's word
        if action == "rollback":
            moving.roll_back_to(
                self._policy, self._refuge(release), why("rolled_back"), partial(_end, release)
            )
        elif action == "pause" and not release.paused:
            moving.pause(self._policy, why("paused"))
        else:
            moving.decide(self._policy, lambda now: now, why("declined"))

    def _refuge(self, release: Release) -> int:
        """The version that was vouched for, if it is older and can still be loaded."""
        if release.vouched < release.version:
            with suppress(BadVersion, NotFound), self._policy.versions.kept(release.vouched):
                return release.vouched
        return 0

    def _begin_period(self, before: Json | None, ended_well: bool) -> None:
        self._lease.require_held()  # since the release is written without its fence
        release = moving.decide(self._policy, lambda now: releases.begin_period(now, ended_well), None)
        tally = Tally.begin(release.version, self._policy.queries.now_ms())
        tally.before = before
        begin_experiment(self._lease, HOLDBACK, tally)
        self._open(tally)

    def _open(self, tally: Tally) -> None:
        policy = self._policy
        self._experiment = Experiment(policy.client, policy.name, HOLDBACK, policy.config, tally, _is_served)


def _end(declined: Release, now: Release) -> Release:
    """A version is gone back to once only, so that a decline that goes on ends at the base model."""
    if now.pinned or now.rewinds != declined.rewinds:
        raise moving.Overtaken("a person has acted first")
    return releases.without_vouching(now)


def _is_served(assignment: Assignment) -> bool | None:
    if assignment.arm_probability == 1:  # nothing was held back there and then, so it has no counterpart
        return None
    return {HOLDBACK: False, LIVE: True, CANARY: True}.get(assignment.arm)
