"""How a control policy's episodes have gone. The join alone writes this."""

import math
from collections.abc import Sequence
from statistics import fmean

from liveloop_core.formats import decode, encode
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import EpisodeReturns

RECENT_EPISODES = 100


def enter_returns(client: Redis, change: Change, keys: Keys, returns: Sequence[float]) -> None:
    returns = list(filter(math.isfinite, returns))
    if returns:
        kept = decode(EpisodeReturns, client.get(keys.returns) or b"")
        kept.finished += len(returns)
        kept.total += sum(returns)
        kept.recent[:] = [*kept.recent, *returns][-RECENT_EPISODES:]
        change.add("SET", keys.returns, encode(kept))


def describe_returns(client: Redis, keys: Keys) -> dict[str, float | None]:
    kept = decode(EpisodeReturns, client.get(keys.returns) or b"")
    recent = fmean(kept.recent) if kept.recent else None
    return {"finished": kept.finished, "total_return": kept.total, "recent_mean_return": recent}
