"""grpc.health.v1, which follows the replica's readiness."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from liveloop_server.rpc.calls import Calls
from liveloop_server.service import Service

NAME = "grpc.health.v1.Health"
_POLL_SECONDS = 0.1


def health_handler(service: Service, calls: Calls, names: Collection[str]) -> grpc.GenericRpcHandler:
    def status(name: str) -> HealthCheckResponse:
        if name and name not in names:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        if calls.is_draining or service.unready():
            return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
        return HealthCheckResponse(status=HealthCheckResponse.SERVING)

    async def check(request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        if (found := status(request.service)).status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"this server has {', '.join(names)}")
        return found

    async def watch(request: HealthCheckRequest, _: Any) -> AsyncIterator[HealthCheckResponse]:
        """Ends with the news of a drain, which it would otherwise hold up."""
        told, is_last = None, False
        while not is_last:
            is_last = calls.is_draining
            if (found := status(request.service)) != told:
                yield (told := found)
            await asyncio.sleep(0 if is_last else _POLL_SECONDS)

    codecs = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
    return grpc.method_handlers_generic_handler(
        NAME,
        {
            "Check": grpc.unary_unary_rpc_method_handler(check, *codecs),
            "Watch": grpc.unary_stream_rpc_method_handler(watch, *codecs),
        },
    )
