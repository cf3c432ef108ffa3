"""Noticing a reply that was sent whole and never read.

A socket that is closed with unread bytes resets its connection, where any other ends it in order. ASGI says
nothing of a connection once its reply has ended, so this asks the HTTP protocol.
"""

from collections.abc import Callable

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_ON_RESET = "on_reset"


def call_on_reset(scope: Scope, callback: Callable[[], None]) -> None:
    """If this request is the last of its connection, and the client resets that."""
    scope.setdefault("state", {})[_ON_RESET] = callback


class ResetNoticingProtocol(HttpToolsProtocol):
    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, ConnectionError) and self.scope:
            callback = self.scope["state"].get(_ON_RESET)
            if callback:
                callback()
        super().connection_lost(exc)
