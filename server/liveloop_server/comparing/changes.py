"""Which recent answers changed most between two versions. It logs nothing, and gives way to requests."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Protocol, cast

from liveloop_core.log.comparisons import is_comparison
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.admin import Json
from liveloop_server.comparing.holding import holding, versions_of
from liveloop_server.comparing.requests import Changes
from liveloop_server.language.policy import LanguagePolicy
from liveloop_server.policy import Policy
from liveloop_server.service import Service

if TYPE_CHECKING:
    from liveloop_server.media.policy import MediaPolicy

_MAX_ENTRIES_READ = 200
_MAX_BYTES_READ = 16 << 20


class Measure(Protocol):
    """How one family tells what has changed."""

    name: str
    most: int  # answers that are measured
    seconds: float  # after which those that are done have to do

    def subject(self, record: Record) -> object | None:
        """Equal for records that ask the same. None for one that cannot be measured."""

    async def of(self, record: Record, versions: tuple[int, int]) -> Json:
        """Its `prompt`, `answer`, `change` and `gain`."""


async def changes(service: Service, policy: Policy, asked: Changes) -> Json:
    versions = versions_of(policy, asked)
    measure = _measure_for(policy)
    await asyncio.wrap_future(service.outbox.send([]))  # so that a caller's own requests count
    records = await asyncio.to_thread(list, islice(_newest(policy, measure.subject), measure.most))
    found: list[Json] = []
    async with holding(policy, versions):
        with suppress(TimeoutError):
            async with asyncio.timeout(measure.seconds):
                for record in records:
                    found.append({"id": record.id} | await measure.of(record, versions))
    return {
        "policy": policy.name,
        "a": versions[0],
        "b": versions[1],
        "measure": measure.name,
        "measured": len(found),
        "cut_short": len(found) < len(records),
        "inferences": sorted(found, key=lambda own: -own["change"]),
    }


def _measure_for(policy: Policy) -> Measure:
    # Either is slow to import, and a server may need only the other.
    if isinstance(policy, LanguagePolicy):
        from liveloop_server.comparing.logprob_change import LogprobChange

        return LogprobChange(policy)
    from liveloop_server.comparing.pixel_change import PixelChange

    return PixelChange(cast("MediaPolicy", policy))


def _newest(policy: Policy, subject_of: Callable[[Record], object | None]) -> Iterator[Record]:
    """Answers that users got, one for each prompt. Blocks."""
    queries = policy.queries
    entries = islice(chain.from_iterable(queries.newest_pages()), _MAX_ENTRIES_READ)
    stored = (record for _, records in entries for record in reversed(records) if _was_served(record))
    seen: set[object] = {None}
    size = 0
    for own in stored:
        for record in chain.from_iterable(queries.whole([own])):
            size += record.ByteSize()
            subject = subject_of(record)
            if subject not in seen and not queries.tombstones([record]).cover(record):
                seen.add(subject)
                yield record
        if size > _MAX_BYTES_READ:
            return


def _was_served(record: Record) -> bool:
    is_traffic = not is_comparison(record) and record.assignment.arm != "extra"
    return is_traffic and any(output.delivered for output in record.outputs[:1])
