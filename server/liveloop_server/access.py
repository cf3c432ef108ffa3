"""Who may call what."""

import hmac
import ipaddress
import os
from dataclasses import dataclass, field

from liveloop_core.errors import ConfigError, LiveloopError


class Unauthenticated(LiveloopError):
    code = "invalid_api_key"


@dataclass(frozen=True)
class Access:
    api_key: str = field(default="", repr=False)
    admin_key: str = field(default="", repr=False)

    @classmethod
    def from_environment(cls) -> "Access":
        return cls(*(os.environ.get(f"LIVELOOP_{kind}_KEY", "").strip() for kind in ("API", "ADMIN")))

    def require_safe(self, host: str) -> None:
        if not self.api_key and not _is_loopback(host):
            raise ConfigError(
                f"listening on {host!r} needs keys: set LIVELOOP_API_KEY and LIVELOOP_ADMIN_KEY"
            )

    def admit_caller(self, authorization: str) -> None:
        if self.api_key and not _presents(authorization, self.api_key, self.admin_key):
            raise Unauthenticated("this needs the server's LIVELOOP_API_KEY as a bearer token")

    def admit_admin(self, authorization: str) -> None:
        """A server with only an API key has no administrator: that key is in the hands of every client."""
        if (self.api_key or self.admin_key) and not _presents(authorization, self.admin_key):
            unset = "" if self.admin_key else ", and the server was started without one"
            raise Unauthenticated(f"this needs the server's LIVELOOP_ADMIN_KEY as a bearer token{unset}")


def _presents(authorization: str, *keys: str) -> bool:
    scheme, _, token = authorization.partition(" ")
    given = token.strip().encode()
    return scheme.lower() == "bearer" and any(
        key and hmac.compare_digest(given, key.encode()) for key in keys
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
