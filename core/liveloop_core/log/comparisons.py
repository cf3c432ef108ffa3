"""A comparison: one prompt, answered by two versions for an operator, and logged as two choices.

It is no traffic. It judges no version, no grader sees it, and its silence means nothing. Only a pick teaches:
1 for the better choice and 0 for the other, whatever the scale of the policy's own rewards.
"""

from liveloop_core.log.ids import InferenceId
from liveloop_proto.v1.record_pb2 import Record

COMPARED = "compared"  # its arm
PICK = "comparison:pick"  # the name of its reward


def is_comparison(record: Record) -> bool:
    return record.assignment.arm == COMPARED


def names_comparison(inference_id: str) -> bool:
    """The same, where only the id is at hand."""
    parsed = InferenceId.parse(inference_id)
    return parsed is not None and parsed.is_comparison
