"""A model behind an OpenAI-compatible API, as judges and teachers are."""

import asyncio
import json
import math
import os
import re
from contextlib import suppress
from typing import NamedTuple

import httpx

from liveloop_core.config.graders import JudgeConfig, NextMessageConfig, TeacherConfig
from liveloop_core.graders.grading import Json
from liveloop_core.units import format_duration

ApiConfig = JudgeConfig | NextMessageConfig | TeacherConfig

MAX_REPLY_BYTES = 1 << 20
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_RETRY_PAUSES = (0.5, 2.0)
_REFUSALS = (400, 404, 405, 413, 422)
_SEARCHED_BYTES = 2048  # of an error's body
# What the common servers say in an error, and our own words for it.
_CAUSES = {
    r"context[ _](length|window|holds)|maximum model length|too long": "the request is too long",
    r"model_not_found|no such model|model .{0,200}(does not exist|not found)": "it has no such model",
    r"insufficient_quota|credit balance": "the account's quota is used up",
    r"content_(filter|policy)": "its content filter refuses the request",
    r"not a multimodal model|image_url is only supported": "its model takes no pictures",
}


class ApiError(Exception):
    """Its message is fit for the log: it quotes nothing of the reply, which may echo a prompt or a key."""


class RefusedError(ApiError):
    """The API is up, and does not take this request."""


class _TransientError(ApiError):
    """A fault that may be gone at the next try."""


class Completion(NamedTuple):
    text: str
    is_cut_off: bool
    first_token: str  # empty unless the API gave log-probabilities
    first_chance: float


class Api:
    def __init__(self, config: ApiConfig) -> None:
        assert config.url
        self._config = config
        self._turns = asyncio.Semaphore(config.concurrency)
        key = key_of(config)
        self._url = httpx.URL(config.url)
        # A header, since other APIs ignore one, and would refuse liveloop's `metadata`.
        headers = {"x-liveloop-capture": "false"}
        if key:
            headers["authorization"] = f"Bearer {key}"
        self._http = httpx.AsyncClient(
            headers=headers,
            timeout=None,
            limits=httpx.Limits(max_connections=config.concurrency),
            trust_env=self._url.host not in ("127.0.0.1", "localhost", "::1"),
        )

    async def chat(self, messages: list[Json], fields: Json) -> Completion:
        reply = await self.post("/chat/completions", fields | {"messages": messages})
        try:
            choice = json.loads(reply)["choices"][0]
            text = choice["message"]["content"].strip()
            tokens = (choice.get("logprobs") or {}).get("content") or [{"token": "", "logprob": 0}]
            chance = math.exp(tokens[0]["logprob"])
            return Completion(text, choice.get("finish_reason") == "length", str(tokens[0]["token"]), chance)
        except MALFORMED:
            raise RefusedError(f"its reply of {len(reply)} bytes is no chat completion with text") from None

    async def post(self, path: str, body: Json, most_bytes: int = MAX_REPLY_BYTES) -> bytes:
        """Raises ApiError."""
        url = self._url.copy_with(path=self._url.path.rstrip("/") + path)
        body = body | {"model": self._config.model}
        try:
            async with self._turns, asyncio.timeout(self._config.timeout):
                for pause in _RETRY_PAUSES:
                    try:
                        return await self._try(url, body, most_bytes)
                    except _TransientError:
                        await asyncio.sleep(pause)
                return await self._try(url, body, most_bytes)
        except TimeoutError:
            raise ApiError(f"it took longer than {format_duration(self._config.timeout)}") from None

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _try(self, url: httpx.URL, body: Json, most_bytes: int) -> bytes:
        content = bytearray()
        try:
            async with self._http.stream("POST", url, json=body) as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > most_bytes:
                        raise ApiError(f"its reply is larger than {most_bytes} bytes")
        except httpx.HTTPError as error:
            # Once it is connected, a message may quote what the other side has sent.
            reason = str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
            raise _TransientError(f"no answer from {url.host}: {reason}") from None
        if response.is_success:
            return bytes(content)
        reason = _describe_error(response.status_code, bytes(content), body)
        if response.status_code in (408, 429) or response.is_server_error:
            raise _TransientError(reason)
        raise RefusedError(reason) if response.status_code in _REFUSALS else ApiError(reason)


def _describe_error(status: int, content: bytes, request: Json) -> str:
    """The status, with the causes that are recognised in the body, and the request's field that it blames."""
    text = content[:_SEARCHED_BYTES].decode(errors="replace").lower()
    causes = [cause for pattern, cause in _CAUSES.items() if re.search(pattern, text)]
    with suppress(*MALFORMED):
        blamed = json.loads(content)["error"]["param"]
        if blamed in request:
            causes.append(f"it objects to {blamed}")
    answer = f"it answered {status} {httpx.codes.get_reason_phrase(status)}".rstrip()
    return f"{answer}: {'; '.join(causes)}" if causes else answer


def key_of(config: ApiConfig) -> str:
    return os.environ.get(config.key_env, "").strip() if config.key_env else ""
