"""The sync and async clients."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from liveloop._archives import Archive, unpack
from liveloop._carried import Carried
from liveloop._rest import AsyncRest, Rest
from liveloop._transport import AsyncTransport, Call, Target, Transport
from liveloop._types import (
    Acted,
    Answer,
    Delta,
    Json,
    LiveloopError,
    Messages,
    Options,
    Receipt,
    RewardItem,
    Step,
)
from liveloop._wire import (
    call,
    chat_call,
    complete_call,
    read_acted,
    read_answer,
    read_deltas,
    read_receipts,
    reward_calls,
    reward_item,
)

T = TypeVar("T")

# Only rewards are sent again, since only they are safe to repeat.
_RETRY_PAUSES = (0.2, 1.0, 2.0)
PASSING = (None, 429, 502, 503, 504)


class Client:
    """Speaks REST, or gRPC to a grpc:// URL. Threads may share one.

    Arguments default to LIVELOOP_URL, LIVELOOP_API_KEY and LIVELOOP_ADMIN_KEY.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._transport, self._carried = _connect(Target(url, api_key, admin_key, timeout)), Carried()

    def chat(self, model: str, messages: Messages, **options: Unpack[Options]) -> Answer:
        return read_answer(self._transport.send(chat_call(model, messages, options)))

    def complete(self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]) -> Answer:
        return read_answer(self._transport.send(complete_call(model, prompt, options)))

    def stream_chat(
        self, model: str, messages: Messages, **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        """Closing the generator stops the generation."""
        return self._stream(chat_call(model, messages, options))

    def stream_complete(
        self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        return self._stream(complete_call(model, prompt, options))

    def act(self, policy: str, steps: Sequence[Step], *, capture: bool = True) -> Acted:
        """A step that is refused raises nothing: its answer holds the error."""
        request = call("Act", policy=policy, steps=self._carried.attach(policy, steps), capture=capture)
        return self._carried.keep(policy, steps, read_acted(self._transport.send(request)))

    def reward(self, id: str, value: float, *, name: str | None = None, index: int | None = None) -> Receipt:
        """A reward that cannot count raises nothing: its receipt says so."""
        return self._reward(id=id, value=value, name=name, index=index)

    def reward_episode(
        self, policy: str, episode_id: str, value: float, *, name: str | None = None
    ) -> Receipt:
        return self._reward(policy=policy, episode_id=episode_id, value=value, name=name)

    def pick(self, id: str, chosen: int, *, shown: Sequence[int] | None = None) -> Receipt:
        return self._reward(id=id, chosen=chosen, shown=shown)

    def correct(self, id: str, correction: str, *, index: int | None = None) -> Receipt:
        """The answer's text as its user fixed it."""
        return self._reward(id=id, correction=correction, index=index)

    def discard(self, id: str, *, index: int | None = None) -> Receipt:
        """The answer was never shown, so its silence means nothing."""
        return self._reward(id=id, discard=True, index=index)

    def rewards(self, items: Sequence[RewardItem]) -> list[Receipt]:
        replies = [self._send_until_heard(request) for request in reward_calls(items)]
        return [receipt for reply in replies for receipt in read_receipts(reply)]

    def policies(self) -> list[Json]:
        """The status of every policy."""
        return list((self._transport.send(call("ListPolicies")))["policies"])

    def status(self, policy: str) -> Json:
        return dict(self._transport.send(call("GetPolicy", policy=policy)))

    def versions(self, policy: str, *, limit: int | None = None, before: int | None = None) -> list[Json]:
        request = call("ListVersions", policy=policy, limit=limit, before=before)
        return list((self._transport.send(request))["versions"])

    def events(self, policy: str, *, after: str | None = None, limit: int | None = None) -> list[Json]:
        """The trainer's optimiser steps, oldest first: those after an event's id, or else the newest."""
        request = call("ListEvents", policy=policy, after=after, limit=limit)
        return list(self._transport.send(request)["events"])

    def inference(self, id: str) -> Json:
        return dict(self._transport.send(call("GetInference", id=id)))

    def reload(self, policy: str, version: int) -> Json:
        return dict(self._transport.send(call("Reload", policy=policy, version=version)))

    def rollback(self, policy: str, *, to: int | None = None) -> Json:
        return dict(self._transport.send(call("Rollback", policy=policy, to=to)))

    def resume(self, policy: str) -> Json:
        return dict(self._transport.send(call("Resume", policy=policy)))

    def import_version(self, policy: str, folder: str | os.PathLike[str]) -> Json:
        """Store a PEFT adapter or a checkpoint as the policy's next version."""
        return _import(self._transport, threading.Event(), policy, Path(folder))

    def export_version(
        self, policy: str, version: int, folder: str | os.PathLike[str], *, merged: bool = False
    ) -> list[Path]:
        """Write a version into a new or empty folder, and return its files."""
        return _export(self._transport, threading.Event(), policy, version, Path(folder), merged)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reward(self, **fields: Any) -> Receipt:
        return (self.rewards([reward_item(**fields)]))[0]

    def _send_until_heard(self, request: Call) -> Any:
        for pause in _RETRY_PAUSES:
            try:
                return self._transport.send(request)
            except LiveloopError as error:
                if error.status not in PASSING:
                    raise
            time.sleep(pause)
        return self._transport.send(request)

    def _stream(self, request: Call) -> Generator[Delta, None, None]:
        with closing(self._transport.stream(request)) as chunks:
            for chunk in chunks:
                yield from read_deltas(chunk)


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
        self._target = Target(url, api_key, admin_key, timeout)
        self._transport, self._carried = _connect_async(self._target), Carried()

    async def chat(self, model: str, messages: Messages, **options: Unpack[Options]) -> Answer:
        return read_answer(await self._transport.send(chat_call(model, messages, options)))

    async def complete(self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]) -> Answer:
        return read_answer(await self._transport.send(complete_call(model, prompt, options)))

    def stream_chat(
        self, model: str, messages: Messages, **options: Unpack[Options]
    ) -> AsyncGenerator[Delta, None]:
        """Closing the generator stops the generation."""
        return self._stream(chat_call(model, messages, options))

    def stream_complete(
        self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> AsyncGenerator[Delta, None]:
        return self._stream(complete_call(model, prompt, options))

    async def act(self, policy: str, steps: Sequence[Step], *, capture: bool = True) -> Acted:
        """A step that is refused raises nothing: its answer holds the error."""
        request = call("Act", policy=policy, steps=self._carried.attach(policy, steps), capture=capture)
        return self._carried.keep(policy, steps, read_acted(await self._transport.send(request)))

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

    async def correct(self, id: str, correction: str, *, index: int | None = None) -> Receipt:
        """The answer's text as its user fixed it."""
        return await self._reward(id=id, correction=correction, index=index)

    async def discard(self, id: str, *, index: int | None = None) -> Receipt:
        """The answer was never shown, so its silence means nothing."""
        return await self._reward(id=id, discard=True, index=index)

    async def rewards(self, items: Sequence[RewardItem]) -> list[Receipt]:
        replies = [await self._send_until_heard(request) for request in reward_calls(items)]
        return [receipt for reply in replies for receipt in read_receipts(reply)]

    async def policies(self) -> list[Json]:
        """The status of every policy."""
        return list((await self._transport.send(call("ListPolicies")))["policies"])

    async def status(self, policy: str) -> Json:
        return dict(await self._transport.send(call("GetPolicy", policy=policy)))

    async def versions(
        self, policy: str, *, limit: int | None = None, before: int | None = None
    ) -> list[Json]:
        request = call("ListVersions", policy=policy, limit=limit, before=before)
        return list((await self._transport.send(request))["versions"])

    async def events(self, policy: str, *, after: str | None = None, limit: int | None = None) -> list[Json]:
        """The trainer's optimiser steps, oldest first: those after an event's id, or else the newest."""
        request = call("ListEvents", policy=policy, after=after, limit=limit)
        return list((await self._transport.send(request))["events"])

    async def inference(self, id: str) -> Json:
        return dict(await self._transport.send(call("GetInference", id=id)))

    async def reload(self, policy: str, version: int) -> Json:
        return dict(await self._transport.send(call("Reload", policy=policy, version=version)))

    async def rollback(self, policy: str, *, to: int | None = None) -> Json:
        return dict(await self._transport.send(call("Rollback", policy=policy, to=to)))

    async def resume(self, policy: str) -> Json:
        return dict(await self._transport.send(call("Resume", policy=policy)))

    async def import_version(self, policy: str, folder: str | os.PathLike[str]) -> Json:
        """Store a PEFT adapter or a checkpoint as the policy's next version."""
        return await self._transfer(_import, policy, Path(folder))

    async def export_version(
        self, policy: str, version: int, folder: str | os.PathLike[str], *, merged: bool = False
    ) -> list[Path]:
        """Write a version into a new or empty folder, and return its files."""
        return await self._transfer(_export, policy, version, Path(folder), merged)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _reward(self, **fields: Any) -> Receipt:
        return (await self.rewards([reward_item(**fields)]))[0]

    async def _send_until_heard(self, request: Call) -> Any:
        for pause in _RETRY_PAUSES:
            try:
                return await self._transport.send(request)
            except LiveloopError as error:
                if error.status not in PASSING:
                    raise
            await asyncio.sleep(pause)
        return await self._transport.send(request)

    async def _stream(self, request: Call) -> AsyncGenerator[Delta, None]:
        async with aclosing(self._transport.stream(request)) as chunks:
            async for chunk in chunks:
                for delta in read_deltas(chunk):
                    yield delta

    async def _transfer(self, move: Callable[..., T], *arguments: Any) -> T:
        """Files block, so a transfer has a thread and a connection of its own."""
        given_up = threading.Event()

        def work() -> T:
            with closing(_connect(self._target)) as transport:
                return move(transport, given_up, *arguments)

        try:
            return await asyncio.to_thread(work)
        finally:
            given_up.set()


def _connect(target: Target) -> Transport:
    if not target.is_grpc:
        return Rest(target)
    with _needing_grpc():
        from liveloop._grpc import Grpc
    return Grpc(target)


def _connect_async(target: Target) -> AsyncTransport:
    if not target.is_grpc:
        return AsyncRest(target)
    with _needing_grpc():
        from liveloop._grpc import AsyncGrpc
    return AsyncGrpc(target)


@contextmanager
def _needing_grpc() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise LiveloopError(f"a grpc:// URL needs {error.name}: install liveloop[grpc]") from None


def _import(transport: Transport, given_up: threading.Event, policy: str, folder: Path) -> Json:
    return transport.upload(call("ImportVersion", policy=policy), Archive(folder, given_up))


def _export(
    transport: Transport, given_up: threading.Event, policy: str, version: int, folder: Path, merged: bool
) -> list[Path]:
    request = call("ExportVersion", policy=policy, version=version, merged=merged)
    with closing(transport.download(request)) as chunks:
        return unpack(chunks, folder, given_up)
