"""The gRPC transport."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode, aio

from liveloop._archives import Upload
from liveloop._messages import read_reply, write_request
from liveloop._transport import Call, Target
from liveloop._types import Json, LiveloopError
from liveloop_proto.v1 import admin_pb2, inference_pb2

DEFAULT_PORT = 50051

_METHODS = {
    method.name: method
    for file in (inference_pb2.DESCRIPTOR, admin_pb2.DESCRIPTOR)
    for service in file.services_by_name.values()
    for method in service.methods
}
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.FAILED_PRECONDITION: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
}


class Grpc:
    def __init__(self, target: Target) -> None:
        self._target, self._channel = target, _open(grpc, target)

    def send(self, call: Call) -> Any:
        """`Act` too: a stream of one message is the same on the wire, and has a deadline of its own."""
        with _reaching(self._target):
            return read_reply(call, _start(self._channel.unary_unary, self._target, call))

    def stream(self, call: Call) -> Generator[Json, None, None]:
        with closing(self._replies(call, "Stream")) as replies:
            for reply in replies:
                yield read_reply(call, reply)

    def upload(self, call: Call, body: Upload) -> Json:
        kind: Any = GetMessageClass(_METHODS[call.method].input_type)
        first = write_request(Call(call.method, call.fields | {"size": body.size}), kind)
        failures: list[LiveloopError] = []

        def messages() -> Iterator[Message]:
            """gRPC would swallow an error. The stream ends short instead, which the server refuses."""
            yield first
            try:
                yield from (kind(data=chunk) for chunk in body)
            except LiveloopError as error:
                failures.append(error)

        try:
            with _reaching(self._target):
                reply = _start(self._channel.stream_unary, self._target, call, requests=messages())
        except LiveloopError as error:
            raise (failures[0] if failures else error) from None
        return dict(read_reply(call, reply))

    def download(self, call: Call) -> Generator[bytes, None, None]:
        with closing(self._replies(call)) as replies:
            for reply in replies:
                yield reply.data

    def close(self) -> None:
        self._channel.close()

    def _replies(self, call: Call, prefix: str = "") -> Generator[Any, None, None]:
        with _reaching(self._target):
            replies = _start(self._channel.unary_stream, self._target, call, prefix)
            try:
                yield from replies
            finally:
                replies.cancel()


class AsyncGrpc:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._opened: aio.Channel | None = None

    async def send(self, call: Call) -> Any:
        with _reaching(self._target):
            return read_reply(call, await _start(self._channel().unary_unary, self._target, call))

    async def stream(self, call: Call) -> AsyncGenerator[Json, None]:
        with _reaching(self._target):
            replies = _start(self._channel().unary_stream, self._target, call, "Stream")
            try:
                while (reply := await replies.read()) is not aio.EOF:
                    yield read_reply(call, reply)
            finally:
                replies.cancel()

    async def aclose(self) -> None:
        if self._opened:
            await self._opened.close()

    def _channel(self) -> aio.Channel:
        """Opened on first use, as it belongs to the loop that is running then."""
        self._opened = self._opened or _open(aio, self._target)
        return self._opened


def _open(flavour: Any, target: Target) -> Any:
    address = target.parts.netloc + (f":{DEFAULT_PORT}" if target.port is None else "")
    options = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", int(target.is_remote)),
        # Calls fail at once until the next attempt to connect, which by default can be two minutes off.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if target.parts.scheme == "grpcs":
        trusted = grpc.ssl_channel_credentials(target.ca_file.read_bytes() if target.ca_file else None)
        return flavour.secure_channel(f"dns:///{address}", trusted, options)
    return flavour.insecure_channel(f"dns:///{address}", options)


def _start(
    arity: Any, target: Target, call: Call, prefix: str = "", requests: Iterator[Message] | None = None
) -> Any:
    method = _METHODS[prefix + call.method]
    takes, gives = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    service = method.containing_service
    stub = arity(f"/{service.full_name}/{method.name}", takes.SerializeToString, gives.FromString)
    return stub(
        requests or write_request(call, takes),
        metadata=tuple(target.credentials(call.method, service.name == "Admin").items()),
        timeout=target.timeout_of(call),
    )


@contextmanager
def _reaching(target: Target) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _failure(target, error) from error


def _failure(target: Target, error: Any) -> LiveloopError:
    status, message = error.code(), error.details() or error.code().name
    trailers = dict(iter(error.trailing_metadata() or ()))
    code, param = trailers.get("liveloop-error-code"), trailers.get("liveloop-error-param")
    if code == "too_large" or (status is StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message):
        return LiveloopError(message, status=413, code="too_large")
    if not code:
        return target.silence(message)
    return LiveloopError(
        message, status=_STATUSES.get(status, 500), code=code, param=param and unquote(param)
    )
