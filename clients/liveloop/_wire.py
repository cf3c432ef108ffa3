"""Requests and replies on the wire, with no I/O, so that the sync and async clients cannot drift apart."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, SupportsFloat, cast
from urllib.parse import quote

import httpx

from liveloop._types import Answer, Choice, Delta, Json, LiveloopError, Messages, Options, Receipt, RewardItem

DEFAULT_URL = "http://127.0.0.1:8000"
REWARDS_PER_CALL = 1024


class Wire:
    def __init__(self, url: str | None, api_key: str | None, admin_key: str | None, timeout: float) -> None:
        url = url or os.environ.get("LIVELOOP_URL") or DEFAULT_URL
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._admin_key = admin_key or os.environ.get("LIVELOOP_ADMIN_KEY")
        self._api_key = api_key or os.environ.get("LIVELOOP_API_KEY") or self._admin_key
        if not f"{self._api_key}{self._admin_key}".isascii():
            raise LiveloopError("a key must be ASCII")
        self._timeout = httpx.Timeout(timeout, connect=min(timeout, 5.0)).as_dict()
        with self.reaching():
            self.is_remote = httpx.URL(self.url).host not in ("127.0.0.1", "localhost", "::1")

    def chat(self, model: str, messages: Messages, options: Options, stream: bool = False) -> httpx.Request:
        body = {"model": model, "messages": messages, "stream": stream, **options}
        return self._request("POST", "/v1/chat/completions", body)

    def complete(
        self, model: str, prompt: str | Sequence[int], options: Options, stream: bool = False
    ) -> httpx.Request:
        return self._request(
            "POST", "/v1/completions", {"model": model, "prompt": prompt, "stream": stream, **options}
        )

    def rewards(self, items: Sequence[RewardItem]) -> list[httpx.Request]:
        starts = range(0, len(items), REWARDS_PER_CALL)
        return [self._request("POST", "/v1/rewards", items[at : at + REWARDS_PER_CALL]) for at in starts]

    def look_up(self, *path: str, **query: int | None) -> httpx.Request:
        return self._request(
            "GET", _admin_path(path), None, {k: v for k, v in query.items() if v is not None}
        )

    def act(self, policy: str, action: str, **body: int | None) -> httpx.Request:
        return self._request("POST", _admin_path(["policies", policy, action]), body)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise LiveloopError(f"no answer from {self.url}: {str(error) or type(error).__name__}") from error

    def _request(self, method: str, path: str, body: Any, query: Json | None = None) -> httpx.Request:
        key = self._admin_key if path.startswith("/admin") else self._api_key
        headers = {"content-type": "application/json"} | (
            {"authorization": f"Bearer {key.strip()}"} if key else {}
        )
        # NaN is sent as it is, since the server's refusal names the field.
        content = None if body is None else json.dumps(body, default=_plain)
        extensions = {"timeout": self._timeout}
        return httpx.Request(
            method, self.url + path, params=query, headers=headers, content=content, extensions=extensions
        )


def _admin_path(parts: Sequence[str]) -> str:
    return "/admin/" + "/".join(quote(part, safe="").replace(".", "%2E") for part in parts)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # rewards are often NumPy or torch numbers
        return value.tolist()
    if isinstance(value, SupportsFloat):
        return float(value)
    return dict(value) if isinstance(value, Mapping) else list(value)


def read_body(response: httpx.Response) -> Any:
    try:
        body = response.json()
    except ValueError:
        body = None
    if response.is_success and body is not None:
        return body
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        raise _refusal(body["error"], response.status_code)
    message = (
        f"{response.url} answered {response.status_code}, and not as liveloop does: {response.text!r:.200}"
    )
    raise LiveloopError(message, status=response.status_code)


def read_answer(body: Json) -> Answer:
    return Answer(
        id=body["id"],
        policy_version=body["policy_version"],
        choices=[
            Choice(text=_text(choice), finish_reason=choice["finish_reason"]) for choice in body["choices"]
        ],
        prompt_tokens=body["usage"]["prompt_tokens"],
        completion_tokens=body["usage"]["completion_tokens"],
    )


class Events:
    """Splits bytes, not text: generated text may hold characters that Python takes for line ends."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> Iterator[Delta]:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield from _deltas(json.loads(line.removeprefix(b"data: ")))


def _deltas(chunk: Json) -> Iterator[Delta]:
    if "error" in chunk:
        raise _refusal(chunk["error"], 500)
    for choice in chunk["choices"]:
        if (text := _text(choice)) or choice["finish_reason"]:
            yield Delta(
                id=chunk["id"],
                policy_version=chunk["policy_version"],
                index=choice["index"],
                text=text,
                finish_reason=choice["finish_reason"],
            )


def read_receipts(body: list[Json]) -> list[Receipt]:
    return [
        Receipt(status=item["status"], reason=item.get("reason"), detail=item.get("detail")) for item in body
    ]


def reward_item(**fields: Any) -> RewardItem:
    return cast(RewardItem, {name: value for name, value in fields.items() if value is not None})


def _text(choice: Json) -> str:
    return str(
        choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
    )


def _refusal(error: Json, status: int) -> LiveloopError:
    return LiveloopError(
        str(error.get("message")), status=status, code=error.get("code"), param=error.get("param")
    )
