"""What operators can see and do. Every function blocks."""

import json
import math
import re
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from google.protobuf.json_format import MessageToDict

from liveloop_core import release as releases
from liveloop_core.diagnosis import Evidence, diagnose
from liveloop_core.errors import Conflict, InvalidRequest, NotFound
from liveloop_core.grading import failed_count, graded_count, last_failures, ungraded_requests
from liveloop_core.ids import InferenceId
from liveloop_core.keys import Keys
from liveloop_core.ledger import TRAINED, ChoiceState
from liveloop_core.publishing import blobs_of
from liveloop_core.replicas import HEARTBEAT_SECONDS
from liveloop_core.returns import describe_returns
from liveloop_proto.v1.record_pb2 import EpisodeEnd, Output, Record, TokenSampling
from liveloop_proto.v1.version_pb2 import Manifest, Release
from liveloop_server.control.policy import ControlPolicy
from liveloop_server.logged_steps import look_up_step
from liveloop_server.policy import Policy
from liveloop_server.service import Service

Json = dict[str, Any]

MAX_VERSIONS_LISTED = 1000
MAX_EVENTS_LISTED, DEFAULT_EVENTS_LISTED = 1000, 100
SWAP_SECONDS = 120.0


def status(service: Service, name: str) -> Json:
    policy = service.find(name)
    service.outbox.send([]).result()  # so that a caller sees its own requests
    rewards = policy.config.rewards
    # Before the books, so that a request which moves on in between is counted twice, and not missed.
    ungraded = ungraded_requests(policy.client, policy.name) if rewards.graders else 0
    # The books first, so that the release and the reports hold whatever they count as trained.
    books, release, reports = policy.ledger.books(), policy.registry.release(), policy.ledger.reports()
    evidence = Evidence(
        config=policy.config,
        books=books,
        recent=policy.ledger.since_mark(books),
        release=release,
        replicas=policy.replicas.live(),
        trainer_is_running=policy.ledger.trainer_is_running(),
        last_update=reports.get("last_update"),
        audit=reports.get("audit"),
        log_trouble=service.outbox.trouble(),
        grader_failures=last_failures(rewards, reports),
        episodes=describe_returns(policy.client, Keys(policy.name))
        if isinstance(policy, ControlPolicy)
        else None,
    )
    serving = release.version if policy.versions.live is None else policy.versions.live
    return {
        "policy": policy.name,
        "version": serving,
        "components": _components(policy.registry.manifest(serving)),
        "released_version": release.version,
        "latest_version": release.latest,
        "pinned": release.pinned,
        "replicas": list(map(asdict, evidence.replicas)),
        "trainer_running": evidence.trainer_is_running,
        "inferences": {
            "logged": books.counts["logged"],
            "waiting": books.waiting,
            "trained": books.counts[TRAINED],
            "dropped": books.dropped,
        },
        "rewards": {kind: books.counts[f"rewards:{kind}"] for kind in ("accepted", "too_late", "orphan")},
        "graders": {
            reward: {
                "answers": books.counts[graded_count(reward)],
                "failures": books.counts[failed_count(reward)],
                "last_failure": evidence.grader_failures.get(reward),
            }
            for reward in rewards.graders
        },
        "backlog": {
            "ungraded_requests": ungraded,
            "ready": books.counts["ready"],
            "batch_size": policy.config.train.batch_size,
        },
        "episodes": evidence.episodes,
        "last_update": evidence.last_update or evidence.audit,
        "last_audit": evidence.audit,
        "diagnosis": diagnose(evidence),
    }


def versions(policy: Policy, limit: int = MAX_VERSIONS_LISTED, before: int | None = None) -> Json:
    stored = set(policy.registry.release().stored)
    return {
        "versions": [
            {
                "version": manifest.version,
                "parent": manifest.parent if manifest.HasField("parent") else None,
                "created_ms": manifest.created_ms,
                "components": _components(manifest),
                "bytes": _size(manifest),
                "stored": not manifest.version or manifest.version in stored,
                "report": json.loads(manifest.report or "null"),
            }
            for manifest in policy.registry.manifests(limit, before)
        ]
    }


def events(policy: Policy, limit: int = DEFAULT_EVENTS_LISTED, after: str | None = None) -> Json:
    if not 1 <= limit <= MAX_EVENTS_LISTED:
        raise InvalidRequest(f"limit must be from 1 to {MAX_EVENTS_LISTED}", param="limit")
    if after is not None and not re.fullmatch(r"[0-9]{1,19}(-[0-9]{1,19})?", after):
        raise InvalidRequest("after must be the id of an event, or 0 for the oldest", param="after")
    return {"events": policy.ledger.events(limit, after)}


def inference(service: Service, inference_id: str) -> Json:
    parsed = InferenceId.parse(inference_id)
    policy = service.policies.get(parsed.policy) if parsed else None
    service.outbox.send([]).result()
    if parsed and isinstance(policy, ControlPolicy):
        if step := look_up_step(policy, parsed):
            return step
    elif policy and (found := policy.ledger.look_up(inference_id, policy.config.rewards)):
        return _answers(*found)
    raise NotFound("no such inference: it was never logged, or is past its retention", param="id")


def _answers(record: Record, states: list[ChoiceState]) -> Json:
    context, options = record.context, record.language.options
    choices = [_choice(*pair, bool(options)) for pair in zip(record.outputs, states, strict=True)]
    ending = EpisodeEnd.Name(context.episode_end).removeprefix("EPISODE_END_").lower()
    return {
        "id": record.id,
        "policy": record.policy,
        "policy_version": record.version,
        "created_ms": record.created_ms,
        **{label: getattr(context, label) or None for label in ("episode_id", "group_id", "task", "user")},
        "episode_end": ending if context.episode_end else None,
        **{name: choices[0][name] for name in ("reward", "fate", "trained_into")},
        "prompt_token_ids": list(record.language.prompt_token_ids),
        "sampling": _sampling(record.language.sampling),
        "options": [{"token_ids": list(option.token_ids)} for option in options],
        "choices": choices,
    }


def reload(policy: Policy, version: int) -> Json:
    return _release(policy, version, lambda release: releases.pin(release, version))


def rollback(policy: Policy, to: int | None = None) -> Json:
    version = releases.previous(policy.registry.release()) if to is None else to
    return _release(policy, version, lambda release: releases.roll_back(release, version))


def resume(policy: Policy) -> Json:
    def unpin(release: Release) -> Release:
        return releases.resume(release, policy.config.release)

    return _release(policy, unpin(policy.registry.release()).version, unpin)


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


def _components(manifest: Manifest) -> dict[str, int]:
    return {name: component.version for name, component in manifest.components.items()}


def _size(manifest: Manifest) -> int:
    """What a replica that holds the parent has to fetch."""
    changed = (part for part in manifest.components.values() if part.version == manifest.version)
    return sum(blob.size for part in changed for blob in blobs_of(part)[-1:])


def _sampling(settings: TokenSampling) -> Json:
    fields = MessageToDict(
        settings, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return fields | {"seed": settings.seed if settings.HasField("seed") else None}


def _choice(output: Output, state: ChoiceState, has_options: bool) -> Json:
    return {
        "token_ids": list(output.language.token_ids),
        "logprobs": list(output.logprobs),
        "delivered": output.delivered,
        "finish_reason": output.finish_reason,
        "versions": [{"start": span.start, "version": span.version} for span in output.spans],
        "value": output.values[0] if output.values and math.isfinite(output.values[0]) else None,
        "option": output.language.option if has_options and output.logprobs else None,
        "distribution": [
            {"option": option, "logprob": logprob}
            for logged in (output.alternatives if has_options else ())
            for option, logprob in zip(logged.ids, logged.logprobs, strict=True)
        ],
        **asdict(state),
    }
