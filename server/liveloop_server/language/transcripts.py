"""What a text record holds for graders: its transcript, and the recipe for sampling it again."""

import json
from collections.abc import AsyncIterator
from dataclasses import fields, replace
from functools import partial
from typing import Any, cast, get_type_hints

from pydantic import TypeAdapter

from liveloop_core.formats import FORMAT, require_known
from liveloop_core.graders.grading import Json, write_transcript
from liveloop_core.log.ids import InferenceId
from liveloop_policies.interfaces import Rollout
from liveloop_policies.language.chat.conversation import whole_calls
from liveloop_policies.language.rollout import LanguageRequest, LanguageRollout, Piece
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_policies.language.vision import Pictures
from liveloop_proto.v1.record_pb2 import Context, Record, TokenSampling
from liveloop_server.language.conversing import ConversationRequest
from liveloop_server.language.policy import Order
from liveloop_server.language.requests import ChatRequest, CompletionRequest, SamplingRequest
from liveloop_server.policy import Policy

# The parts of a request that its record does not hold already.
_RECIPE: dict[str, TypeAdapter[Any]] = {
    part.name: TypeAdapter(get_type_hints(LanguageRequest)[part.name])
    for part in fields(LanguageRequest)
    if part.name not in ("prompt", "settings", "n", "conversation", "pictures", "prompt_logprobs", "priority")
}


def for_graders(order: Order, request: SamplingRequest, policy: Policy) -> Order:
    """Unchanged where no grader will read the record."""
    rewards, context, work = policy.config.rewards, order.context, cast(LanguageRequest, order.work)
    if not (rewards.graders and order.id.captured):
        return order
    recipe = ""
    if (
        work.n < rewards.group_size
        and not order.id.greedy  # its extra samples would all be the same
        and not (context.episode_id or context.group_id)
        and order.fixed_version is None
    ):
        context = _in_group(context, str(order.id), rewards.group_size)
        parts = {name: kind.dump_python(getattr(work, name), mode="json") for name, kind in _RECIPE.items()}
        recipe = json.dumps({"format": FORMAT, "request": parts})
    asked = describe_request(request, cast(LanguageSampler, policy.sampler))
    return replace(order, context=context, watch=partial(_Transcribed, asked, work.n, recipe))


def order_extras(record: Record, pictures: Pictures | None = None) -> Order:
    """The rest of the record's group: the same tokens and settings, with fresh noise."""
    recipe, count = json.loads(record.recipe), record.context.group_size - len(record.outputs)
    require_known("a recipe", recipe["format"])
    settings = TokenSampling()
    settings.CopyFrom(record.language.sampling)
    settings.ClearField("seed")
    parts = {name: _RECIPE[name].validate_python(value) for name, value in recipe["request"].items()}
    parts["conversation"] = record.language.conversation
    parts["pictures"] = pictures
    return Order(
        LanguageRequest(list(record.language.prompt_token_ids), settings, count, **parts),
        InferenceId(record.policy, count),
        # With their own number as the size, extras that come after the group has closed are a full one.
        _in_group(record.context, record.context.group_id, count),
        watch=partial(_Transcribed, json.loads(record.transcript)["request"], count, ""),
        files=[picture.file for picture in record.language.pictures],
    )


def _in_group(context: Context, group_id: str, size: int) -> Context:
    return Context(
        group_id=group_id,
        group_size=size,
        task=context.task,
        user=context.user,
        user_alias=context.user_alias,
        metadata=context.metadata,
    )


def describe_request(request: SamplingRequest, sampler: LanguageSampler) -> Json:
    messages: list[Json] = []
    if isinstance(request, ChatRequest):
        messages = [message.for_template() for message in request.messages]
    elif isinstance(request, ConversationRequest):
        messages = request.for_template()
    prompt = next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
    if isinstance(request, CompletionRequest):
        given = request.prompt
        prompt = given if isinstance(given, str) else sampler.tokenizer.decode(_known(given, sampler))
    return {"messages": messages, "prompt": prompt, "metadata": request.metadata.model_extra or {}}


def _known(tokens: list[int], sampler: LanguageSampler) -> list[int]:
    """The sampler has yet to refuse the others."""
    size = len(sampler.tokenizer)
    return [token for token in tokens[: sampler.max_context] if 0 <= token < size]


class _Transcribed:
    """A rollout that keeps what it yields, for its record."""

    def __init__(self, asked: Json, n: int, recipe: str, rollout: Rollout[Any]) -> None:
        self._asked, self._recipe, self._rollout = asked, recipe, cast(LanguageRollout, rollout)
        self._pieces: list[list[Piece]] = [[] for _ in range(n)]

    @property
    def cached_tokens(self) -> int:
        return self._rollout.cached_tokens

    @property
    def is_running(self) -> bool:
        return self._rollout.is_running

    async def events(self) -> AsyncIterator[Piece]:
        async for piece in self._rollout.events():
            self._pieces[piece.index].append(replace(piece, tokens=[]))
            yield piece

    def mark_delivered(self) -> None:
        self._rollout.mark_delivered()

    def close(self) -> Record:
        record = self._rollout.close()
        record.transcript = write_transcript(self._asked, list(map(describe_answer, self._pieces)))
        record.recipe = self._recipe
        return record


def describe_answer(pieces: list[Piece]) -> Json:
    calls = whole_calls(call for piece in pieces for call in piece.calls)
    return {
        "text": "".join(piece.text for piece in pieces),
        "reasoning": "".join(piece.reasoning for piece in pieces),
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in calls],
    }
