"""A language policy's answer to a row."""

import base64

from liveloop_core.datasets import Prompt
from liveloop_core.graders.grading import Json
from liveloop_server.language.generation import generate
from liveloop_server.language.requests import ChatRequest, CompletionRequest, TextRequest
from liveloop_server.language.transcripts import describe_answer, describe_request
from liveloop_server.service import Service


async def answer_prompt(service: Service, policy: str, row: Prompt, seed: int, version: int) -> Json:
    fields = row.options | {"model": f"{policy}@{version}", "seed": seed, "metadata": {"capture": False}}
    request: TextRequest = (
        CompletionRequest.check(fields | {"prompt": row.content})
        if isinstance(row.content, str)
        else ChatRequest.check(fields | {"messages": row.content})
    )
    async with generate(service, request, is_graded=True) as generation:
        pieces = [piece async for piece in generation.rollout.events()]
    ending = {"id": str(generation.id), "finish_reason": pieces[-1].finish_reason}
    asked = describe_request(request, generation.sampler)
    if generation.pictures:
        asked["pictures"] = [base64.b64encode(file).decode() for file in generation.pictures]
    return asked | describe_answer(pieces) | ending
