"""Findings on the machinery and on what people have decided, the gravest first."""

from collections.abc import Callable, Iterator

from liveloop_core.config import DiffusionTrainConfig, UpdateConfig, WorkflowConfig
from liveloop_core.units import now_ms
from liveloop_server.monitoring.cures import slower_learning
from liveloop_server.monitoring.evidence import Evidence
from liveloop_server.monitoring.launch import setting

_LONGEST_RETRY_MS = 300_000  # a trainer that has reported no failure for so long is gone


def faults(evidence: Evidence) -> Iterator[str]:
    if evidence.log_trouble:
        reason = evidence.log_trouble.rstrip(".")
        yield (
            f"Records and rewards wait in the spool, as Redis refuses them: {reason}. "
            "They follow once it takes writes: if it is full, raise its maxmemory."
        )
    if evidence.cannot_learn:
        yield f"Its pipeline is served, but cannot be trained: {evidence.cannot_learn.rstrip('.')}."
    if evidence.trainer_is_running:
        yield from _of_stages(evidence, faults)
    yield from _no_trainer(evidence)
    yield from _refusals(evidence)
    if evidence.release.paused:
        yield f"Training is paused: {evidence.command('resume')} goes on."
    if evidence.audit and not evidence.audit["passed"]:
        error = evidence.audit["parity_error"]  # a report holds a non-finite number as None
        gap = "are not all finite" if error is None else f"differ by {error:.2g}"
        yield (
            f"The parity audit fails: logged and recomputed log-probabilities {gap}, "
            "so check that server and trainer run the same model."
        )
    if evidence.last_update and evidence.last_update["outcome"] == "rejected":
        yield (
            f"The last update was rejected: {evidence.last_update['reason']}. "
            f"If that repeats, set {slower_learning(evidence.config)}."
        )
    train = evidence.config.train
    if train.learning_rate == 0 and not evidence.stages:
        usual = setting("train.learning_rate", _usual_learning_rate(train))
        work = "reports" if evidence.learns_from_finished else "audits and reports"
        yield f"train.learning_rate is 0, so the trainer {work}, and changes nothing: to learn, set {usual}."


def held_back(evidence: Evidence) -> Iterator[str]:
    release = evidence.release
    if release.pinned:
        yield f"Serving is pinned to version {release.version}: {evidence.command('resume')} lifts the pin."
    if release.head != release.version and evidence.config.own_release.mode == "manual":
        promote = evidence.command("promote", release.head)
        yield f"Version {release.head} waits for {promote}, as release.mode is manual."
    yield from _of_stages(evidence, held_back)


def _usual_learning_rate(train: UpdateConfig) -> float:
    if isinstance(train, DiffusionTrainConfig):
        return DiffusionTrainConfig(algorithm=train.algorithm, lora_rank=train.lora_rank).learning_rate
    return float(type(train).model_fields["learning_rate"].default)


def _no_trainer(evidence: Evidence) -> Iterator[str]:
    update = evidence.last_update
    # A trainer that fails lets go of its lease between tries, so it would be taken for absent.
    if update and update["outcome"] == "failed":
        is_fresh = now_ms() - update["time_ms"] < _LONGEST_RETRY_MS
        if is_fresh or evidence.trainer_is_running:
            reason = update["reason"].replace("`liveloop rollback`", evidence.command("rollback"))
            yield f"The trainer's last try failed: {reason}. Mend that, and it goes on."
    if not evidence.trainer_is_running:
        yield f"No trainer is running for this policy, so records wait: {evidence.launch.how_to_train}."


def _refusals(evidence: Evidence) -> Iterator[str]:
    release = evidence.release
    wanted = (release.version, release.trial.candidate or -1, release.comparison.version or -1)
    for replica in evidence.replicas:
        if replica.failed_version in wanted:
            cure = "Check that it has the same model and store as the trainer"
            if replica.failed_version == release.version and release.history:
                cure += f", or go back with {evidence.command('rollback')}"
            yield f"Replica {replica.id} refused version {replica.failed_version}: {replica.error}. {cure}."


def _of_stages(evidence: Evidence, findings: Callable[[Evidence], Iterator[str]]) -> Iterator[str]:
    for name in evidence.config.trained_stages if isinstance(evidence.config, WorkflowConfig) else ():
        yield from (f"Stage {name}: {finding}" for finding in findings(evidence.stages[name]))
