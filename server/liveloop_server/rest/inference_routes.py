"""The routes under /v1."""

from dataclasses import asdict
from typing import Any, cast

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from liveloop_policies.language.sampler import LanguageSampler
from liveloop_server.language.replies import ChatReply, CompletionReply
from liveloop_server.language.requests import ChatRequest, CompletionRequest
from liveloop_server.language.responses.reply import ResponsesReply
from liveloop_server.language.responses.request import ResponsesRequest
from liveloop_server.policy import Policy
from liveloop_server.rest.bodies import read_json, takes
from liveloop_server.rest.errors import envelope
from liveloop_server.rest.generating import Generating
from liveloop_server.rewards import RewardItem, check_rewards, take_rewards
from liveloop_server.service import Service

_REFUSALS = {"invalid_id": 404, "expired": 410}
_MISTAKES = ("unknown_name", "missing_index")  # the id itself is good


def inference_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat(request: Request) -> Response:
        return Generating(service, ChatRequest.check(await read_json(request)), ChatReply)

    @router.post("/completions", openapi_extra=takes(CompletionRequest))
    async def complete(request: Request) -> Response:
        return Generating(service, CompletionRequest.check(await read_json(request)), CompletionReply)

    @router.post("/responses", openapi_extra=takes(ResponsesRequest))
    async def respond(request: Request) -> Response:
        return Generating(service, ResponsesRequest.check(await read_json(request)), ResponsesReply)

    @router.post("/rewards", openapi_extra=takes(RewardItem | list[RewardItem]))
    async def reward(request: Request) -> Response:
        body = await read_json(request)
        receipts = await take_rewards(service, check_rewards(body))
        if isinstance(body, list):
            return JSONResponse(list(map(asdict, receipts)))
        (receipt,) = receipts
        if status := 400 if receipt.reason in _MISTAKES else _REFUSALS.get(receipt.status):
            return JSONResponse(
                asdict(receipt) | envelope(status, receipt.detail or "", receipt.status), status
            )
        return JSONResponse(asdict(receipt))

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(_model, service.policies.values()))}

    @router.get("/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        return _model(service.resolve(model)[0])

    return router


def _model(policy: Policy) -> dict[str, Any]:
    return {
        "id": policy.name,
        "object": "model",
        "created": policy.started_ms // 1000,
        "owned_by": "liveloop",
        "max_model_len": cast(LanguageSampler, policy.sampler).max_context,
        "policy_version": policy.versions.live,
    }
