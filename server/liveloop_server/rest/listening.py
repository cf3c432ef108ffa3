"""Responses whose work lasts only for as long as their client listens."""

import asyncio
from collections.abc import Callable

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from liveloop_server.rest.resets import call_on_reset


class WhileHeard(Response):
    """The work happens while the response is sent, so that only what was sent counts as delivered."""

    on_unread: Callable[[], None] | None = None  # called if the client leaves before it has read to the end

    async def work(self, send: Send, send_last: Send) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the next message can only be the disconnection, or the reply's end.
        hang_up = asyncio.ensure_future(receive())

        async def send_if_heard(message: Message) -> None:
            """A send to a closed connection returns as if all were well."""
            await send(message)
            await asyncio.sleep(0)
            if hang_up.done():
                raise asyncio.CancelledError

        work = asyncio.create_task(self.work(send_if_heard, send))
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
            await asyncio.wait([work])
        if work.cancelled():
            if self.on_unread:
                self.on_unread()
            return
        work.result()
        if self.on_unread:
            call_on_reset(scope, self.on_unread)


async def begin_json(send: Send, body: bytes) -> Message:
    """Send the headers, which shows that the client listens. Returns the message that ends the reply."""
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    return {"type": "http.response.body", "body": body}
