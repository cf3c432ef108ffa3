"""Counting and tracing REST's requests, as plain ASGI: Starlette's own middleware costs a task for each."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from liveloop_server.monitoring.traffic import Traffic, Visit
from liveloop_server.tracing import start_notes, trace_rest


class Measuring:
    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app, self._traffic = app, traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit()
        notes = start_notes()

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except Exception:
            visit.status = 500
            raise
        finally:
            route, method = scope.get("route"), scope.get("method")
            is_known = route and method in (getattr(route, "methods", None) or ())
            name = f"{method} {route.path_format}" if route and is_known else "other"
            self._traffic.count(name, visit)
            if notes and is_known:
                trace_rest(notes, visit, name, scope["headers"])
