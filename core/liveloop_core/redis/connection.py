"""Connecting to Redis or Valkey: one server, the primary that Sentinels name, or a Cluster."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import redis

from liveloop_core.redis.keys import Keys
from liveloop_core.redis.primaries import ClusterPrimaries, SentinelPrimaries
from liveloop_core.redis.routing import RoutedRedis
from liveloop_core.redis.url import parse_redis_url, without_password

__all__ = [
    "Redis",
    "connect",
    "entry_position",
    "entry_time_ms",
    "server_time_ms",
    "unsafe_settings",
    "without_password",
]

# redis-py types each reply as "a value or an awaitable", which no caller can use without a cast.
Redis = Any


def connect(url: str) -> Redis:
    """A client that never repeats a command by itself: a repeated XADD is a second entry.

    It connects when first used, and its `wait_replicas` is the URL's.
    """
    parsed = parse_redis_url(url)
    client: Redis
    if parsed.topology == "standalone":
        client = redis.Redis.from_pool(parsed.pool())
    else:
        client = RoutedRedis(
            (ClusterPrimaries if parsed.topology == "cluster" else SentinelPrimaries)(parsed)
        )
    client.wait_replicas = parsed.wait_replicas
    return client


def unsafe_settings(client: Redis) -> list[str]:
    """Those of every primary."""
    if not isinstance(client, RoutedRedis):
        return [f"Redis {risk}" for risk in _risks(client, client.wait_replicas, is_routed=False)]
    return [
        f"Redis at {host}:{port} {risk}"
        for (host, port), primary in client.primaries.all().items()
        for risk in _risks(primary, client.wait_replicas, is_routed=True)
    ]


def _risks(server: Redis, wait_replicas: int, is_routed: bool) -> Iterator[str]:
    """From INFO where it tells, since hosted servers often forbid CONFIG."""
    try:
        info = server.info()
    except redis.RedisError as error:
        yield f"does not tell its settings, so they are not checked: {error}"
        return
    mode = info.get("server_mode") or info.get("redis_mode")
    if mode in ("cluster", "sentinel") and not is_routed:
        yield f"runs in {mode} mode: give a redis+{mode}:// URL"
    if info.get("role") == "slave":
        yield "is a replica, and takes no writes"
    if int(str(version := info.get("redis_version", 7)).partition(".")[0]) < 7:
        yield f"is version {version}, which cannot run the log's scripts: use 7.0 or later"
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        yield f"has maxmemory-policy {policy}, and may evict the log: set noeviction"
    if info.get("maxmemory") == 0:
        yield "has no maxmemory, so a backlog can get it killed, where with one it would be spooled"
    if not info.get("aof_enabled", 1):
        yield "has appendonly off, so its crash loses accepted rewards"
    elif (sync := _setting(server, "appendfsync")) not in ("always", None):
        yield f"has appendfsync {sync}, so a power cut loses the last accepted rewards: set always"
    replicas = info.get("connected_slaves", wait_replicas)
    if replicas < wait_replicas:
        yield f"has {replicas} replicas and wait_replicas is {wait_replicas}, so rewards are only spooled"
    elif replicas and not wait_replicas:
        yield "has replicas, and a fail-over loses the last accepted rewards: add wait_replicas=1 to the URL"


def _setting(server: Redis, name: str) -> str | None:
    with suppress(redis.RedisError):
        value: str | None = server.config_get(name).get(name)
        return value
    return None


def server_time_ms(client: Redis, keys: Keys | None = None) -> int:
    """Redis's clock, which also stamps stream entries, so that the join is immune to skew between hosts.

    In a Cluster it is that of the primary of `keys`, or else of the keys that this thread used last.
    """
    if keys and isinstance(client, RoutedRedis):
        client.turn_to(keys.prefix)
    seconds, microseconds = client.time()
    return int(seconds * 1000 + microseconds // 1000)


def entry_time_ms(entry_id: str) -> int:
    return int(entry_id.partition("-")[0])


def entry_position(entry_id: str) -> tuple[int, int]:
    """What orders the entries of a stream."""
    logged_ms, sequence = entry_id.split("-")
    return int(logged_ms), int(sequence)
