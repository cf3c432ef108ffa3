"""A reward's span, in the trace of the inference that it is for."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from liveloop_core.log.addressing import addressed
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.verdicts import Verdict
from liveloop_core.tracing.switch import active_spans
from liveloop_proto.v1.ledger_pb2 import Reward

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from liveloop_core.tracing.spans import Spans


def start_reward_span(spans: "Spans", policy: str, reward: Reward, verdict: Verdict | None) -> "Span":
    """Only numbers and kinds go in. Even a reward's name is its sender's text."""
    values = [slot.value for slot in reward.slots if slot.HasField("value")]
    attributes = {
        "liveloop.policy": policy,
        "liveloop.inference.id": reward.inference_id,
        "liveloop.reward.kinds": sorted({slot.WhichOneof("feedback") or "none" for slot in reward.slots}),
        "liveloop.reward.value": values[0] if len(values) == 1 else None,
        "liveloop.reward.status": verdict.value if verdict else None,
    }
    parent = spans.root_of(reward.inference_id)
    return spans.start(f"reward {policy}", attributes, reward.received_us * 1000, parent=parent)


def trace_claims(found: Iterable[tuple[Reward, InferenceId]]) -> None:
    """Rewards that went by a request's name. Only the log knows which inference that was."""
    spans = active_spans()
    if not spans:
        return
    for reward, inference in found:
        fitted = addressed(reward.slots, inference)
        for own in fitted if isinstance(fitted, list) else []:
            own.received_us = reward.received_us
            spans.end(start_reward_span(spans, inference.policy, own, None))
