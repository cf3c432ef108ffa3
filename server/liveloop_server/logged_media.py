"""A logged picture or video, as the admin API shows it."""

import json
from typing import Any

from liveloop_core.log.fates import GREEDY, NO_REWARD, WAITING
from liveloop_proto.v1.record_pb2 import DenoisingStep, Output, Record
from liveloop_server.explore.entries import Entries
from liveloop_server.policy import Policy

Json = dict[str, Any]


def describe_media(policy: Policy, record: Record, states: list[Json]) -> Json:
    last = (record, *record.workflow.stages)[-1].diffusion
    choices = [_choice(output) | state for output, state in zip(record.outputs, states, strict=True)]
    served = (stage for stage in record.workflow.stages if stage.instance in policy.stages)
    stages = [_stage(policy, stage, states) for stage in served]
    shown = {"prompt": last.prompt, "sampling": json.loads(last.settings), "choices": choices}
    return shown | {"stages": stages or None}


def _stage(workflow: Policy, record: Record, states: list[Json]) -> Json:
    """A stage's books have neither what the workflow dropped, nor what the stage took no chance on."""
    stage = workflow.stages[record.instance]
    own_states = stage.ledger.states(record.id, len(record.outputs), stage.config.rewards)
    # Nor have they an operator's review, or what has left the log.
    is_in_books = stage.ledger.states_of([record], stage.config.rewards) and not any(
        overall["review"] for overall in states
    )
    has_rows = any(overall["fate"] not in (WAITING, NO_REWARD) for overall in states)
    rows = Entries(stage).rows(record.id, record.created_ms) if has_rows and not is_in_books else {}
    choices = []
    for index, (output, overall) in enumerate(zip(record.outputs, states, strict=True)):
        own = rows.get(index) or own_states[index]
        fate = GREEDY if output.deterministic and output.delivered else own.fate
        fate = overall["fate"] if fate == WAITING else fate
        choices.append(_choice(output) | {"fate": fate, "trained_into": own.trained_into})
    return {
        "policy": record.instance,
        "policy_version": record.version,
        "sampling": json.loads(record.diffusion.settings),
        "choices": choices,
    }


def _choice(output: Output) -> Json:
    return {
        "logprobs": list(output.logprobs),
        "delivered": output.delivered,
        "finish_reason": output.finish_reason,
        "steps": list(map(_step, output.diffusion.steps)),
        "noise_levels": [level.transition.sigma for level in output.diffusion.finished.levels],
    }


def _step(step: DenoisingStep) -> Json:
    return {
        "index": step.index,
        "component": step.component,
        **{name: getattr(step.transition, name) for name in ("sigma", "next_sigma", "deviation")},
        "guidance": step.guidance if sum(call.rows for call in step.calls) > 1 else None,
    }
