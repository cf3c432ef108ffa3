"""Connecting to Redis or Valkey: one server, the primary that Sentinels name, or a Cluster."""

from collections.abc import Iterator
from contextlib import suppress
from typing import cast

import redis

from liveloop_core.redis.commands import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.primaries import ClusterPrimaries, SentinelPrimaries
from liveloop_core.redis.routing import RoutedRedis
from liveloop_core.redis.url import parse_redis_url, without_password

__all__ = [
    "SKEW_MS",
    "Redis",
    "connect",
    "entry_position",
    "entry_time_ms",
    "require_reachable",
    "server_time_ms",
    "turn_to",
    "unsafe_settings",
    "without_password",
]

SKEW_MS = 60_000  # by which a replica's clock may be ahead of Redis's


def connect(url: str) -> Redis:
    """A client that never repeats a command by itself: a repeated XADD is a second entry.

    It connects when first used, and its `wait_replicas` is the URL's.
    """
    parsed = parse_redis_url(url)
    if parsed.topology == "standalone":
        connected = redis.Redis.from_pool(parsed.pool())
    elif parsed.topology == "cluster":
        connected = RoutedRedis(ClusterPrimaries(parsed))
    else:
        connected = RoutedRedis(SentinelPrimaries(parsed))
    client = cast(Redis, connected)
    client.url = url
    client.wait_replicas = parsed.wait_replicas
    return client


def require_reachable(client: Redis) -> None:
    """Raises RedisError unless Redis answers."""
    client.ping()


def unsafe_settings(client: Redis) -> list[str]:
    """Those of every primary."""
    routed = _routed(client)
    if routed is None:
        return [f"Redis {risk}" for risk in _risks(client, client.wait_replicas, is_routed=False)]
    return [
        f"Redis at {host}:{port} {risk}"
        for (host, port), primary in routed.primaries.all().items()
        for risk in _risks(primary, client.wait_replicas, is_routed=True)
    ]


def _routed(client: object) -> RoutedRedis | None:
    """Takes any object, since mypy knows that redis-py's annotations are not those of `Redis`."""
    return client if isinstance(client, RoutedRedis) else None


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
    version = info.get("redis_version", 7)
    if int(str(version).partition(".")[0]) < 7:
        yield f"is version {version}, which cannot run the log's scripts: use 7.0 or later"
    policy = info.get("maxmemory_policy", "noeviction")
    if policy != "noeviction":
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
        return server.config_get(name).get(name)
    return None


def turn_to(client: Redis, keys: Keys) -> None:
    """In a Cluster, this thread's next commands that name no key then go to the primary of these."""
    routed = _routed(client)
    if routed is not None:
        routed.turn_to(keys.prefix)


def server_time_ms(client: Redis, keys: Keys | None = None) -> int:
    """Redis's clock, which also stamps stream entries, so that the join is immune to skew between hosts.

    In a Cluster it is that of the primary of `keys`, or else of the keys that this thread used last.
    """
    if keys:
        turn_to(client, keys)
    seconds, microseconds = client.time()
    return seconds * 1000 + microseconds // 1000


def entry_time_ms(entry_id: str) -> int:
    return int(entry_id.partition("-")[0])


def entry_position(entry_id: str) -> tuple[int, int]:
    """What orders the entries of a stream."""
    logged_ms, sequence = entry_id.split("-")
    return int(logged_ms), int(sequence)
