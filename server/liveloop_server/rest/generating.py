"""Sending a generation, for as long as its client listens."""

import asyncio
import logging

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Message, Receive, Scope, Send

from liveloop_server.language.generation import generate
from liveloop_server.language.replies import Json, Reply
from liveloop_server.language.requests import SamplingRequest
from liveloop_server.language.responses.reply import ResponsesReply
from liveloop_server.rest.errors import explain
from liveloop_server.service import Service

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Generating(Response):
    """The work happens while the response is sent, so that only what was sent counts as delivered."""

    def __init__(
        self, service: Service, request: SamplingRequest, reply: type[Reply | ResponsesReply]
    ) -> None:
        super().__init__()
        self._service, self._request, self._reply = service, request, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the next message can only be the disconnection, or the reply's end.
        hang_up = asyncio.ensure_future(receive())

        async def send_if_heard(message: Message) -> None:
            """A send to a closed connection returns as if all were well."""
            await send(message)
            await asyncio.sleep(0)
            if hang_up.done():
                raise asyncio.CancelledError

        work = asyncio.create_task(self._work(send_if_heard, send))
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _work(self, send: Send, send_last: Send) -> None:
        async with generate(self._service, self._request) as generation:
            reply = self._reply(generation)
            if not self._request.stream:
                body = to_json(await reply.whole())
                headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send_last({"type": "http.response.body", "body": body})
                generation.rollout.mark_delivered()
                return
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            try:
                async for chunk in reply.chunks():
                    await _send_chunk(send, chunk)
                    generation.rollout.mark_delivered()
            except Exception as error:  # the status has gone out, so the error travels as an event
                logger.error("%s failed in mid-stream: %r", generation.id, error)
                await _send_chunk(send, reply.failure(explain(error)[1]))
        ending = b"data: [DONE]\n\n" if isinstance(reply, Reply) else b""
        await send_last({"type": "http.response.body", "body": ending})


async def _send_chunk(send: Send, chunk: Json | list[Json]) -> None:
    """One event without a name, or a list of events that are named after their types."""
    if isinstance(chunk, list):
        body = b"".join(
            b"event: %s\ndata: %s\n\n" % (event["type"].encode(), to_json(event)) for event in chunk
        )
    else:
        body = b"data: %s\n\n" % to_json(chunk)
    await send({"type": "http.response.body", "body": body, "more_body": True})
