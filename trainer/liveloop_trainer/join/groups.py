"""When a unit has all its members."""

from liveloop_core.config import RewardsConfig
from liveloop_core.log.finality import window_ms
from liveloop_core.redis.connection import entry_time_ms
from liveloop_proto.v1.ledger_pb2 import Header

MAX_MEMBERS = 1024  # records in one unit


def sealed_at(headers: list[Header], config: RewardsConfig) -> int:
    """The time from which a unit takes no new episode: at once, unless it is a group that is not full."""
    contexts = [header.context for header in headers]
    if not any(context.group_id for context in contexts) or len(headers) >= MAX_MEMBERS:
        return 0
    episodes = len({context.episode_id for context in contexts if context.episode_id})
    lone_choices = sum(len(header.drop_reasons) for header in headers if not header.context.episode_id)
    if 0 < max(context.group_size for context in contexts) <= episodes + lone_choices:
        return 0
    return min(entry_time_ms(header.entry) for header in headers) + window_ms(config)
