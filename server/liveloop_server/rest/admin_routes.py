"""The routes under /admin. A policy may be named by its model's id, which holds a slash."""

from asyncio import to_thread
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from liveloop_server import admin, inferences, releasing, transfer
from liveloop_server.admin import DEFAULT_EVENTS_LISTED, MAX_EVENTS_LISTED, MAX_VERSIONS_LISTED, Json
from liveloop_server.rest.bodies import read_json, takes
from liveloop_server.service import Service
from liveloop_server.validation import Checked, Label

Version = Annotated[int, Field(ge=0, lt=2**32)]

_TAR_TYPE = "application/x-tar"
_TAR = {"content": {_TAR_TYPE: {"schema": {"type": "string", "format": "binary"}}}}


class Reload(Checked):
    version: Version


class Rollback(Checked):
    to: Version | None = None
    stage: Label | None = None


def admin_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/admin")

    @router.get("/policies")
    def policies() -> Json:
        return {"policies": [admin.status(service, name) for name in service.policies]}

    @router.get("/policies/{policy:path}/versions")
    def versions(
        policy: str,
        limit: Annotated[int, Query(ge=1, le=MAX_VERSIONS_LISTED)] = MAX_VERSIONS_LISTED,
        before: Annotated[int | None, Query(ge=0, lt=2**32)] = None,
    ) -> Json:
        return admin.versions(service.find(policy), limit, before)

    @router.get("/policies/{policy:path}/events")
    def events(
        policy: str,
        limit: Annotated[int, Query(ge=1, le=MAX_EVENTS_LISTED)] = DEFAULT_EVENTS_LISTED,
        after: str | None = None,
    ) -> Json:
        return admin.events(service.find(policy), limit, after)

    @router.post("/policies/{policy:path}/reload", openapi_extra=takes(Reload))
    async def reload(policy: str, request: Request) -> Json:
        return await to_thread(
            releasing.reload, service.find(policy), Reload.check(await read_json(request)).version
        )

    @router.post("/policies/{policy:path}/rollback", openapi_extra=takes(Rollback, required=False))
    async def rollback(policy: str, request: Request) -> Json:
        asked = Rollback.check(await read_json(request, empty={}))
        return await to_thread(releasing.rollback, service.find(policy), asked.to, asked.stage)

    @router.post("/policies/{policy:path}/resume")
    async def resume(policy: str, request: Request) -> Json:
        Checked.check(await read_json(request, empty={}))
        return await to_thread(releasing.resume, service.find(policy))

    @router.post("/policies/{policy:path}/import", openapi_extra={"requestBody": _TAR})
    async def import_version(policy: str, request: Request) -> Json:
        found = service.find(policy)
        with transfer.scratch_file(found) as archive:
            await _receive(request, archive, transfer.max_import_bytes(found))
            return await to_thread(transfer.import_archive, found, archive)

    @router.get(
        "/policies/{policy:path}/versions/{version}/export", response_class=Response, responses={200: _TAR}
    )
    def export_version(policy: str, version: Version, merged: bool = False) -> Response:
        with transfer.scratch_file(found := service.find(policy)) as archive:
            transfer.export_archive(found, version, merged, archive)
            # An open file outlives its name, so nothing is left behind however the download ends.
            headers, file = {"content-length": str(archive.stat().st_size)}, archive.open("rb")
        return StreamingResponse(_chunks(file), headers=headers, media_type=_TAR_TYPE)

    @router.get("/policies/{policy:path}")
    def status(policy: str) -> Json:
        return admin.status(service, policy)

    @router.get("/inferences/{id}")
    def inference(id: str) -> Json:
        return inferences.look_up(service, id)

    return router


async def _receive(request: Request, path: Path, limit: int) -> None:
    with path.open("wb") as file:
        async for chunk in request.stream():
            if file.tell() + len(chunk) > limit:
                raise HTTPException(413, f"the archive is larger than {limit} bytes, and so than the model")
            await to_thread(file.write, chunk)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 20):
            yield chunk
