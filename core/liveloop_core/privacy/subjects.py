"""Whose data a deletion or a lineage is about."""

import hashlib
from typing import NamedTuple

from liveloop_proto.v1.record_pb2 import Context, Record

USER = "user"
EPISODE = "episode"


class Subject(NamedTuple):
    kind: str
    name: str

    @property
    def digest(self) -> str:
        """It stands for the name wherever that must outlive the data."""
        return hashlib.blake2b(f"{self.kind}:{self.name}".encode(), digest_size=8).hexdigest()


def subjects_of(record: Record) -> list[Subject]:
    """Those whose deletion takes a record of answers, or a segment, with it."""
    return subjects_in(record.context)


def subjects_in(context: Context) -> list[Subject]:
    named = (
        Subject(USER, context.user),
        Subject(USER, context.user_alias),
        Subject(EPISODE, context.episode_id),
    )
    return [subject for subject in named if subject.name]
