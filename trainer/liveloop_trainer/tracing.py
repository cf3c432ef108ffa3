"""An update's span, and one in the trace of each inference that it took. They link to each other."""

import time
from typing import TYPE_CHECKING, Any

from liveloop_core.log.fates import TRAINED
from liveloop_core.log.ids import InferenceId
from liveloop_core.tracing.switch import active_spans
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.batching.batches import Batch

if TYPE_CHECKING:
    from opentelemetry.trace import Span

MAX_TRACED = 1024  # answers of one update: half of what the exporter's queue holds by default
_FIGURES = ("outcome", "parent", "samples", "reward_mean", "kl", "entropy")


def trace_update(policy: str, batch: Batch, fates: list[str], report: dict[str, Any]) -> None:
    """Once it is committed."""
    spans = active_spans()
    if not spans:
        return
    began_ns = time.time_ns() - int(report["seconds"] * 1e9)
    version = report["version"]
    attributes = {f"liveloop.update.{name}": report.get(name) for name in _FIGURES}
    attributes |= {"liveloop.policy": policy, "liveloop.version": version}
    update = spans.start(f"update {policy}", attributes, began_ns)

    answers: list[Span] = []
    for sample, fate in zip(batch.samples, fates, strict=True):
        if len(answers) == MAX_TRACED:
            break
        record = sample.answer.record
        if not _was_requested(record):
            continue
        root = spans.root_of(record.id)
        if not root.trace_flags.sampled:
            continue
        own = {
            "liveloop.policy": policy,
            "liveloop.inference.id": record.id,
            "liveloop.choice": sample.answer.index,
            "liveloop.fate": fate,
            "liveloop.reward.value": sample.reward,
            "liveloop.trained_into": version if fate == TRAINED else None,
        }
        answers.append(spans.start(f"train {policy}", own, began_ns, parent=root))
    spans.end(update, answers)


def _was_requested(record: Record) -> bool:
    """Extra samples, imported rows and segments of episodes have no request of their own, and so no trace."""
    inference = InferenceId.parse(record.id)
    return bool(inference and inference.captured) and record.assignment.arm != "extra"
