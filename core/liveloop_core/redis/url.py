"""What a Redis URL says. No message from here holds a password."""

import re
import ssl
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from liveloop_core.errors import ConfigError

SOCKET_TIMEOUT = 3.0

Address = tuple[str, int]


class _Packer:
    """redis-py's own looks at each argument in Python, which for a long write costs more than Redis does."""

    def pack(self, name: str | bytes, *arguments: Any) -> list[bytes]:
        try:
            return [hiredis.pack_command((*name.split(), *arguments))]
        except TypeError as error:
            raise redis.DataError(str(error)) from None


_DEFAULTS: dict[str, Any] = {
    "max_connections": 256,
    "timeout": SOCKET_TIMEOUT,
    "socket_timeout": SOCKET_TIMEOUT,
    "socket_connect_timeout": SOCKET_TIMEOUT,
    "retry": Retry(NoBackoff(), 0),
    "protocol": 2,
    "command_packer": _Packer(),
}
_SCHEME = re.compile(r"(rediss?)(?:\+(sentinel|cluster))?|unix")
_HOSTS = re.compile(r"[^/]*//(?:[^/?#]*@)?([^/?#]*)")


class _Mistake(Exception):
    """Its message quotes nothing from the URL but an option's name or a file's."""


@dataclass(frozen=True, repr=False)
class RedisUrl:
    topology: str  # standalone, sentinel or cluster
    seeds: list[Address]  # Sentinels, or nodes of the Cluster
    service: str  # the name by which Sentinels know the primary
    options: dict[str, Any]  # of redis-py's pool
    sentinel_login: dict[str, Any]
    wait_replicas: int

    def pool(self, address: Address | None = None, **options: Any) -> redis.ConnectionPool:
        where: dict[str, Any] = {"host": address[0], "port": address[1]} if address else {}
        return redis.BlockingConnectionPool(**(_DEFAULTS | self.options | where | options))


def parse_redis_url(url: str) -> RedisUrl:
    try:
        parsed = _parse(url)
        _require_usable(parsed)
    except _Mistake as mistake:
        reason = str(mistake)
    except ValueError:  # whose message may quote a part of the password
        reason = "a host, a port or an option's value is malformed"
    else:
        return parsed
    raise ConfigError(f"{without_password(url)!r} is not a Redis URL: {reason}")


def without_password(url: str) -> str:
    scheme, rest = url.split("://", 1) if re.match(r"[\w+]+://", url) else ("", url)
    login, _, place = rest.rpartition("@")
    # With a ? before the last @, either may be part of a password.
    return (scheme and f"{scheme}://") + ("..." if "?" in login else place.partition("?")[0])


def _parse(url: str) -> RedisUrl:
    url, hosts = _split_hosts(url)
    parts = urlsplit(url)
    scheme = _SCHEME.fullmatch(parts.scheme)
    if not scheme:
        raise _Mistake(
            "it must begin with redis:// or rediss://, with +sentinel or +cluster if so, or unix://"
        )
    if scheme[1] and "@" in parts.path + parts.fragment:
        raise _Mistake("a password's / ? # and % must be percent-encoded")
    topology = scheme[2] or "standalone"
    seeds = []
    service = ""
    if scheme[2]:
        seeds = [_address(host, 26379 if topology == "sentinel" else 6379) for host in hosts]
        path = parts.path.strip("/")
        if topology == "sentinel":
            service, _, path = path.partition("/")
            if not service:
                raise _Mistake("the primary's name must follow the Sentinels, as in HOST,HOST/NAME")
        if not re.fullmatch(r"\d*" if service else "0?", path):
            raise _Mistake("the database must be a number, and in a Cluster 0")
        url = f"{scheme[1]}://{parts.netloc}/{path}?{parts.query}"
    elif len(hosts) > 1:
        raise _Mistake(f"several hosts need {scheme[1]}+sentinel:// or {scheme[1]}+cluster://")
    options = dict(parse_url(url))
    wait_replicas = options.pop("wait_replicas", "0")
    if not wait_replicas.isdecimal():
        raise _Mistake("wait_replicas must be a whole number")
    sentinel_login = {
        name: options.pop(f"sentinel_{name}", None) for name in ("username", "password") if service
    }
    return RedisUrl(topology, seeds, unquote(service), options, sentinel_login, int(wait_replicas))


def _split_hosts(url: str) -> tuple[str, list[str]]:
    """The URL with its first host alone, and every host. `urlsplit` refuses an IPv6 address in a list."""
    found = _HOSTS.match(url)
    if not found:
        return url, [""]
    hosts = found[1].split(",")
    return url[: found.start(1)] + hosts[0] + url[found.end(1) :], hosts


def _address(text: str, default_port: int) -> Address:
    parts = urlsplit(f"//{text}")
    if not parts.hostname:
        raise _Mistake("a host is missing")
    return parts.hostname, parts.port or default_port


def _require_usable(url: RedisUrl) -> None:
    """redis-py would find these out only as it connects, where they would pass for an outage."""
    options = url.options
    try:
        url.pool().make_connection()
    except (TypeError, redis.RedisError) as error:
        name = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        hint = ", which needs rediss://" if name and name[1].startswith("ssl_") else ""
        raise _Mistake(f"it cannot have the option {name[1]}{hint}" if name else str(error)) from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        path = options.get("ssl_ca_certs")
        if path:
            context.load_verify_locations(path)
        path = options.get("ssl_certfile")
        if path:
            context.load_cert_chain(path, options.get("ssl_keyfile"), options.get("ssl_password", ""))
    except OSError as error:
        raise _Mistake(f"cannot load the certificate {path} or its key: {error.strerror}") from None
