"""What the clients need from a transport. Calls and replies are REST's JSON, whatever carries them."""

import base64
import json
import os
import re
import ssl
from collections.abc import AsyncGenerator, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, SupportsFloat
from urllib.parse import urlsplit

from liveloop._archives import Upload
from liveloop._arrays import dtype_of
from liveloop._types import Json, LiveloopError

DEFAULT_URL = "http://127.0.0.1:8000"
# No timeout: they take as long as the weights or the log are large.
TRANSFERS = ("ImportVersion", "ExportVersion", "ExportLog", "DeleteRecords", "Retire", "Learn", "Retrain")


class Target:
    """A server, and how to call it."""

    def __init__(
        self,
        url: str | None,
        api_key: str | None,
        admin_key: str | None,
        timeout: float,
        reward_key: str | None = None,
        ca_file: str | Path | None = None,
    ) -> None:
        url = url or os.environ.get("LIVELOOP_URL") or DEFAULT_URL
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.timeout = timeout
        self._admin_key = _key(admin_key, "LIVELOOP_ADMIN_KEY")
        self._api_key = _key(api_key, "LIVELOOP_API_KEY") or self._admin_key
        self._reward_key = _key(reward_key, "LIVELOOP_REWARD_KEY")
        try:
            self.parts = urlsplit(self.url)
            self.port = self.parts.port
        except ValueError as error:
            raise self.silence(str(error)) from None
        self.is_grpc = self.parts.scheme in ("grpc", "grpcs")
        self.is_remote = self.parts.hostname not in ("127.0.0.1", "localhost", "::1")
        ca_file = ca_file or os.environ.get("LIVELOOP_CA_FILE")
        self.ca_file = Path(ca_file) if ca_file and self.parts.scheme in ("https", "grpcs") else None
        self.authorities = _authorities(self.ca_file) if self.ca_file else None

    def credentials(self, method: str, is_admin: bool) -> dict[str, str]:
        key = self._admin_key if is_admin else self._api_key
        if method == "SendRewards":
            key = self._reward_key or key
        headers = {"authorization": f"Bearer {key}"} if key else {}
        if method == "Act" and self._reward_key:  # steps carry rewards
            headers["liveloop-reward-key"] = self._reward_key
        return headers

    def timeout_of(self, call: "Call") -> float | None:
        return None if call.method in TRANSFERS else call.timeout or self.timeout

    def silence(self, cause: str) -> LiveloopError:
        if "CERTIFICATE_VERIFY_FAILED" in cause and not self.authorities:
            cause += "; LIVELOOP_CA_FILE names a private CA"
        return LiveloopError(f"no answer from {without_credentials(self.url)}: {cause}")


def without_credentials(url: object) -> str:
    return re.sub(r"(?<=//)[^/]*@", "", str(url))


def _key(given: str | None, variable: str) -> str:
    """Checked here, since the transports' own errors would quote it."""
    key = (given or os.environ.get(variable, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise LiveloopError("a key must be ASCII, on one line")
    return key


def _authorities(file: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=file)
    except OSError as error:
        cause = "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        raise LiveloopError(f"cannot use the CA file {file}: {cause}") from None


@dataclass(frozen=True)
class Call:
    method: str  # as the gRPC services name it
    fields: Json = field(default_factory=dict)
    timeout: float | None = None  # in place of the client's


class Transport(Protocol):
    def send(self, call: Call) -> Any: ...
    def stream(self, call: Call) -> Generator[Json, None, None]: ...
    def upload(self, call: Call, body: Upload) -> Json: ...
    def download(self, call: Call) -> Generator[bytes, None, None]: ...
    def close(self) -> None: ...


class AsyncTransport(Protocol):
    async def send(self, call: Call) -> Any: ...
    def stream(self, call: Call) -> AsyncGenerator[Json, None]: ...
    async def aclose(self) -> None: ...


def encode(value: Any) -> str:
    """NaN is sent as it is, since the server's refusal names the field."""
    return json.dumps(value, default=_plain)


def encode_steps(value: Any) -> str:
    return json.dumps(value, default=_compact)


def _compact(value: Any) -> Any:
    """A picture goes as its bytes."""
    if dtype_of(value) == "U8" and value.ndim > 1 and value.size:
        return {"uint8": base64.b64encode(value.tobytes()).decode(), "shape": list(value.shape)}
    return _plain(value)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # rewards are often NumPy or torch numbers
        return value.tolist()
    if isinstance(value, SupportsFloat):
        return float(value)
    return dict(value) if isinstance(value, Mapping) else list(value)
