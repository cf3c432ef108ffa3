"""The routes that generate text."""

from fastapi import APIRouter, Request, Response

from liveloop_server.language.replies import ChatReply, CompletionReply
from liveloop_server.language.requests import ChatRequest, CompletionRequest
from liveloop_server.language.responses.reply import ResponsesReply
from liveloop_server.language.responses.request import ResponsesRequest
from liveloop_server.rest.bodies import read_json, takes
from liveloop_server.rest.generating import Generating
from liveloop_server.service import Service


def add_text_routes(router: APIRouter, service: Service) -> None:
    @router.post("/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat(request: Request) -> Response:
        return Generating(service, ChatRequest.check(await read_json(request)), ChatReply)

    @router.post("/completions", openapi_extra=takes(CompletionRequest))
    async def complete(request: Request) -> Response:
        return Generating(service, CompletionRequest.check(await read_json(request)), CompletionReply)

    @router.post("/responses", openapi_extra=takes(ResponsesRequest))
    async def respond(request: Request) -> Response:
        return Generating(service, ResponsesRequest.check(await read_json(request)), ResponsesReply)
