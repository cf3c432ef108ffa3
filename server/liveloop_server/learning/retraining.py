"""A deletion, after which no version that learned from its subject is served again."""

from liveloop_core.errors import Conflict, Unavailable
from liveloop_core.imports.jobs import Job, Jobs
from liveloop_core.privacy.subjects import EPISODE, USER, Subject
from liveloop_server.admin import Json
from liveloop_server.admin_requests import Retrain
from liveloop_server.learning.progress import describe
from liveloop_server.learning.starting import require_trainer
from liveloop_server.policy import Policy
from liveloop_server.privacy.deleting import delete
from liveloop_server.release import moving
from liveloop_server.service import Service


def retrain(service: Service, policy: Policy, asked: Retrain) -> Json:
    try:
        return _retrain(service, policy, asked)
    except OSError as error:
        raise Unavailable(f"the store fails, so send the deletion again: {error}") from None


def _retrain(service: Service, policy: Policy, asked: Retrain) -> Json:
    from liveloop_core.privacy.unlearning import Unlearning, withdraw_from_workflow  # and pyarrow

    subject = (
        Subject(USER, asked.user) if asked.user is not None else Subject(EPISODE, asked.episode_id or "")
    )
    trained = list(policy.stages.values()) or [policy]
    unlearnings = {own.name: Unlearning(own.client, own.registry, own.config, subject) for own in trained}
    plans = {name: unlearning.plan() for name, unlearning in unlearnings.items()}
    losses = [plan.describe_loss(name) for name, plan in plans.items() if plan.has_loss]
    if losses and not asked.accept_loss:
        advice = "Nothing was done. --accept-loss goes on all the same, and without --retrain it only deletes"
        raise Conflict(". ".join([*losses, advice]), code="would_lose")
    for own in trained:
        if plans[own.name].examples:
            require_trainer(own)

    reply = delete(service, policy, asked.user, asked.episode_id)
    for stage in policy.stages.values():  # or it would learn them again from its own traffic
        reply["deleted"] += delete(service, stage, asked.user, asked.episode_id)["deleted"]
    withdrawn: dict[str, list[int]] = {}
    jobs = {}
    for name, unlearning in unlearnings.items():
        withdrawn[name], jobs[name] = unlearning.rewind(plans[name])
    workflows = [own for own in service.policies.values() if own.stages.keys() & unlearnings.keys()]
    for workflow in workflows:
        stages = [stage.registry for stage in workflow.stages.values()]
        withdrawn[workflow.name] = withdraw_from_workflow(workflow.registry, workflow.config, stages)
    for own in (*trained, *workflows):
        moving.wait_for_release(own)
    return reply | {
        "withdrawn": [f"{name}@{version}" for name, versions in withdrawn.items() for version in versions],
        "catch_ups": [describe(own, jobs[own.name] or _under_way(own)) for own in trained],
    }


def _under_way(policy: Policy) -> Job:
    """That of an earlier call, which this one may be a repetition of."""
    queued = (job for job in Jobs(policy.client, policy.name).queued() if job.is_retraining)
    return next(queued, Job(id="", state="ended"))
