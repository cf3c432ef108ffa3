"""Running one replica until it is told to stop."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from liveloop_server.access import Access
from liveloop_server.rest.app import create_app
from liveloop_server.service import Service

DRAIN_SECONDS = 30


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the caller's


def serve(service: Service, access: Access, listener: socket.socket, stop: threading.Event) -> None:
    """Once `stop` is set, requests under way are finished and their records kept."""
    config = uvicorn.Config(
        create_app(service, access),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        # Longer than clients keep idle connections, so that the server never closes one that is being reused.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = _Server(config)

    async def run() -> None:
        serving = asyncio.create_task(server.serve([listener]))
        while not serving.done():
            server.should_exit = stop.is_set()
            await asyncio.wait([serving], timeout=0.1)
        serving.result()

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run())
