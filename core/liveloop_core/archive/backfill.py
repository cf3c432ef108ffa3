"""Feedback that was settled before there was an archive, and that the log still has."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from liveloop_core.archive.examples import Example, weights_of
from liveloop_core.archive.pending import FOUND, Pending
from liveloop_core.archive.unbatched import unreviewed_weight
from liveloop_core.config import PolicyConfig
from liveloop_core.log.blocks import whole_records
from liveloop_core.log.fates import GREEDY, INVALID, OUTRUN, TRAINED
from liveloop_core.log.finality import is_graded
from liveloop_core.log.ids import CLOSED, number_of
from liveloop_core.log.records import records_in
from liveloop_core.log.revisions import Standing
from liveloop_core.log.slots import Feedback, weighted_sum
from liveloop_core.log.steps import holds_steps
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Cursor, Fields
from liveloop_core.redis.transaction import Change, read_hashes
from liveloop_proto.v1.record_pb2 import Record

_BACKFILLED = "backfilled"  # in the `archive` hash
_WEIGHTLESS = ("limited", INVALID)
_PAGE_BYTES = 4 << 20  # of whole records. The one that reaches it is a page's last


def backfill_pages(lease: Lease, config: PolicyConfig) -> Iterator[list[Pending]]:
    """Nothing, once a pass has come to its end. The lease is renewed on the way."""
    client = lease.client
    keys = lease.keys
    if not config.archive.retention or client.hexists(keys.archive, _BACKFILLED):
        return
    for page in Cursor(client, keys.records).pages():
        lease.renew()
        records = [record for _, fields in page for record in records_in(fields) if not holds_steps(record)]
        hashes = read_hashes(client, keys, [keys.inference(record.id) for record in records])
        examples = (
            _settled(record, index, fields, config)
            for record, fields in zip(records, hashes, strict=True)
            for index in range(len(record.outputs))
        )
        yield from _whole_pages(lease, (example for example in examples if example and example.has_feedback))
    lease.apply(Change(commands=[("HSET", keys.archive, _BACKFILLED, 1)]))


def _whole_pages(lease: Lease, examples: Iterable[Example]) -> Iterator[list[Pending]]:
    """A page of the stream is sized by its entries, and whole records can be far larger."""
    page = []
    size = 0
    for example in examples:
        for record in whole_records(lease.client, lease.keys, [example.record]):
            page.append(Pending(FOUND, replace(example, record=record)))
            size += record.ByteSize()
        if size >= _PAGE_BYTES:
            yield page
            lease.renew()
            page = []
            size = 0
    yield page


def _settled(record: Record, index: int, fields: Fields, config: PolicyConfig) -> Example | None:
    """None while it waits for its first batch, which will archive it."""
    standing = Standing.read(record.id, index, fields)
    fate = standing.fate or (TRAINED if standing.learned else None)
    told = Feedback.read(fields, index, config.rewards)
    if fate is None or told.discarded:
        return None
    reward = standing.word.reward
    if fate == GREEDY and told.values and is_graded(told, config.rewards):  # it was never closed with one
        reward = weighted_sum(told.values, config.rewards)
    weight = 0.0 if fate in _WEIGHTLESS else unreviewed_weight(record, config) if fate == OUTRUN else 1.0
    return Example(
        record=record,
        choice=index,
        reward=reward,
        correction=told.correction if standing.word.edit else None,
        corrected_by_teacher=bool(standing.word.edit) and told.corrected_by_teacher,
        feedback=told.text if standing.word.note else None,
        **weights_of(weight),
        fate=fate,
        trained_into=int(fields[b"into"]) if standing.learned and b"into" in fields else None,
        group=number_of(fields.get(b"unit", b"").decode().removeprefix(CLOSED) or record.id),
        # Its place among its episode's turns was not kept, so it stands alone, with the reward that it had.
        episode=number_of(f"{record.id}/{index}"),
    )
