"""What every call goes through: its key, its refusal, its metrics, and the count that draining waits on."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc import aio

from liveloop_core.errors import InvalidRequest, Unavailable
from liveloop_proto.v1.inference_pb2 import ActRequest
from liveloop_server.access import Access, Role
from liveloop_server.monitoring.traffic import Traffic, Visit, note_status
from liveloop_server.rpc.errors import refuse
from liveloop_server.rpc.messages import Generating, add_labels
from liveloop_server.tracing import start_notes, trace_rpc


class Call:
    def __init__(
        self, context: aio.ServicerContext[bytes, bytes], route: str, takes: type[Message], calls: "Calls"
    ) -> None:
        self._context, self._route, self._takes, self._calls = context, route, takes, calls
        self.metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        self._visit: Visit | None = Visit()
        self._notes = start_notes()

    async def receive(self) -> Any:
        """The next request, or None after the last."""
        data = await self._context.read()
        try:
            request = self._takes.FromString(data) if isinstance(data, bytes) else None
        except DecodeError:
            raise InvalidRequest(f"the message is not a {self._takes.DESCRIPTOR.full_name}") from None
        if request is not None:
            self._visit = self._visit or Visit()
        if isinstance(request, ActRequest):
            capture = request.capture or not request.HasField("capture")
            self._calls.access.admit_steps(self.metadata, request.episode_ids, capture)
        if isinstance(request, Generating):
            add_labels(request, self._context.invocation_metadata() or ())
        return request

    async def receive_when_idle(self) -> Any:
        """For a stream that may stay open for ever, which a drain must not wait for.

        Each of its messages counts as a request.
        """
        note_status(200)
        self.count()
        with self._calls.resting():
            request = await self.receive()
        if request is not None:
            self._calls.require_open()
        return request

    def count(self) -> None:
        if self._visit:
            self._calls.traffic.count(self._route, self._visit)
            trace_rpc(self._notes, self._visit, self._route, self.metadata)
            self._visit = None

    async def send(self, message: Message) -> None:
        """Returns only if the message went out."""
        try:
            await self._context.write(message.SerializeToString())
        except aio.InternalError:
            raise _HungUp from None


@contextmanager
def unless_heard(on_unread: Callable[[], None]) -> Iterator[None]:
    """Calls it if the call is cancelled, or passes its deadline, within the block."""
    try:
        yield
    except (asyncio.CancelledError, _HungUp):
        on_unread()
        raise


class _HungUp(Exception):
    pass


# Takes the first request. It returns its reply, or sends what it has to say itself.
Method = Callable[[Any, Call], Awaitable[Message | None]]


class Calls:
    def __init__(self, access: Access, traffic: Traffic) -> None:
        self.access, self.traffic = access, traffic
        self._under_way = 0
        self.is_draining = False

    def handler(
        self, service: ServiceDescriptor, methods: Mapping[str, Method], role: Callable[[str], Role]
    ) -> grpc.GenericRpcHandler:
        """All are served as two-way streams, which is the same on the wire. That way a key is checked before
        a message is read, and a method learns whether its reply was sent."""
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method.name: grpc.stream_stream_rpc_method_handler(
                self._guarded(methods[method.name], method, role(method.name))
            )
            for method in service.methods
        }
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, and wait for those under way."""
        self.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._under_way:
                    await asyncio.sleep(0.02)

    def require_open(self) -> None:
        if self.is_draining:
            raise Unavailable("this replica is shutting down")

    @contextmanager
    def resting(self) -> Iterator[None]:
        self._under_way -= 1
        try:
            yield
        finally:
            self._under_way += 1

    def _guarded(self, method: Method, described: MethodDescriptor, role: Role) -> Any:
        route = f"{described.containing_service.full_name}/{described.name}"
        takes = GetMessageClass(described.input_type)

        async def answer(_: object, context: aio.ServicerContext[bytes, bytes]) -> None:
            call = Call(context, route, takes, self)
            self._under_way += 1
            try:
                self.access.admit(role, call.metadata)
                self.require_open()
                if (request := await call.receive()) is None:
                    raise InvalidRequest("the call ended without a request")
                if (reply := await method(request, call)) is not None:
                    await call.send(reply)
                note_status(200)
            except _HungUp:
                pass
            except Exception as error:
                await refuse(context, error)
            finally:
                self._under_way -= 1
                call.count()

        return answer
