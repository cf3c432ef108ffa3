"""The methods of liveloop.v1.Inference."""

from collections.abc import Callable
from typing import Any, cast

from google.protobuf.message import Message

from liveloop_policies.language.sampler import LanguageSampler
from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_server.language.generation import generate
from liveloop_server.language.replies import ChatReply, CompletionReply, Reply
from liveloop_server.language.requests import TextRequest
from liveloop_server.policy import Policy
from liveloop_server.rewards import check_rewards, take_rewards
from liveloop_server.rpc.calls import Call, Method
from liveloop_server.rpc.language import chat_request, completion_request, reply_fields
from liveloop_server.rpc.messages import read
from liveloop_server.service import Service


def inference_methods(service: Service) -> dict[str, Method]:
    def generating(
        check: Callable[[Any, bool], TextRequest], shape: type[Reply], sent: type[Message], stream: bool
    ) -> Method:
        async def method(request: Message, call: Call) -> None:
            """A deadline or a cancellation cancels this task, which ends the generation."""
            async with generate(service, check(request, stream)) as generation:

                async def deliver(part: dict[str, Any]) -> None:
                    await call.send(sent(**reply_fields(part, generation.id.created_ms)))
                    generation.rollout.mark_delivered()

                if stream:
                    async for chunk in shape(generation).chunks():
                        await deliver(chunk)
                else:
                    await deliver(await shape(generation).whole())

        return method

    async def send_rewards(request: pb.SendRewardsRequest, _: Call) -> Message:
        receipts = await take_rewards(service, check_rewards(list(map(read, request.rewards))))
        return pb.SendRewardsResponse(
            receipts=[
                pb.RewardReceipt(status=receipt.status.upper(), reason=receipt.reason, detail=receipt.detail)
                for receipt in receipts
            ]
        )

    async def list_models(request: pb.ListModelsRequest, _: Call) -> Message:
        return pb.ListModelsResponse(models=map(_model, service.policies.values()))

    async def get_model(request: pb.GetModelRequest, _: Call) -> Message:
        return _model(service.resolve(request.model)[0])

    return {
        "Chat": generating(chat_request, ChatReply, pb.ChatResponse, stream=False),
        "StreamChat": generating(chat_request, ChatReply, pb.ChatChunk, stream=True),
        "Complete": generating(completion_request, CompletionReply, pb.CompletionResponse, stream=False),
        "StreamComplete": generating(completion_request, CompletionReply, pb.CompletionChunk, stream=True),
        "SendRewards": send_rewards,
        "ListModels": list_models,
        "GetModel": get_model,
    }


def _model(policy: Policy) -> pb.Model:
    return pb.Model(
        id=policy.name,
        created_ms=policy.started_ms,
        policy_version=policy.versions.live,
        max_model_len=cast(LanguageSampler, policy.sampler).max_context,
    )
