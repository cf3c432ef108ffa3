"""A text request's path: policy, tokens, version, engine, log."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import cast

from liveloop_core.errors import InvalidRequest
from liveloop_core.log.ids import InferenceId
from liveloop_core.units import now_ms
from liveloop_policies.language.distribution import is_greedy
from liveloop_policies.language.rollout import LanguageRequest, LanguageRollout
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_policies.language.sight import Seen
from liveloop_proto.v1.record_pb2 import TokenSampling
from liveloop_server.exploration import explores
from liveloop_server.language.joined_rollouts import JoinedRollouts
from liveloop_server.language.linking import linked
from liveloop_server.language.policy import LanguagePolicy, Order
from liveloop_server.language.sampling_request import SamplingRequest
from liveloop_server.language.transcripts import for_graders
from liveloop_server.naming import naming
from liveloop_server.policy import Policy
from liveloop_server.service import Service

_LONG_TEXT = 8192  # characters; tokenising more on the event loop would stall every stream


@dataclass(frozen=True)
class Prompted:
    """One of a request's prompts. Each has a record of its own."""

    id: InferenceId
    version: int
    tokens: list[int]


@dataclass(frozen=True)
class Generation:
    id: InferenceId
    request: SamplingRequest
    prompts: list[Prompted]
    rollout: LanguageRollout | JoinedRollouts
    sampler: LanguageSampler
    policy: Policy
    pictures: list[bytes]  # a PNG of each, if it is captured or graded

    @property
    def version(self) -> int:
        return self.prompts[0].version

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)

    def note_unread(self) -> None:
        self.policy.note_unread(str(prompt.id) for prompt in self.prompts)


@asynccontextmanager
async def generate(
    service: Service, request: SamplingRequest, *, is_graded: bool = False, began_ms: int | None = None
) -> AsyncIterator[Generation]:
    """`began_ms` is for a request that has taken its history from stored responses."""
    if not request.model:
        request = request.model_copy(update={"model": only_model(service)})
    policy, fixed_version = service.resolve_language(request.model)
    sampler = cast(LanguageSampler, policy.sampler)
    request = _with_defaults(request, sampler)
    is_captured = request.wants_answer and request.metadata.is_captured(policy.name, policy.config)
    explore = policy.config.explore
    chance = 1.0 if not _is_greedy(request) else explore.share if is_captured else 0.0
    is_sampled = explores(policy.name, request.metadata.episode_id, chance)
    if is_sampled and _is_greedy(request):
        request = _sampling(request, explore.temperature)
    try:
        each = request.each_prompt()
        sampler.prompts.require_might_fit(max(own.characters for own in each))
        since_ms = began_ms or now_ms()
        async with policy.pictures.taken(request.pictures, is_captured or is_graded) as (seen, files):

            def prepare() -> tuple[InferenceId, list[Order]]:
                """All that reads the whole request. Blocks."""
                works = _prepare(each, policy, seen)
                request.require_reply_fits(sum(len(work.prompt) for work in works))
                # A deletion that is sent while its pictures are fetched must cover it.
                first_id = InferenceId(
                    policy.name, works[0].n, is_captured, not is_sampled, created_ms=since_ms
                )
                inference_id = first_id.for_prompts(len(works))
                uploads = files if is_captured else []
                orders = []
                for own, work, own_id in zip(each, works, inference_id.parts(), strict=True):
                    order = Order(work, own_id, own.context(), fixed_version, chance, uploads=uploads)
                    orders.append(linked(for_graders(order, own, policy), own, policy))
                return inference_id, orders

            is_quick = request.is_plain and request.characters <= _LONG_TEXT and not seen
            inference_id, orders = prepare() if is_quick else await asyncio.to_thread(prepare)
            async with _inferring(policy, orders) as (prompts, rollout):
                # Only now, so that a request which is refused does not take the name from an earlier try.
                with naming(service.outbox, policy.config, inference_id, request.request_id):
                    yield Generation(inference_id, request, prompts, rollout, sampler, policy, files)
    except InvalidRequest as error:
        raise request.reword(error) from None
    if is_captured:
        await service.outbox.secure()


def only_model(service: Service) -> str:
    """For a request that names none, as vLLM's clients may, since it serves one."""
    names = [policy.name for policy in service.language_policies]
    if len(names) != 1:
        raise InvalidRequest(f"model is required: this server has {', '.join(names)}", param="model")
    return names[0]


def _prepare(
    requests: Sequence[SamplingRequest], policy: LanguagePolicy, seen: Seen | None
) -> list[LanguageRequest]:
    """All are checked before any begins, so that one bad prompt leaves no record of the others. Blocks."""
    sampler = cast(LanguageSampler, policy.sampler)
    room = policy.config.max_running + policy.config.max_queue
    works = []
    for at, request in enumerate(requests):
        try:
            work = request.work(sampler, seen)
            _limit_answer(work, sampler, policy.config.sampling.max_tokens)
            works.append(sampler.settled(work))
        except InvalidRequest as error:
            if len(requests) == 1:
                raise
            raise InvalidRequest(f"prompt {at}: {error}", param=error.param, code=error.code) from None
        if work.n * len(requests) > room:
            times = f" for each of {len(requests)} prompts" if len(requests) > 1 else ""
            raise InvalidRequest(
                f"n is {work.n}{times}, but max_running and max_queue allow {room}", param="n"
            )
    return works


@asynccontextmanager
async def _inferring(
    policy: LanguagePolicy, orders: Sequence[Order]
) -> AsyncIterator[tuple[list[Prompted], LanguageRollout | JoinedRollouts]]:
    async with AsyncExitStack() as stack:
        # The stack ends its last entry first, and an episode's steps must be logged in their order.
        holds = [await stack.enter_async_context(AsyncExitStack()) for _ in orders]
        prompts = []
        rollouts = []
        for order in orders:
            inference = await holds.pop().enter_async_context(policy.infer(order))
            prompts.append(
                Prompted(inference.id, inference.version, cast(LanguageRequest, order.work).prompt)
            )
            rollouts.append(cast(LanguageRollout, inference.rollout))
        if len(rollouts) == 1:
            yield prompts, rollouts[0]
            return
        joined = JoinedRollouts(rollouts, orders[0].id.choices)
        stack.callback(joined.stop_reading)
        yield prompts, joined


def _with_defaults(request: SamplingRequest, sampler: LanguageSampler) -> SamplingRequest:
    """The model's own, for what the request leaves out. Each API has its own name for `max_tokens`."""
    given = request.model_fields_set | {"max_tokens"}
    unset = {name: value for name, value in sampler.sampling_defaults.items() if name not in given}
    return request.model_copy(update=unset) if unset else request


def _limit_answer(work: LanguageRequest, sampler: LanguageSampler, ceiling: int | None) -> None:
    """The model's default gives way to `min_tokens`. Neither limit cuts an option."""
    if work.options:
        return
    settings = work.settings
    default = int(sampler.sampling_defaults.get("max_tokens", 0))
    if default and not settings.max_tokens:
        settings.max_tokens = max(default, settings.min_tokens)
    if ceiling:
        settings.max_tokens = min(settings.max_tokens, ceiling)


def _is_greedy(request: SamplingRequest) -> bool:
    is_cold = is_greedy(TokenSampling(temperature=request.temperature))
    return is_cold or request.top_k == 1 or request.top_p == 0 or request.min_p == 1


def _sampling(request: SamplingRequest, temperature: float) -> SamplingRequest:
    """Without whatever made it greedy."""
    uncut = {
        "top_k": 0 if request.top_k == 1 else request.top_k,
        "top_p": request.top_p or 1.0,
        "min_p": 0.0 if request.min_p == 1 else request.min_p,
    }
    return request.model_copy(update=uncut | {"temperature": temperature})
