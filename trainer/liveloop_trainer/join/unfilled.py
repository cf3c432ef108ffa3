"""Groups whose extra samples have not come in time, and that close with the answers they have."""

from liveloop_core.log.ledger import UNIT
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import salvage
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import Header

_GROUPS_PER_LOOK = 128


def stop_waiting_for_extras(lease: Lease, now_ms: int) -> list[Change]:
    client, keys, changes = lease.client, lease.keys, []
    for member in client.zrangebyscore(keys.unfilled, "-inf", now_ms, 0, _GROUPS_PER_LOOK):
        inference_id, change = member.decode(), Change()
        entry, unit = client.hmget(keys.inference(inference_id), "entry", "unit")
        if entry and not unit:
            continue  # the graders were quicker than the join
        change.add("ZREM", keys.unfilled, member)
        if unit and (stored := client.hget(keys.unit(unit.decode()), inference_id)):
            if (header := salvage(Header, stored)).entry:
                header.context.group_size = len(header.drop_reasons)
                change.add("HSET", keys.unit(unit.decode()), inference_id, header.SerializeToString())
            change.add("ZADD", keys.due, "LT", now_ms, UNIT + unit.decode())
        changes.append(change)
    return changes
