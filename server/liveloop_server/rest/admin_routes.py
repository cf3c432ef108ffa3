"""The routes under /admin. A policy may be named by its model's id, which holds a slash."""

from asyncio import to_thread
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import Field

from liveloop_server import admin
from liveloop_server.admin import MAX_VERSIONS_LISTED, Json
from liveloop_server.rest.bodies import read_json, takes
from liveloop_server.service import Service
from liveloop_server.validation import Checked

Version = Annotated[int, Field(ge=0, lt=2**32)]


class Reload(Checked):
    version: Version


class Rollback(Checked):
    to: Version | None = None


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

    @router.post("/policies/{policy:path}/reload", openapi_extra=takes(Reload))
    async def reload(policy: str, request: Request) -> Json:
        return await to_thread(
            admin.reload, service.find(policy), Reload.check(await read_json(request)).version
        )

    @router.post("/policies/{policy:path}/rollback", openapi_extra=takes(Rollback, required=False))
    async def rollback(policy: str, request: Request) -> Json:
        to = Rollback.check(await read_json(request, empty={})).to
        return await to_thread(admin.rollback, service.find(policy), to)

    @router.post("/policies/{policy:path}/resume")
    async def resume(policy: str, request: Request) -> Json:
        Checked.check(await read_json(request, empty={}))
        return await to_thread(admin.resume, service.find(policy))

    @router.get("/policies/{policy:path}")
    def status(policy: str) -> Json:
        return admin.status(service, policy)

    @router.get("/inferences/{id}")
    def inference(id: str) -> Json:
        return admin.inference(service, id)

    return router
