"""Two versions of a language policy, on one prompt."""

import asyncio
from typing import cast

from liveloop_core.errors import BadVersion, Conflict, InvalidRequest
from liveloop_core.log.ids import InferenceId
from liveloop_policies.language.cache_scope import scope_of
from liveloop_policies.language.composing import own_text
from liveloop_policies.language.option_encoder import Option
from liveloop_policies.language.rollout import LanguageRequest, LanguageRollout, Piece
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_proto.v1.record_pb2 import Context, Record, TokenSampling
from liveloop_server.comparing.pairs import Pair, Side, as_one
from liveloop_server.comparing.requests import DEFAULT_ANSWER_TOKENS, Compare
from liveloop_server.language.policy import LanguagePolicy, Order
from liveloop_server.language.requests import ChatRequest, CompletionRequest, TextRequest
from liveloop_server.language.transcripts import describe_answer


async def text_pair(
    policy: LanguagePolicy, asked: Compare, source: Record | None, versions: tuple[int, int]
) -> Pair:
    if asked.input_reference is not None:
        raise InvalidRequest("input_reference is for pictures and video", param="input_reference")
    if source:
        work = await work_of(policy, source)
    else:
        work = await asyncio.to_thread(_typed_work, policy, asked)
    settings = work.settings
    settings.seed = asked.seed or 0
    settings.temperature = asked.temperature or 0.0
    if not work.options:  # a limit must not cut one of those
        settings.max_tokens = max(settings.min_tokens, asked.max_tokens or DEFAULT_ANSWER_TOKENS)
        settings.max_tokens = min(settings.max_tokens, policy.config.sampling.max_tokens or 2**31)

    # One after the other, so that the comparison takes a single place in the queue.
    answers = [await answer(policy, work, version) for version in versions]
    sides = [_side(record, pieces) for record, pieces in answers]
    first, second = (record for record, _ in answers)
    if first.outputs[0].language.token_ids == second.outputs[0].language.token_ids:
        return Pair(sides, None, "the two answers are the same")
    record = as_one(first, second)
    if source and source.language.pictures:
        await _copy_pictures(policy, source, record)
    return Pair(sides, record)


async def work_of(policy: LanguagePolicy, source: Record) -> LanguageRequest:
    """The very tokens that a record's model saw, with its pictures, options and constraints."""
    logged = source.language
    tokenizer = cast(LanguageSampler, policy.sampler).tokenizer
    try:
        pictures = await policy.pictures.recall(logged)
    except (ValueError, OSError) as error:
        raise _cannot_ask(error) from None
    settings = TokenSampling()
    settings.CopyFrom(logged.sampling)
    return LanguageRequest(
        list(logged.prompt_token_ids),
        settings,
        options=[Option(own_text(tokenizer, own.token_ids), list(own.token_ids)) for own in logged.options],
        scope=scope_of(0, "", set(), None),  # of its own, so that no caller can find it in the cache
        conversation=logged.conversation,
        pictures=pictures,
    )


async def answer(policy: LanguagePolicy, work: LanguageRequest, version: int) -> tuple[Record, list[Piece]]:
    """By a version that is held. Nothing is logged."""
    order = Order(work, InferenceId(policy.name, captured=False), Context(), version)
    async with policy.infer(order) as inference:
        rollout = cast(LanguageRollout, inference.rollout)
        pieces = [piece async for piece in rollout.events()]
        rollout.mark_delivered()
        record = rollout.close()
    record.version = version
    return record, pieces


def _typed_work(policy: LanguagePolicy, asked: Compare) -> LanguageRequest:
    """Blocks."""
    sampler = cast(LanguageSampler, policy.sampler)
    request: TextRequest
    if sampler.tokenizer.chat_template or asked.system:
        system = [{"role": "system", "content": asked.system}] if asked.system else []
        request = ChatRequest.check({"messages": [*system, {"role": "user", "content": asked.prompt}]})
    else:
        request = CompletionRequest.check({"prompt": asked.prompt})
    sampler.prompts.require_might_fit(request.characters)
    return request.model_copy(update=sampler.sampling_defaults).work(sampler)


def _side(record: Record, pieces: list[Piece]) -> Side:
    said = describe_answer(pieces)
    return Side(record.version, record.outputs[0].finish_reason, said["text"], said["reasoning"] or None)


async def _copy_pictures(policy: LanguagePolicy, source: Record, record: Record) -> None:
    """The source's own may expire before the pick comes."""
    store = policy.registry.store
    try:
        uploads = [await asyncio.to_thread(store.get, own.file) for own in source.language.pictures]
    except (BadVersion, OSError) as error:
        raise _cannot_ask(error) from None
    files, written = policy.pictures.keep(uploads, source.context)
    for file in files:
        record.language.pictures.add(file=file)
    await written()


def _cannot_ask(cause: Exception) -> Conflict:
    message = f"that inference cannot be asked again: {cause}"
    return Conflict(message, param="inference_id", code="cannot_compare")
