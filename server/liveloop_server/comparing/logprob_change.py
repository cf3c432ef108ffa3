"""How much a logged text has changed: by the log-probability that each of two versions gives its tokens."""

import asyncio
from statistics import fmean
from typing import cast

from liveloop_policies.interfaces import Answer
from liveloop_policies.language.chat.recovery import Recovery
from liveloop_policies.language.composing import own_text, text_output
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_proto.v1.record_pb2 import LanguageInput, Record, TokenSampling
from liveloop_server.admin import Json
from liveloop_server.comparing.text import answer, work_of
from liveloop_server.language.policy import LanguagePolicy

MAX_PROMPT_TOKENS = 4096  # a longer one is left out, since a part of it would be another prompt
MAX_ANSWER_TOKENS = 128  # the first of a longer one
_SHOWN_CHARACTERS = 300
_BUSY_SECONDS = 0.05


class LogprobChange:
    name = "logprob"
    most = 32
    seconds = 10.0

    def __init__(self, policy: LanguagePolicy) -> None:
        self._policy = policy
        self._sampler = cast(LanguageSampler, policy.sampler)
        self._recovery = Recovery(self._sampler.tokenizer, self._sampler.prompts)

    def subject(self, record: Record) -> object | None:
        prompt = record.language.prompt_token_ids
        length = len(prompt) + len(_tokens(record))
        fits = len(prompt) <= MAX_PROMPT_TOKENS and length < self._sampler.max_context
        return tuple(prompt) if fits and not record.language.pictures else None

    async def of(self, record: Record, versions: tuple[int, int]) -> Json:
        before, after = [await self._logprobs(record, version) for version in versions]
        gains = [new - old for old, new in zip(before, after, strict=True)]
        return {
            "prompt": await asyncio.to_thread(self._question, record.language),
            "answer": own_text(self._sampler.tokenizer, _tokens(record))[:_SHOWN_CHARACTERS],
            "change": fmean(map(abs, gains)),
            "gain": fmean(gains),
        }

    async def _logprobs(self, record: Record, version: int) -> list[float]:
        """At temperature 1. A choice is one action, among its options."""
        while not self._policy.capacity.has_spare(1):
            await asyncio.sleep(_BUSY_SECONDS)
        plain = TokenSampling(temperature=1)
        if record.language.options:
            work = await work_of(self._policy, record)
            work.settings.CopyFrom(plain)
            scored, _ = await answer(self._policy, work, version)
            return [scored.outputs[0].alternatives[0].logprobs[record.outputs[0].language.option]]
        request = LanguageInput(prompt_token_ids=record.language.prompt_token_ids, sampling=plain)
        said = Answer(Record(language=request, outputs=[text_output(_tokens(record))]), was_sampled=False)
        return await asyncio.to_thread(self._sampler.logprobs, [said], version)

    def _question(self, request: LanguageInput) -> str:
        """The last that its user said, or else the end of the prompt. Blocks."""
        chat = self._recovery.conversation(request.prompt_token_ids, request.conversation)
        asked = [own["content"] for own in chat.messages if own["role"] == "user"] if chat else []
        if asked:
            return str(asked[-1])[:_SHOWN_CHARACTERS]
        return own_text(self._sampler.tokenizer, request.prompt_token_ids)[-_SHOWN_CHARACTERS:]


def _tokens(record: Record) -> list[int]:
    return list(record.outputs[0].language.token_ids[:MAX_ANSWER_TOKENS])
