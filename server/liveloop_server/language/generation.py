"""A text request's path: policy, tokens, version, engine, log."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import cast

from liveloop_core.errors import InvalidRequest
from liveloop_core.ids import InferenceId
from liveloop_policies.language.distribution import is_greedy
from liveloop_policies.language.rollout import LanguageRequest, LanguageRollout
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_server.language.requests import CompletionRequest, TextRequest
from liveloop_server.service import Service

_LONG_TEXT = 8192  # characters; tokenising more on the event loop would stall every stream


@dataclass(frozen=True)
class Generation:
    id: InferenceId
    version: int
    request: TextRequest
    prompt_tokens: int
    rollout: LanguageRollout
    sampler: LanguageSampler


@asynccontextmanager
async def generate(service: Service, request: TextRequest) -> AsyncIterator[Generation]:
    policy, fixed_version = service.resolve(request.model)
    sampler = cast(LanguageSampler, policy.sampler)
    if request.n > (room := policy.config.max_running + policy.config.max_queue):
        raise InvalidRequest(f"n is {request.n}, but max_running and max_queue allow {room}", param="n")
    sampler.require_might_fit(request.characters)
    if request.characters > _LONG_TEXT:
        prompt = await asyncio.to_thread(request.token_ids, sampler.prompts)
    else:
        prompt = request.token_ids(sampler.prompts)
    settings = request.settings()
    continues_prompt = isinstance(request, CompletionRequest)
    work = LanguageRequest(prompt, settings, request.n, request.alternatives or 0, continues_prompt)
    greedy = is_greedy(settings) or request.top_k == 1 or request.top_p == 0
    inference_id = InferenceId(policy.name, request.n, request.metadata.capture == "true", greedy)
    async with policy.infer(work, inference_id, request.context(), fixed_version) as inference:
        rollout = cast(LanguageRollout, inference.rollout)
        yield Generation(inference_id, inference.version, request, len(prompt), rollout, sampler)
