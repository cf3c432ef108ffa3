"""The sync and async clients."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any, Self, Unpack

import httpx

from liveloop._types import Answer, Delta, Json, LiveloopError, Messages, Options, Receipt, RewardItem
from liveloop._wire import Events, Wire, read_answer, read_body, read_receipts, reward_item

_LIMITS = httpx.Limits(max_connections=1000, max_keepalive_connections=100)
# Only rewards are sent again, since only they are safe to repeat.
_RETRY_PAUSES = (0.2, 1.0, 2.0)
_PASSING = (None, 429, 502, 503, 504)


class Client:
    """Arguments default to LIVELOOP_URL, LIVELOOP_API_KEY and LIVELOOP_ADMIN_KEY. Threads may share one."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._wire = Wire(url, api_key, admin_key, timeout)
        self._http = httpx.Client(limits=_LIMITS, trust_env=self._wire.is_remote)

    def chat(self, model: str, messages: Messages, **options: Unpack[Options]) -> Answer:
        return read_answer(self._send(self._wire.chat(model, messages, options)))

    def complete(self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]) -> Answer:
        return read_answer(self._send(self._wire.complete(model, prompt, options)))

    def stream_chat(
        self, model: str, messages: Messages, **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        """Closing the generator stops the generation."""
        return self._stream(self._wire.chat(model, messages, options, stream=True))

    def stream_complete(
        self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        return self._stream(self._wire.complete(model, prompt, options, stream=True))

    def reward(self, id: str, value: float, *, name: str | None = None, index: int | None = None) -> Receipt:
        """A reward that cannot count raises nothing: its receipt says so."""
        return self._reward(id=id, value=value, name=name, index=index)

    def reward_episode(
        self, policy: str, episode_id: str, value: float, *, name: str | None = None
    ) -> Receipt:
        return self._reward(policy=policy, episode_id=episode_id, value=value, name=name)

    def pick(self, id: str, chosen: int, *, shown: Sequence[int] | None = None) -> Receipt:
        return self._reward(id=id, chosen=chosen, shown=shown)

    def discard(self, id: str, *, index: int | None = None) -> Receipt:
        """The answer was never shown, so its silence means nothing."""
        return self._reward(id=id, discard=True, index=index)

    def rewards(self, items: Sequence[RewardItem]) -> list[Receipt]:
        replies = [self._send_until_heard(request) for request in self._wire.rewards(items)]
        return [receipt for reply in replies for receipt in read_receipts(reply)]

    def policies(self) -> list[Json]:
        """The status of every policy."""
        return list((self._send(self._wire.look_up("policies")))["policies"])

    def status(self, policy: str) -> Json:
        return dict(self._send(self._wire.look_up("policies", policy)))

    def versions(self, policy: str, *, limit: int | None = None, before: int | None = None) -> list[Json]:
        request = self._wire.look_up("policies", policy, "versions", limit=limit, before=before)
        return list((self._send(request))["versions"])

    def inference(self, id: str) -> Json:
        return dict(self._send(self._wire.look_up("inferences", id)))

    def reload(self, policy: str, version: int) -> Json:
        return dict(self._send(self._wire.act(policy, "reload", version=version)))

    def rollback(self, policy: str, *, to: int | None = None) -> Json:
        return dict(self._send(self._wire.act(policy, "rollback", to=to)))

    def resume(self, policy: str) -> Json:
        return dict(self._send(self._wire.act(policy, "resume")))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reward(self, **fields: Any) -> Receipt:
        return (self.rewards([reward_item(**fields)]))[0]

    def _send(self, request: httpx.Request) -> Any:
        with self._wire.reaching():
            return read_body(self._http.send(request))

    def _send_until_heard(self, request: httpx.Request) -> Any:
        for pause in _RETRY_PAUSES:
            try:
                return self._send(request)
            except LiveloopError as error:
                if error.status not in _PASSING:
                    raise
            time.sleep(pause)
        return self._send(request)

    def _stream(self, request: httpx.Request) -> Generator[Delta, None, None]:
        with self._wire.reaching():
            response = self._http.send(request, stream=True)
            try:
                if not response.is_success:
                    response.read()
                    read_body(response)
                events = Events()
                for data in response.iter_bytes():
                    yield from events.feed(data)
            finally:
                response.close()


class AsyncClient:
    """`Client`, for asyncio."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._wire = Wire(url, api_key, admin_key, timeout)
        self._http = httpx.AsyncClient(limits=_LIMITS, trust_env=self._wire.is_remote)

    async def chat(self, model: str, messages: Messages, **options: Unpack[Options]) -> Answer:
        return read_answer(await self._send(self._wire.chat(model, messages, options)))

    async def complete(self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]) -> Answer:
        return read_answer(await self._send(self._wire.complete(model, prompt, options)))

    def stream_chat(
        self, model: str, messages: Messages, **options: Unpack[Options]
    ) -> AsyncGenerator[Delta, None]:
        """Closing the generator stops the generation."""
        return self._stream(self._wire.chat(model, messages, options, stream=True))

    def stream_complete(
        self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> AsyncGenerator[Delta, None]:
        return self._stream(self._wire.complete(model, prompt, options, stream=True))

    async def reward(
        self, id: str, value: float, *, name: str | None = None, index: int | None = None
    ) -> Receipt:
        """A reward that cannot count raises nothing: its receipt says so."""
        return await self._reward(id=id, value=value, name=name, index=index)

    async def reward_episode(
        self, policy: str, episode_id: str, value: float, *, name: str | None = None
    ) -> Receipt:
        return await self._reward(policy=policy, episode_id=episode_id, value=value, name=name)

    async def pick(self, id: str, chosen: int, *, shown: Sequence[int] | None = None) -> Receipt:
        return await self._reward(id=id, chosen=chosen, shown=shown)

    async def discard(self, id: str, *, index: int | None = None) -> Receipt:
        """The answer was never shown, so its silence means nothing."""
        return await self._reward(id=id, discard=True, index=index)

    async def rewards(self, items: Sequence[RewardItem]) -> list[Receipt]:
        replies = [await self._send_until_heard(request) for request in self._wire.rewards(items)]
        return [receipt for reply in replies for receipt in read_receipts(reply)]

    async def policies(self) -> list[Json]:
        """The status of every policy."""
        return list((await self._send(self._wire.look_up("policies")))["policies"])

    async def status(self, policy: str) -> Json:
        return dict(await self._send(self._wire.look_up("policies", policy)))

    async def versions(
        self, policy: str, *, limit: int | None = None, before: int | None = None
    ) -> list[Json]:
        request = self._wire.look_up("policies", policy, "versions", limit=limit, before=before)
        return list((await self._send(request))["versions"])

    async def inference(self, id: str) -> Json:
        return dict(await self._send(self._wire.look_up("inferences", id)))

    async def reload(self, policy: str, version: int) -> Json:
        return dict(await self._send(self._wire.act(policy, "reload", version=version)))

    async def rollback(self, policy: str, *, to: int | None = None) -> Json:
        return dict(await self._send(self._wire.act(policy, "rollback", to=to)))

    async def resume(self, policy: str) -> Json:
        return dict(await self._send(self._wire.act(policy, "resume")))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _reward(self, **fields: Any) -> Receipt:
        return (await self.rewards([reward_item(**fields)]))[0]

    async def _send(self, request: httpx.Request) -> Any:
        with self._wire.reaching():
            return read_body(await self._http.send(request))

    async def _send_until_heard(self, request: httpx.Request) -> Any:
        for pause in _RETRY_PAUSES:
            try:
                return await self._send(request)
            except LiveloopError as error:
                if error.status not in _PASSING:
                    raise
            await asyncio.sleep(pause)
        return await self._send(request)

    async def _stream(self, request: httpx.Request) -> AsyncGenerator[Delta, None]:
        with self._wire.reaching():
            response = await self._http.send(request, stream=True)
            try:
                if not response.is_success:
                    await response.aread()
                    read_body(response)
                events = Events()
                async for data in response.aiter_bytes():
                    for delta in events.feed(data):
                        yield delta
            finally:
                await response.aclose()
