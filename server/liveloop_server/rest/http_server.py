"""uvicorn, as one part of a process that has its own log and signals."""

from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from liveloop_server.rest.resets import ResetNoticingProtocol
from liveloop_server.tls import Tls


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, tls: Tls | None, drain_seconds: int) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            http=ResetNoticingProtocol,
            ws="none",
            # Longer than clients keep idle connections, so that one is never closed as it is being reused.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=drain_seconds,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the caller's
