"""The REST transport."""

import json
import ssl
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import quote

import httpx

from liveloop._archives import Upload
from liveloop._transport import Call, Target, encode, encode_steps, without_credentials
from liveloop._types import Json, LiveloopError

_LIMITS = httpx.Limits(max_connections=1000, max_keepalive_connections=100)
_ROUTES = {
    "Chat": "POST /v1/chat/completions",
    "Complete": "POST /v1/completions",
    "Act": "POST /v1/policies/{policy}/act",
    "GenerateImages": "POST /v1/images/generations",
    "EditImages": "POST /v1/images/edits",
    "CreateVideo": "POST /v1/videos",
    "GetVideo": "GET /v1/videos/{id}",
    "CancelVideo": "POST /v1/videos/{id}/cancel",
    "DownloadVideo": "GET /v1/videos/{id}/content",
    "SendRewards": "POST /v1/rewards",
    "ListPolicies": "GET /admin/policies",
    "GetPolicy": "GET /admin/policies/{policy}",
    "ListVersions": "GET /admin/policies/{policy}/versions",
    "ListEvents": "GET /admin/policies/{policy}/events",
    "ListHistory": "GET /admin/policies/{policy}/history",
    "ListInferences": "GET /admin/policies/{policy}/inferences",
    "GetInference": "GET /admin/inferences/{id}",
    "DownloadInference": "GET /admin/inferences/{id}/content",
    "ReviewInference": "POST /admin/inferences/{id}/review",
    "Compare": "POST /admin/policies/{policy}/compare",
    "ListChanges": "POST /admin/policies/{policy}/changes",
    "ListDecisions": "GET /admin/policies/{policy}/decisions",
    "GetLineage": "GET /admin/policies/{policy}/versions/{version}/lineage",
    "ExportLog": "GET /admin/policies/{policy}/log",
    "DeleteRecords": "POST /admin/policies/{policy}/delete",
    "Learn": "POST /admin/policies/{policy}/learn",
    "LearnFrom": "POST /admin/policies/{policy}/learn-from",
    "Retrain": "POST /admin/policies/{policy}/retrain",
    "GetCatchUp": "GET /admin/policies/{policy}/catch-ups/{id}",
    "Retire": "POST /admin/policies/{policy}/retire",
    "Pause": "POST /admin/policies/{policy}/pause",
    "Promote": "POST /admin/policies/{policy}/promote",
    "Reload": "POST /admin/policies/{policy}/reload",
    "Rollback": "POST /admin/policies/{policy}/rollback",
    "Resume": "POST /admin/policies/{policy}/resume",
    "ImportVersion": "POST /admin/policies/{policy}/import",
    "ExportVersion": "GET /admin/policies/{policy}/versions/{version}/export",
}


class Rest:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._http = httpx.Client(limits=_LIMITS, trust_env=target.is_remote, verify=_trusted(target))

    def send(self, call: Call) -> Any:
        with _reaching(self._target):
            return _read_body(self._http.send(_request(self._target, call)))

    def stream(self, call: Call) -> Generator[Json, None, None]:
        events = _Events()
        with closing(self.download(_streamed(call))) as body:
            for data in body:
                yield from events.feed(data)

    def upload(self, call: Call, body: Upload) -> Json:
        with _reaching(self._target):
            return dict(_read_body(self._http.send(_request(self._target, call, body))))

    def download(self, call: Call) -> Generator[bytes, None, None]:
        with (
            _reaching(self._target),
            closing(self._http.send(_request(self._target, call), stream=True)) as response,
        ):
            if not response.is_success:
                response.read()
                _read_body(response)
            yield from response.iter_bytes()

    def close(self) -> None:
        self._http.close()


class AsyncRest:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._http = httpx.AsyncClient(limits=_LIMITS, trust_env=target.is_remote, verify=_trusted(target))

    async def send(self, call: Call) -> Any:
        with _reaching(self._target):
            return _read_body(await self._http.send(_request(self._target, call)))

    async def stream(self, call: Call) -> AsyncGenerator[Json, None]:
        with _reaching(self._target):
            response = await self._http.send(_request(self._target, _streamed(call)), stream=True)
            try:
                if not response.is_success:
                    await response.aread()
                    _read_body(response)
                events = _Events()
                async for data in response.aiter_bytes():
                    for chunk in events.feed(data):
                        yield chunk
            finally:
                await response.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()


def _trusted(target: Target) -> ssl.SSLContext | bool:
    """The public CAs are slow to load, so a URL without TLS gets a context that trusts nobody."""
    if target.parts.scheme == "http":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return target.authorities or True


def _streamed(call: Call) -> Call:
    return Call(call.method, call.fields | {"stream": True})


def _request(target: Target, call: Call, body: Upload | None = None) -> httpx.Request:
    verb, route = _ROUTES[call.method].split()
    fields = {name: value for name, value in call.fields.items() if value is not None}
    in_path = {name: _segment(fields.pop(name)) for name in list(fields) if f"{{{name}}}" in route}
    headers = target.credentials(call.method, route.startswith("/admin"))
    content: Upload | str | None = body
    if body:
        headers |= {"content-type": body.media_type, "content-length": str(body.size)}
    elif verb == "POST":
        headers |= {"content-type": "application/json"}
        write = encode_steps if call.method == "Act" else encode
        content = write(fields["rewards"] if call.method == "SendRewards" else fields)
    patience = target.timeout_of(call)
    return httpx.Request(
        verb,
        target.url + route.format_map(in_path),
        params=fields if verb == "GET" or body else None,
        headers=headers,
        content=content,
        extensions={
            "timeout": httpx.Timeout(patience, connect=min(patience or target.timeout, 5.0)).as_dict()
        },
    )


def _segment(value: object) -> str:
    return quote(str(value), safe="").replace(".", "%2E")


@contextmanager
def _reaching(target: Target) -> Iterator[None]:
    try:
        yield
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise target.silence(str(error) or type(error).__name__) from error
    except UnicodeEncodeError as error:  # a lone surrogate
        message = f"{error.object!r:.200} cannot go in a URL: {error.reason}"
        raise LiveloopError(message, status=400, code="invalid_request") from None


def _read_body(response: httpx.Response) -> Any:
    try:
        body = response.json()
    except ValueError:
        body = None
    if response.is_success and body is not None:
        return body
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        raise _refusal(body["error"], response.status_code)
    url = without_credentials(response.url)
    message = f"{url} answered {response.status_code}, and not as liveloop does: {response.text!r:.200}"
    raise LiveloopError(message, status=response.status_code)


class _Events:
    """Splits bytes, not text: generated text may hold characters that Python takes for line ends."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> Iterator[Json]:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise _refusal(chunk["error"], 500)
                yield chunk


def _refusal(error: Json, status: int) -> LiveloopError:
    return LiveloopError(
        str(error.get("message")), status=status, code=error.get("code"), param=error.get("param")
    )
