"""A text request's path: policy, tokens, version, engine, log."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import cast

from liveloop_core.errors import InvalidRequest
from liveloop_core.log.ids import InferenceId
from liveloop_core.units import now_ms
from liveloop_policies.language.distribution import is_greedy
from liveloop_policies.language.rollout import LanguageRollout
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_proto.v1.record_pb2 import TokenSampling
from liveloop_server.exploration import explores
from liveloop_server.language.policy import Order
from liveloop_server.language.requests import SamplingRequest
from liveloop_server.language.transcripts import for_graders
from liveloop_server.policy import Policy
from liveloop_server.service import Service

_LONG_TEXT = 8192  # characters; tokenising more on the event loop would stall every stream


@dataclass(frozen=True)
class Generation:
    id: InferenceId
    version: int
    request: SamplingRequest
    prompt_tokens: int
    rollout: LanguageRollout
    sampler: LanguageSampler
    policy: Policy
    pictures: list[bytes]  # a PNG of each, if it is captured or graded

    def note_unread(self) -> None:
        self.policy.note_unread([str(self.id)])


@asynccontextmanager
async def generate(
    service: Service, request: SamplingRequest, *, is_graded: bool = False
) -> AsyncIterator[Generation]:
    policy, fixed_version = service.resolve_language(request.model)
    sampler = cast(LanguageSampler, policy.sampler)
    if unset := {k: v for k, v in sampler.sampling_defaults.items() if k not in request.model_fields_set}:
        request = request.model_copy(update=unset)
    is_captured, explore = request.metadata.is_captured(policy.name, policy.config), policy.config.explore
    chance = 1.0 if not _is_greedy(request) else explore.share if is_captured else 0.0
    is_sampled = explores(policy.name, request.metadata.episode_id, chance)
    if is_sampled and _is_greedy(request):
        request = _sampling(request, explore.temperature)
    try:
        sampler.prompts.require_might_fit(characters := request.characters)
        began_ms = now_ms()
        async with policy.pictures.taken(request.pictures, is_captured or is_graded) as (seen, files):
            is_quick = request.is_plain and characters <= _LONG_TEXT and not seen
            work = request.work(sampler) if is_quick else await asyncio.to_thread(request.work, sampler, seen)
            if work.n > (room := policy.config.max_running + policy.config.max_queue):
                raise InvalidRequest(f"n is {work.n}, but max_running and max_queue allow {room}", param="n")
            # A deletion that is sent while its pictures are fetched must cover it.
            inference_id = InferenceId(policy.name, work.n, is_captured, not is_sampled, created_ms=began_ms)
            uploads = files if is_captured else []
            order = Order(work, inference_id, request.context(), fixed_version, chance, uploads=uploads)
            async with policy.infer(for_graders(order, request, policy)) as inference:
                rollout = cast(LanguageRollout, inference.rollout)
                yield Generation(
                    inference_id,
                    inference.version,
                    request,
                    len(work.prompt),
                    rollout,
                    sampler,
                    policy,
                    files,
                )
    except InvalidRequest as error:
        raise request.reword(error) from None
    if is_captured:
        await service.outbox.secure()


def _is_greedy(request: SamplingRequest) -> bool:
    is_cold = is_greedy(TokenSampling(temperature=request.temperature))
    return is_cold or request.top_k == 1 or request.top_p == 0


def _sampling(request: SamplingRequest, temperature: float) -> SamplingRequest:
    """Without whatever made it greedy."""
    top_k, top_p = 0 if request.top_k == 1 else request.top_k, request.top_p or 1.0
    return request.model_copy(update={"temperature": temperature, "top_k": top_k, "top_p": top_p})
