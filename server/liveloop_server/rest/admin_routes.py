"""The routes under /admin. A policy may be named by its model's id, which holds a slash."""

from asyncio import to_thread
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, get_args

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse

from liveloop_core.log.queries import EventKind
from liveloop_server import admin, transfer
from liveloop_server.admin import DEFAULT_EVENTS_LISTED, MAX_EVENTS_LISTED, MAX_VERSIONS_LISTED, Json
from liveloop_server.admin_requests import (
    Delete,
    ExportLog,
    Learn,
    LearnFrom,
    Promote,
    Reload,
    Retrain,
    Rollback,
    Version,
)
from liveloop_server.learning import starting
from liveloop_server.learning.progress import catch_up
from liveloop_server.learning.retraining import retrain
from liveloop_server.privacy.deleting import delete
from liveloop_server.privacy.exporting import export_log
from liveloop_server.privacy.lineage import lineage
from liveloop_server.privacy.retiring import retire_policy
from liveloop_server.release import moving
from liveloop_server.release.conditions import Conditions
from liveloop_server.rest.bodies import read_json, takes
from liveloop_server.service import Service
from liveloop_server.validation import Checked

_TAR_TYPE = "application/x-tar"
_TAR = {"content": {_TAR_TYPE: {"schema": {"type": "string", "format": "binary"}}}}
_FILE = {"content": {"*/*": {"schema": {"type": "string", "format": "binary"}}}}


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

    def list_stream(kind: EventKind) -> None:
        @router.get(f"/policies/{{policy:path}}/{kind}", name=kind)
        def events(
            policy: str,
            limit: Annotated[int, Query(ge=1, le=MAX_EVENTS_LISTED)] = DEFAULT_EVENTS_LISTED,
            after: str | None = None,
            before: str | None = None,
        ) -> Json:
            return admin.events(service.find(policy), kind, limit, after, before)

    for kind in get_args(EventKind):
        list_stream(kind)

    @router.get("/policies/{policy:path}/versions/{version}/lineage")
    def version_lineage(policy: str, version: Version) -> Json:
        return lineage(service.find_stored(policy), version)

    @router.get("/policies/{policy:path}/log", response_class=Response, responses={200: _FILE})
    def log(policy: str, asked: Annotated[ExportLog, Query()]) -> Response:
        with transfer.scratch_file(found := service.find_stored(policy)) as path:
            return _download(path, export_log(service, found, path, **asked.model_dump()))

    @router.post("/policies/{policy:path}/delete", openapi_extra=takes(Delete))
    async def delete_records(policy: str, request: Request) -> Json:
        asked = Delete.check(await read_json(request))
        found = await to_thread(service.find_stored, policy)
        return await to_thread(delete, service, found, asked.user, asked.episode_id)

    @router.post("/policies/{policy:path}/learn", openapi_extra={"requestBody": _FILE})
    async def learn(policy: str, asked: Annotated[Learn, Query()], request: Request) -> Json:
        found = service.find(policy)
        with transfer.scratch_file(found) as path:
            await _receive(request, path, *starting.file_limit(found))
            return await to_thread(starting.learn_file, found, path, asked)

    @router.post("/policies/{policy:path}/learn-from", openapi_extra=takes(LearnFrom))
    async def learn_from(policy: str, request: Request) -> Json:
        asked = LearnFrom.check(await read_json(request))
        return await to_thread(starting.learn_from, service.find(policy), asked.source)

    @router.post("/policies/{policy:path}/retrain", openapi_extra=takes(Retrain))
    async def retrain_without(policy: str, request: Request) -> Json:
        asked = Retrain.check(await read_json(request))
        return await to_thread(retrain, service, service.find(policy), asked)

    @router.get("/policies/{policy:path}/catch-ups/{id}")
    def catch_up_state(policy: str, id: str) -> Json:
        return catch_up(service.find(policy), id)

    @router.post("/policies/{policy:path}/retire")
    async def retire(policy: str, request: Request) -> Json:
        Checked.check(await read_json(request, empty={}))
        return await to_thread(retire_policy, service, policy)

    @router.post("/policies/{policy:path}/pause")
    async def pause(policy: str, request: Request) -> Json:
        Checked.check(await read_json(request, empty={}))
        return await to_thread(moving.pause, service.find(policy))

    @router.post("/policies/{policy:path}/promote", openapi_extra=takes(Promote, required=False))
    async def promote(policy: str, request: Request) -> Json:
        asked = Promote.check(await read_json(request, empty={}))
        return await to_thread(moving.promote, service.find(policy), asked.version, asked)

    @router.post("/policies/{policy:path}/reload", openapi_extra=takes(Reload))
    async def reload(policy: str, request: Request) -> Json:
        asked = Reload.check(await read_json(request))
        return await to_thread(moving.reload, service.find(policy), asked.version, asked)

    @router.post("/policies/{policy:path}/rollback", openapi_extra=takes(Rollback, required=False))
    async def rollback(policy: str, request: Request) -> Json:
        asked = Rollback.check(await read_json(request, empty={}))
        return await to_thread(moving.rollback, service.find(policy), asked.to, asked.stage, asked.pin, asked)

    @router.post("/policies/{policy:path}/resume", openapi_extra=takes(Conditions, required=False))
    async def resume(policy: str, request: Request) -> Json:
        asked = Conditions.check(await read_json(request, empty={}))
        return await to_thread(moving.resume, service.find(policy), asked)

    @router.post("/policies/{policy:path}/import", openapi_extra={"requestBody": _TAR})
    async def import_version(policy: str, request: Request) -> Json:
        found = service.find(policy)
        with transfer.scratch_file(found) as archive:
            limit = transfer.max_import_bytes(found)
            await _receive(
                request, archive, limit, f"the archive is larger than {limit} bytes, and so than the model"
            )
            return await to_thread(transfer.import_archive, found, archive)

    @router.get(
        "/policies/{policy:path}/versions/{version}/export", response_class=Response, responses={200: _TAR}
    )
    def export_version(policy: str, version: Version, merged: bool = False, onnx: bool = False) -> Response:
        with transfer.scratch_file(found := service.find(policy)) as archive:
            transfer.export_archive(found, version, merged, archive, onnx)
            return _download(archive, _TAR_TYPE)

    @router.get("/policies/{policy:path}")
    def status(policy: str) -> Json:
        return admin.status(service, policy)

    return router


async def _receive(request: Request, path: Path, limit: int, too_large: str) -> None:
    with path.open("wb") as file:
        async for chunk in request.stream():
            if file.tell() + len(chunk) > limit:
                raise HTTPException(413, too_large)
            await to_thread(file.write, chunk)


def _download(path: Path, media_type: str) -> Response:
    """An open file outlives its name, so nothing is left behind however the download ends."""
    headers = {"content-length": str(path.stat().st_size)}
    return StreamingResponse(_chunks(path.open("rb")), headers=headers, media_type=media_type)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 20):
            yield chunk
