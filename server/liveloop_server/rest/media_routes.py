"""The routes that make pictures and videos."""

import asyncio
import base64
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic_core import to_json
from starlette.types import Send

from liveloop_policies.diffusion.media import MP4
from liveloop_server.label_headers import LabelHeaders
from liveloop_server.media.requests import MAX_EDIT_BYTES, EditRequest, ImageRequest, VideoRequest
from liveloop_server.media.videos import Json
from liveloop_server.rest.bodies import MAX_BODY_BYTES, Labelled, takes
from liveloop_server.rest.forms import read_fields
from liveloop_server.rest.listening import WhileHeard, begin_json
from liveloop_server.service import Service


class _Drawing(WhileHeard):
    def __init__(self, service: Service, request: ImageRequest) -> None:
        super().__init__()
        self._service, self._request = service, request

    async def work(self, send: Send, send_last: Send) -> None:
        policy, version = self._service.resolve_media(self._request.model)
        async with policy.making(self._request, version) as making:
            files = await policy.run(making)
            order = making.order
            self.on_unread = partial(policy.note_unread, [str(order.id)])
            reply = {
                "id": str(order.id),
                "created": order.id.created_ms // 1000,
                "model": policy.name,
                "policy_version": order.version,
                **policy.stage_versions(order),
                "output_format": "png",
            }
            last = await begin_json(send, await asyncio.to_thread(self._with_files, reply, files))
            making.is_delivered = True
        await send_last(last)  # now that the record is safe

    def _with_files(self, reply: Json, files: list[bytes]) -> bytes:
        kind = self._request.response_format
        start = "data:image/png;base64," if kind == "url" else ""
        return to_json(reply | {"data": [{kind: start + base64.b64encode(file).decode()} for file in files]})


def add_media_routes(router: APIRouter, service: Service) -> None:
    videos = service.videos

    @router.post("/images/generations", openapi_extra=takes(ImageRequest))
    async def draw(request: Request) -> Response:
        return _Drawing(service, await _read(request, ImageRequest))

    @router.post("/images/edits", openapi_extra=takes(EditRequest, as_form=True))
    async def edit(request: Request) -> Response:
        return _Drawing(service, await _read(request, EditRequest, MAX_EDIT_BYTES))

    @router.post("/videos", openapi_extra=takes(VideoRequest))
    async def create_video(request: Request) -> Json:
        return await videos.start(await _read(request, VideoRequest))

    @router.get("/videos/{id}")
    async def video(id: str) -> Json:
        return await videos.get(id)

    @router.post("/videos/{id}/cancel")
    async def cancel_video(id: str) -> Json:
        return await videos.cancel(id)

    @router.get("/videos/{id}/content", response_class=Response, responses={200: {"content": {MP4: {}}}})
    async def video_content(id: str, index: Annotated[int, Query(ge=0)] = 0) -> Response:
        return Response(await videos.content(id, index), media_type=MP4)


async def _read(request: Request, kind: type[Labelled], limit: int = MAX_BODY_BYTES) -> Labelled:
    return kind.check_labelled(await read_fields(request, limit), LabelHeaders.read(request.headers.raw))
