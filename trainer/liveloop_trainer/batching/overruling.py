"""Feedback in the queue that an operator's review has replaced, and which is therefore not trained on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from liveloop_core.archive.reviews import WITHDRAWN, Reviews
from liveloop_core.log.fates import DISCARDED, OVERRULED
from liveloop_core.log.ids import Key
from liveloop_core.log.revisions import teaches_alone
from liveloop_core.redis.lease import Lease
from liveloop_proto.v1.ledger_pb2 import ReadyChoice
from liveloop_proto.v1.record_pb2 import Record

_FIELDS = {
    "reward": ("reward", "learned_reward", "step_reward"),
    "correction": ("correction", "corrected_by_teacher"),
    "feedback": ("feedback",),
}


def overruled_among(
    lease: Lease, choices: Sequence[ReadyChoice], records: Mapping[str, Record]
) -> dict[Key, list[str]]:
    """A stage looks in the log of the workflow that served the answer."""
    by_log: dict[str, list[Key]] = defaultdict(list)
    for choice in choices:
        record = records.get(choice.inference_id)
        by_log[(record and record.policy) or lease.instance].append((choice.inference_id, choice.index))
    found: dict[Key, list[str]] = {}
    for name, keys in by_log.items():
        found |= Reviews(lease.client, name).overruled(keys)
    return found


def overrule(choice: ReadyChoice, kinds: Sequence[str]) -> str | None:
    """Takes those kinds of feedback out of it. Returns its fate if that leaves it nothing to teach."""
    if WITHDRAWN in kinds:
        return DISCARDED
    for name in (name for kind in kinds for name in _FIELDS[kind]):
        choice.ClearField(name)
    has_reward = choice.HasField("reward") or choice.HasField("learned_reward")
    return OVERRULED if kinds and not (has_reward or teaches_alone(choice)) else None
