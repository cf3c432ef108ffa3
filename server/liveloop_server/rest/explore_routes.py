"""The routes by which an operator lists, opens and reviews inferences."""

from asyncio import to_thread
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi import Query as Parameter

from liveloop_server import inferences, recent
from liveloop_server.admin import Json
from liveloop_server.explore.query import Query
from liveloop_server.explore.reviewing import ReviewRequest, review
from liveloop_server.rest.bodies import read_json, takes
from liveloop_server.service import Service

_FILE = {"content": {"*/*": {"schema": {"type": "string", "format": "binary"}}}}

_Policy = Annotated[str | None, Parameter(max_length=256)]


def explore_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/admin")

    @router.get("/policies/{policy:path}/inferences")
    def list_inferences(policy: str, asked: Annotated[Query, Parameter()]) -> Json:
        return recent.list_inferences(service, service.find(policy), asked)

    @router.get("/inferences/{id}")
    def inference(id: str, policy: _Policy = None) -> Json:
        return inferences.look_up(service, id, policy)

    @router.get("/inferences/{id}/content", response_class=Response, responses={200: _FILE})
    def inference_content(
        id: str,
        index: Annotated[int, Parameter(ge=0, lt=2**32)] = 0,
        policy: _Policy = None,
        picture: Annotated[int | None, Parameter(ge=0, lt=2**32)] = None,
    ) -> Response:
        data, media_type = inferences.content(service, id, index, policy, picture)
        return Response(data, media_type=media_type)

    @router.post("/inferences/{id}/review", openapi_extra=takes(ReviewRequest))
    async def review_inference(id: str, request: Request) -> Json:
        return await to_thread(review, service, id, ReviewRequest.check(await read_json(request)))

    return router
