"""The gRPC server, from its start to its drain."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from grpc import aio
from grpc_reflection.v1alpha import reflection

from liveloop_core.errors import ConfigError
from liveloop_proto.v1 import admin_pb2, inference_pb2
from liveloop_server.access import Access
from liveloop_server.rest.bodies import MAX_BODY_BYTES
from liveloop_server.rpc import health
from liveloop_server.rpc.admin_methods import admin_methods
from liveloop_server.rpc.calls import Calls
from liveloop_server.rpc.inference_methods import inference_methods
from liveloop_server.service import Service

logger = logging.getLogger(__name__)

_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
_ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # By default a client that pings more than once in five minutes is cut off, in mid-generation too.
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
]
_LAST_BYTES_SECONDS = 2.0


@asynccontextmanager
async def serving_grpc(service: Service, access: Access, claim: socket.socket) -> AsyncIterator[Calls]:
    calls, names = Calls(), [_INFERENCE.full_name, _ADMIN.full_name]
    handlers = [
        calls.handler(_INFERENCE, inference_methods(service), access.admit_caller),
        calls.handler(_ADMIN, admin_methods(service), access.admit_admin),
        health.health_handler(service, calls, names),
    ]
    server = aio.server(handlers=handlers, options=_OPTIONS)
    reflection.enable_server_reflection([*names, health.NAME, reflection.SERVICE_NAME], server)
    address = _take_over(claim, server)
    await server.start()
    logger.info("listening on grpc://%s", address)
    try:
        yield calls
    finally:
        await server.stop(_LAST_BYTES_SECONDS)
        await calls.drain(_LAST_BYTES_SECONDS)  # those that were cancelled still log their records


def _take_over(claim: socket.socket, server: aio.Server) -> str:
    """gRPC cannot be handed a socket, so `claim` holds the port until the last moment."""
    host, port = claim.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    claim.close()
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigError(f"cannot listen on {host} port {port} for gRPC: another program took it") from None
    return address
