"""Running one replica until it is told to stop."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext

from liveloop_server.access import Access
from liveloop_server.monitoring.traffic import Traffic
from liveloop_server.release.release_controller import controlling_releases
from liveloop_server.rest.app import create_app
from liveloop_server.rest.http_server import HttpServer
from liveloop_server.rpc.server import serving_grpc
from liveloop_server.service import Service
from liveloop_server.tls import Tls

DRAIN_SECONDS = 30


def serve(
    service: Service,
    access: Access,
    listener: socket.socket,
    stop: threading.Event,
    grpc_claim: socket.socket | None = None,
    tls: Tls | None = None,
) -> None:
    """Serve REST on `listener`, and gRPC on the port that `grpc_claim` is bound to.

    Once `stop` is set, requests under way are finished and their records kept.
    """
    traffic = Traffic()
    server = HttpServer(create_app(service, access, traffic), tls, DRAIN_SECONDS)

    async def run() -> None:
        # Admin calls can wait for minutes, and the default of a few threads would stall requests behind them.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))
        # gRPC is first up and last down, so /readyz speaks for it too, and its health tells of the drain.
        grpc = serving_grpc(service, access, grpc_claim, traffic, tls) if grpc_claim else nullcontext()
        async with grpc as calls:
            serving = asyncio.create_task(server.serve([listener]))
            async with _filling_groups(service), controlling_releases(service):
                while not (stop.is_set() or serving.done()):
                    await asyncio.wait([serving], timeout=0.1)
            server.should_exit = True
            drains = [calls.drain(DRAIN_SECONDS)] if calls else []
            drains += [service.videos.drain(DRAIN_SECONDS)] if service.has_media else []
            await asyncio.gather(serving, *drains)
            if service.has_media:
                await service.videos.drain(0)  # those that came during the drain

    with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
        runner.run(run())


def _filling_groups(service: Service) -> AbstractAsyncContextManager[None]:
    if not service.has_language:
        return nullcontext()
    from liveloop_server.extras import filling_groups

    return filling_groups(service)
