"""The routes under /v1."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from liveloop_server.access import Access
from liveloop_server.policy import Policy
from liveloop_server.rest.acting import ActBody, read_steps, write_reply
from liveloop_server.rest.bodies import read_json, takes
from liveloop_server.rest.errors import envelope, speaks_anthropic
from liveloop_server.rest.resets import call_on_reset
from liveloop_server.rewards import RewardItem, check_rewards, take_rewards
from liveloop_server.service import Service

_REFUSALS = {"invalid_id": 404, "expired": 410}
# The id itself is good.
_MISTAKES = (
    "unknown_name",
    "missing_index",
    "belongs_in_next_step",
    "not_correctable",
    "not_replaceable",
    "reserved_name",
    "takes_no_text",
    "takes_only_a_pick",
)
_TEXT_PATHS = ("/chat/completions", "/completions", "/responses", "/messages", "/messages/count_tokens")


def inference_routes(service: Service, access: Access) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def refuse(resolve: Callable[[str], object], *paths: str) -> None:
        async def say_why(request: Request) -> None:
            body = await read_json(request)
            resolve(str(body.get("model", "") if isinstance(body, dict) else ""))

        for path in paths:
            router.post(path, include_in_schema=False)(say_why)

    if service.has_language:
        from liveloop_server.rest.text_routes import add_text_routes

        add_text_routes(router, service)
    else:
        refuse(service.resolve_language, *_TEXT_PATHS)
    if service.has_media:
        from liveloop_server.rest.media_routes import add_media_routes

        add_media_routes(router, service)
    else:
        refuse(service.resolve_media, "/images/generations", "/images/edits", "/videos")

    @router.post("/policies/{policy}/act", openapi_extra=takes(ActBody))
    async def act(policy: str, request: Request) -> Response:
        body = await read_json(request)
        found, version = service.resolve_control(policy)
        steps = read_steps(ActBody.check(body), found)
        access.admit_steps(request.headers, steps.episode_ids, steps.capture)
        reply = await found.act(steps, version)
        if found.values_silence and await request.is_disconnected():
            found.note_unread(reply.actions.ids)
        elif found.values_silence:
            call_on_reset(request.scope, partial(found.note_unread, reply.actions.ids))
        return Response(write_reply(reply, found.sampler.spaces), media_type="application/json")

    @router.get("/models")
    async def models(request: Request) -> dict[str, Any]:
        policies = service.policies.values()
        named = [(policy.name, policy) for policy in policies]
        named += [(name, policy) for policy in policies for name in policy.config.other_names]
        listed = [_model(request, name, policy) for name, policy in named]
        if speaks_anthropic(request):
            return {"data": listed, "has_more": False, "first_id": named[0][0], "last_id": named[-1][0]}
        return {"object": "list", "data": listed}

    @router.get("/models/{model:path}")
    async def model(model: str, request: Request) -> dict[str, Any]:
        policy, _ = service.resolve(model)
        return _model(request, model if model in policy.config.other_names else policy.name, policy)

    return router


def reward_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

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

    return router


def _model(request: Request, name: str, policy: Policy) -> dict[str, Any]:
    common = {"id": name, "policy_version": policy.versions.live}
    created = policy.started_ms // 1000
    if speaks_anthropic(request):
        return common | {
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": policy.max_context,
            "max_tokens": policy.max_context,
        }
    return common | {
        "object": "model",
        "created": created,
        "owned_by": "liveloop",
        "max_model_len": policy.max_context,
    }
