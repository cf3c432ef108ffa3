"""Keeping those who were deleted from coming back in an old log, or from another policy."""

from collections.abc import Sequence

from liveloop_core.archive.examples import Example
from liveloop_core.log.ids import InferenceId
from liveloop_core.privacy.subjects import subjects_of
from liveloop_core.privacy.tombstones import ever_deleted
from liveloop_core.redis.connection import Redis


def without_deleted(client: Redis, instance: str, rows: Sequence[Example]) -> list[Example]:
    """A deletion counts whether it was sent to this policy, or to the one that served the row."""
    digests = list({subject.digest for row in rows for subject in subjects_of(row.record)})
    names = {instance, *(row.record.policy for row in rows)}
    deletions = {name: ever_deleted(client, name, digests) for name in names}

    def is_deleted(row: Example) -> bool:
        # A row of a table has no time of its own. Its id says 0, which is before any deletion.
        parsed = InferenceId.parse(row.record.id)
        asked_ms = parsed.created_ms if parsed else row.record.created_ms
        return any(
            asked_ms <= deletions[name].get(subject.digest, -1)
            for name in (instance, row.record.policy)
            for subject in subjects_of(row.record)
        )

    return [row for row in rows if not is_deleted(row)]
