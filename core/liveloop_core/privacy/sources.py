"""How a version's lineage names what it was trained on."""

from typing import NamedTuple

from liveloop_core.log.ids import InferenceId
from liveloop_core.privacy.subjects import EPISODE, USER, Subject
from liveloop_proto.v1.record_pb2 import Record


class Source(NamedTuple):
    """A choice, or a segment of an episode. Users and episodes are digests."""

    id: str | None  # of a segment: its first step's, unless an earlier release began it
    choice: int
    user: str | None
    episode: str | None
    first_step: int | None = None
    steps: int | None = None  # that the segment spans
    user_alias: str | None = None
    is_replayed: bool = False  # from the archive: an earlier update has counted it


def source_of(record: Record, choice: int, policy: str) -> Source:
    """`policy` served it, which the record of a segment does not say."""
    context = record.context
    user, episode, alias = (
        Subject(kind, name).digest if name else None
        for kind, name in ((USER, context.user), (EPISODE, context.episode_id), (USER, context.user_alias))
    )
    source = Source(record.id, choice, user, episode, user_alias=alias)
    steps = len(record.outputs[choice].rewards)
    if InferenceId.parse(record.id) or not (steps and context.episode_id):
        return source
    # A segment's id ends in the attempt of its first step.
    nonce = bytes.fromhex(record.id.rpartition("/")[2])
    first = InferenceId(record.policy or policy, created_ms=record.created_ms, nonce=nonce, is_step=True)
    return source._replace(id=str(first) if record.created_ms else None, first_step=context.step, steps=steps)
