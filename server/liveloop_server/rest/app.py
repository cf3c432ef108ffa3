"""The FastAPI application."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request

from liveloop_core.errors import Unavailable
from liveloop_server.access import Access, Role
from liveloop_server.dashboard.routes import dashboard_routes
from liveloop_server.monitoring.endpoint import metrics_routes
from liveloop_server.monitoring.figures import replica_registry
from liveloop_server.monitoring.traffic import Traffic
from liveloop_server.rest.admin_routes import admin_routes
from liveloop_server.rest.bodies import document_bodies
from liveloop_server.rest.compare_routes import compare_routes
from liveloop_server.rest.errors import answer_errors
from liveloop_server.rest.explore_routes import explore_routes
from liveloop_server.rest.inference_routes import inference_routes, reward_routes
from liveloop_server.rest.measuring import Measuring
from liveloop_server.rest.token_routes import token_routes
from liveloop_server.service import Service


def create_app(service: Service, access: Access, traffic: Traffic) -> FastAPI:
    # The interactive pages would load scripts from other hosts.
    app = FastAPI(title="liveloop", version=version("liveloop"), docs_url=None, redoc_url=None)

    def needs(role: Role) -> list[Any]:
        async def admit(request: Request) -> None:
            access.admit(role, request.headers, is_get=request.method in ("GET", "HEAD"))

        return [Depends(admit)]

    @app.get("/healthz")
    async def alive() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/health")  # vLLM's name for it
    @app.get("/ping")  # and SageMaker's
    @app.post("/ping")
    @app.get("/readyz")
    async def ready() -> dict[str, str]:
        if waiting := service.unready():
            raise Unavailable(f"{', '.join(waiting)} cannot be served now: the server's log says why")
        return {"status": "ok"}

    @app.get("/version")
    async def own_version() -> dict[str, str]:
        return {"version": app.version}

    app.include_router(inference_routes(service, access), dependencies=needs("api"))
    app.include_router(token_routes(service), dependencies=needs("api"))
    app.include_router(reward_routes(service), dependencies=needs("reward"))
    app.include_router(explore_routes(service), dependencies=needs("admin"))
    app.include_router(compare_routes(service), dependencies=needs("admin"))
    # After those, since its route for the status takes any path for a policy's name.
    app.include_router(admin_routes(service), dependencies=needs("admin"))
    app.include_router(metrics_routes(replica_registry(service, traffic), access))
    app.include_router(dashboard_routes())
    app.add_middleware(Measuring, traffic=traffic)
    answer_errors(app)
    document_bodies(app)
    return app
