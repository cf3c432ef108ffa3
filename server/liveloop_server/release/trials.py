"""Taking a candidate through the gates and the canary, for as long as one lease is held. Blocks."""

import asyncio
import json
import logging
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

from liveloop_core.errors import BadVersion, NotFound
from liveloop_core.gates.canary.arms import CANARY
from liveloop_core.gates.canary.experiment import Experiment, begin_experiment, read_trial_tally
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.gates.canary.verdicts import as_finding, judge_canary
from liveloop_core.gates.off_policy import judge_off_policy
from liveloop_core.redis.lease import Lease
from liveloop_core.units import now_ms
from liveloop_core.versions import release as releases
from liveloop_core.versions.decisions import Decision, Finding
from liveloop_proto.v1.record_pb2 import Assignment
from liveloop_proto.v1.version_pb2 import Release, Trial
from liveloop_server.gates.evaluation import Evaluation
from liveloop_server.policy import Policy
from liveloop_server.release import moving

logger = logging.getLogger(__name__)

REFUSAL_MS = 30_000  # a candidate that cannot be loaded is given this long, as the fault may be the store's


class Trials:
    def __init__(
        self,
        policy: Policy,
        lease: Lease,
        evaluation: Evaluation | None,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._policy = policy
        self._config = policy.config.own_release
        self._lease = lease
        self._evaluation = evaluation
        self._loop = loop
        self._number = 0
        self._holds = ExitStack()
        self._evaluating: Future[Finding] | None = None
        self._experiment: Experiment | None = None
        self._refused_ms: int | None = None  # since when a version has been failing to load

    def step(self, release: Release) -> bool:
        """Says whether there is more to read at once."""
        if release.trial.number != self._number:
            self.close()
            self._number = release.trial.number
        if release.trial.share:
            return self._watch_canary(release)
        if release.trial.number:
            self._pass_gates(release)
        return False

    def close(self) -> None:
        self._holds.close()
        self._evaluating = self._experiment = self._refused_ms = None

    def _pass_gates(self, release: Release) -> None:
        trial = release.trial
        config = self._config
        passed = json.loads(trial.gates or "{}")
        if config.off_policy and "off_policy" not in passed:
            finding = judge_off_policy(self._policy.client, self._policy.name, trial, config.off_policy)
            self._conclude_gate(release, "off_policy", finding)
        elif self._evaluation and "evaluation" not in passed:
            self._conclude_gate(release, "evaluation", self._evaluate(self._evaluation, release))
        elif config.mode == "canary":
            share = config.canary.share
            began_ms = self._policy.queries.now_ms()
            why = Decision("canary_started", "canary", trial.candidate, f"on {share * 100:g}% of the traffic")
            self._decide(trial, lambda now: releases.begin_canary(now, share, began_ms), why)
        elif config.mode == "auto":
            self._act(release, "gates", Finding("pass", "it has passed the gates"))
        else:
            reason = "it has passed the gates, and waits for a person to promote it"
            self._decide(trial, releases.skip, Decision("trial_ended", "gates", trial.candidate, reason))

    def _evaluate(self, evaluation: Evaluation, release: Release) -> Finding | None:
        versions = release.trial.candidate, release.version
        if not self._evaluating:
            for version in versions:
                try:
                    self._holds.enter_context(self._policy.versions.kept(version))
                except (BadVersion, NotFound) as error:
                    # The trainer could not go back to a live version that is damaged.
                    finding = Finding("skip" if version == release.version else "rollback", str(error))
                    return finding if self._is_overdue(is_refused=True) else None
            self._evaluating = asyncio.run_coroutine_threadsafe(evaluation.judge(*versions), self._loop)
            self._holds.callback(self._evaluating.cancel)
        if not self._evaluating.done():
            return None
        failure = self._evaluating.exception()
        if failure:
            logger.error("the evaluation of %s@%d failed", self._policy.name, versions[0], exc_info=failure)
            return Finding(
                "skip", f"its evaluation failed with {type(failure).__name__}: see the server's log"
            )
        return self._evaluating.result()

    def _conclude_gate(self, release: Release, gate: str, finding: Finding | None) -> None:
        if finding and finding.action == "pass":
            why = Decision("gate_passed", gate, release.trial.candidate, finding.reason, finding.evidence)
            self._decide(release.trial, lambda now: releases.pass_gate(now, gate, finding), why)
        elif finding:
            self._act(release, gate, finding)

    def _watch_canary(self, release: Release) -> bool:
        trial = release.trial
        config = self._config.canary
        experiment = self._experiment = self._experiment or self._open_experiment(trial)
        self._lease.apply(experiment.look())
        # A time-out waits until the log has been read that far, as the evidence may be there.
        verdict = judge_canary(experiment.tally, config, experiment.seconds_read)
        if verdict:
            self._act(release, "canary", as_finding(verdict, experiment.tally, config))
        else:
            refusal = self._refusal(trial)
            if self._is_overdue(is_refused=bool(refusal)):
                self._act(release, "canary", Finding("rollback", refusal))
        return experiment.is_behind

    def _open_experiment(self, trial: Trial) -> Experiment:
        def sort(assignment: Assignment) -> bool | None:
            return assignment.arm == CANARY if assignment.trial == trial.number else None

        policy = self._policy
        tally = read_trial_tally(policy.client, policy.name, trial)
        if not tally:
            tally = Tally.begin(trial.number, trial.canary_ms)
            begin_experiment(self._lease, CANARY, tally)
        return Experiment(policy.client, policy.name, CANARY, policy.config, tally, sort)

    def _is_overdue(self, is_refused: bool) -> bool:
        self._refused_ms = (self._refused_ms or now_ms()) if is_refused else None
        return self._refused_ms is not None and now_ms() - self._refused_ms >= REFUSAL_MS

    def _refusal(self, trial: Trial) -> str:
        replicas = self._policy.replicas.live()
        is_refused = replicas and all(replica.failed_version == trial.candidate for replica in replicas)
        return str(replicas[0].error) if is_refused else ""

    def _act(self, release: Release, by: str, finding: Finding) -> None:
        trial = release.trial
        why = partial(
            Decision, by=by, version=trial.candidate, reason=finding.reason, evidence=finding.evidence
        )
        if finding.action == "pass":
            self._decide(
                trial, lambda now: releases.promote(now, trial.candidate, self._config), why("promoted")
            )
        elif finding.action == "skip" or self._config.mode == "manual":
            self._decide(trial, releases.skip, why("skipped"))
        else:
            moving.roll_back_to(self._policy, release.version, why("rolled_back"), partial(_require, trial))

    def _decide(self, trial: Trial, step: moving.Step, why: Decision | None) -> None:
        moving.decide(self._policy, lambda now: step(_require(trial, now)), why)


def _require(trial: Trial, release: Release) -> Release:
    if release.trial != trial:
        raise moving.Overtaken(f"the trial of version {trial.candidate} has moved on")
    return release
