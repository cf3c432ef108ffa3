"""Groups that wait for extra samples of their prompt, each until a deadline."""

from liveloop_core.log.ledger import UNIT
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import salvage
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import Header

_GROUPS_PER_LOOK = 128


def wait_for_extras(change: Change, lease: Lease, inference_id: str, until_ms: int) -> None:
    change.add("ZADD", lease.keys.unfilled, until_ms, inference_id)


def stop_waiting_for_extras(lease: Lease, now_ms: int) -> list[Change]:
    """For each of the next few groups that are overdue, what lets it close with the answers that it has."""
    client = lease.client
    keys = lease.keys
    changes = []
    for member in client.zrangebyscore(keys.unfilled, "-inf", now_ms, 0, _GROUPS_PER_LOOK):
        inference_id = member.decode()
        entry, unit = client.hmget(keys.inference(inference_id), "entry", "unit")
        if entry and not unit:
            continue  # the graders were quicker than the join
        change = Change()
        change.add("ZREM", keys.unfilled, member)
        if unit:
            _shrink_group(change, lease, unit.decode(), inference_id, now_ms)
        changes.append(change)
    return changes


def _shrink_group(change: Change, lease: Lease, unit: str, inference_id: str, now_ms: int) -> None:
    """To the choices of the request that was served, so that it counts as full."""
    stored = lease.client.hget(lease.keys.unit(unit), inference_id)
    if not stored:
        return
    header = salvage(Header, stored)
    if header.entry:
        header.context.group_size = len(header.drop_reasons)
        change.add("HSET", lease.keys.unit(unit), inference_id, header.SerializeToString())
    change.add("ZADD", lease.keys.due, "LT", now_ms, UNIT + unit)
