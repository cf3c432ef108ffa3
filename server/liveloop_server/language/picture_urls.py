"""From an `image_url` to the bytes of its file. Only hosts that the operator lists are ever asked."""

import base64
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple
from urllib.parse import unquote_to_bytes

import httpx

from liveloop_core.errors import InvalidRequest

Detail = Literal["auto", "low", "high", "original"]

MAX_REDIRECTS = 3
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
# Some hosts refuse a client with no name. A compressed body could grow past any limit in a single read.
_HEADERS = {"user-agent": "liveloop", "accept": "image/*", "accept-encoding": "identity"}
_PORTS = {"http": 80, "https": 443}


class PictureUrl(NamedTuple):
    url: str
    detail: Detail
    param: str

    @property
    def is_data(self) -> bool:
        return self.url[:5].lower() == "data:"

    def refusal(self, reason: str) -> InvalidRequest:
        """It never quotes the URL, which may be signed."""
        return InvalidRequest(f"{self.param} {reason}", param=self.param)


def read_data_url(picture: PictureUrl) -> bytes:
    """Whatever media type it claims, as clients often call every picture a JPEG."""
    head = _DATA_URL.match(picture.url)
    if not head:
        raise picture.refusal('must be in base64, and so begin like "data:image/png;base64,"')
    try:
        text = b"".join(unquote_to_bytes(picture.url[head.end() :]).split())
        digits = text.rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise picture.refusal("is not valid base64") from None


class Hosts:
    """An entry is a host at its scheme's usual port, or HOST:PORT."""

    def __init__(self, listed: Sequence[str]) -> None:
        self._listed = {host.lower() for host in listed}
        self._trust = httpx.create_ssl_context() if listed else True  # too slow to make for each picture

    def require_allowed(self, picture: PictureUrl) -> httpx.URL:
        try:
            url = httpx.URL(picture.url)
        except (httpx.InvalidURL, ValueError):
            url = httpx.URL()
        if url.scheme not in _PORTS or not url.raw_host:
            raise picture.refusal("must be a data, http or https URL")
        if not self._allows(url):
            host = url.netloc.decode()[:200]
            raise picture.refusal(f"is on {host}, which is not in the policy's image_hosts: send a data URL")
        return url

    async def fetch(self, picture: PictureUrl, limit: int) -> bytes:
        """At most one byte more than the limit. The caller bounds the time."""
        url = self.require_allowed(picture)
        # A client for each picture, so that no cookie of one user's goes out with another's.
        async with httpx.AsyncClient(headers=_HEADERS, timeout=None, verify=self._trust) as http:
            try:
                for _ in range(MAX_REDIRECTS + 1):
                    async with http.stream("GET", url) as response:
                        if response.next_request is None:
                            return await _body(picture, response, limit)
                        moved = response.next_request.url
                    if moved.raw_host != url.raw_host or not self._allows(moved):
                        raise picture.refusal("redirects to another host")
                    url = moved
            except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
                raise picture.refusal(f"cannot be fetched: {type(error).__name__}") from None
        raise picture.refusal(f"redirects more than {MAX_REDIRECTS} times")

    def _allows(self, url: httpx.URL) -> bool:
        if url.scheme not in _PORTS:
            return False
        host = url.netloc.decode()  # with a port only if that is not the usual one
        return host in self._listed or (url.port is None and f"{host}:{_PORTS[url.scheme]}" in self._listed)


async def _body(picture: PictureUrl, response: httpx.Response, limit: int) -> bytes:
    if not response.is_success:
        raise picture.refusal(f"cannot be fetched: its host answers {response.status_code}")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > limit:
            break
    return bytes(body[: limit + 1])
