"""What a call that reaches Redis may raise. Callers import these, and never the `redis` library."""

from redis import OutOfMemoryError, RedisError, ResponseError

__all__ = ["LeaseLost", "OutOfMemoryError", "RedisError", "ResponseError"]


class LeaseLost(Exception):
    """Another process may hold the lease. Nothing was written."""
