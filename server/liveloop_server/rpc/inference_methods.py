"""The methods of liveloop.v1.Inference."""

from functools import partial
from typing import Any

from google.protobuf.message import Message

from liveloop_core.errors import NotFound
from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_server.policy import Policy
from liveloop_server.reward_items import check_rewards
from liveloop_server.rewards import take_rewards
from liveloop_server.rpc.acting import read_steps, write_reply
from liveloop_server.rpc.calls import Call, Method, unless_heard
from liveloop_server.rpc.messages import read
from liveloop_server.service import Service


def inference_methods(service: Service) -> dict[str, Method]:
    async def act(request: pb.ActRequest | None, call: Call) -> None:
        while request is not None:
            policy, version = service.resolve_control(request.policy)
            reply = await policy.act(read_steps(request, policy), version)
            with unless_heard(partial(policy.note_unread, reply.actions.ids)):
                await call.send(write_reply(reply, policy.sampler.spaces))
            request = await call.receive_when_idle()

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
        **_text_methods(service),
        **_media_methods(service),
        "Act": act,
        "SendRewards": send_rewards,
        "ListModels": list_models,
        "GetModel": get_model,
    }


def _text_methods(service: Service) -> dict[str, Method]:
    async def refuse(request: Any, _: Call) -> None:
        service.resolve_language(request.model)

    if not service.has_language:
        return dict.fromkeys(("Chat", "StreamChat", "Complete", "StreamComplete"), refuse)
    from liveloop_server.rpc.text_methods import text_methods

    return text_methods(service)


def _media_methods(service: Service) -> dict[str, Method]:
    async def refuse(request: Any, _: Call) -> None:
        if isinstance(request, pb.MediaRequest):
            service.resolve_media(request.model)
        raise NotFound("no such video: this server makes none", param="id")

    if not service.has_media:
        return dict.fromkeys(
            ("GenerateImages", "EditImages", "CreateVideo", "GetVideo", "CancelVideo", "DownloadVideo"),
            refuse,
        )
    from liveloop_server.rpc.media_methods import media_methods

    return media_methods(service)


def _model(policy: Policy) -> pb.Model:
    return pb.Model(
        id=policy.name,
        created_ms=policy.started_ms,
        policy_version=policy.versions.live,
        max_model_len=policy.max_context,
    )
