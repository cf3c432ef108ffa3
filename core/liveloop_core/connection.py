"""Connecting to Redis or Valkey."""

import re
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from liveloop_core.errors import ConfigError

# redis-py types each reply as "a value or an awaitable", which no caller can use without a cast.
Redis = Any

SOCKET_TIMEOUT = 3.0


def connect(url: str) -> Redis:
    """A client that never repeats a command by itself: a repeated XADD is a second entry."""
    try:
        pool = redis.BlockingConnectionPool.from_url(
            url,
            max_connections=256,
            timeout=SOCKET_TIMEOUT,
            socket_timeout=SOCKET_TIMEOUT,
            socket_connect_timeout=SOCKET_TIMEOUT,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )
    except ValueError as error:
        raise ConfigError(f"{without_password(url)!r} is not a Redis URL: {error}") from None
    return redis.Redis.from_pool(pool)


def unsafe_settings(client: Redis) -> list[str]:
    """From INFO, since hosted servers often forbid CONFIG."""
    info, risks = client.info(), []
    if not info.get("aof_enabled", 1):
        risks.append("Redis has appendonly off, so its crash loses accepted rewards")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        risks.append(f"Redis has maxmemory-policy {policy}, and may evict the log: set noeviction")
    return risks


def without_password(url: str) -> str:
    return re.sub(r"(?<=//).*@|\?.*", "", url)


def server_time_ms(client: Redis) -> int:
    """Redis's clock, which also stamps stream entries, so that the join is immune to skew between hosts."""
    seconds, microseconds = client.time()
    return int(seconds * 1000 + microseconds // 1000)


def entry_time_ms(entry_id: str) -> int:
    return int(entry_id.partition("-")[0])


def entry_position(entry_id: str) -> tuple[int, int]:
    """What orders the entries of a stream."""
    logged_ms, sequence = entry_id.split("-")
    return int(logged_ms), int(sequence)
