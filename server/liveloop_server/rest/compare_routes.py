"""The routes that hold two versions against each other."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json
from starlette.types import Send

from liveloop_server.admin import Json
from liveloop_server.comparing.changes import changes
from liveloop_server.comparing.compare import compare
from liveloop_server.comparing.requests import Changes, Compare
from liveloop_server.rest.bodies import read_json, takes
from liveloop_server.rest.listening import WhileHeard, begin_json
from liveloop_server.service import Service


class _Working(WhileHeard):
    """The model stops when the operator leaves."""

    def __init__(self, reply: Callable[[], Awaitable[Json]]) -> None:
        super().__init__()
        self._reply = reply

    async def work(self, send: Send, send_last: Send) -> None:
        await send_last(await begin_json(send, to_json(await self._reply())))


def compare_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/admin")

    @router.post("/policies/{policy:path}/compare", openapi_extra=takes(Compare))
    async def compare_versions(policy: str, request: Request) -> Response:
        asked = Compare.check(await read_json(request))
        return _Working(partial(compare, service, service.find(policy), asked))

    @router.post("/policies/{policy:path}/changes", openapi_extra=takes(Changes, required=False))
    async def changed_answers(policy: str, request: Request) -> Response:
        asked = Changes.check(await read_json(request, empty={}))
        return _Working(partial(changes, service, service.find(policy), asked))

    return router
