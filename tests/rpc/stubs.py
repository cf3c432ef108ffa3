"""The generated stubs, as a user of the .proto files has them."""

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from liveloop_proto.v1.admin_pb2_grpc import AdminStub
from liveloop_proto.v1.inference_pb2 import ChatRequest
from liveloop_proto.v1.inference_pb2_grpc import InferenceStub
from tests.policies.helpers import NO_END
from tests.serving import HELLO, POLICY


class Stubs:
    def __init__(self, address, *options):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])
        self.inference, self.admin = InferenceStub(self.channel), AdminStub(self.channel)
        self.health = HealthStub(self.channel)

    def state(self, service=""):
        reply = self.health.Check(HealthCheckRequest(service=service))
        return HealthCheckResponse.ServingStatus.Name(reply.status)


def chat(**fields):
    return ChatRequest(**{"model": POLICY, "messages": HELLO, "max_tokens": 4, "logit_bias": NO_END} | fields)


def refusal(method, request, **options):
    """The status's name, the code, the param and the message."""
    with pytest.raises(grpc.RpcError) as caught:
        reply = method(request, **options)
        if isinstance(reply, grpc.Call):
            list(reply)
    error, trailers = caught.value, dict(caught.value.trailing_metadata() or ())
    cause = (trailers.get(f"liveloop-error-{part}") for part in ("code", "param"))
    return error.code().name, *cause, error.details()
