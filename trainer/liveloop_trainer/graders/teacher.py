"""A larger model behind an API: its scores of the policy's own tokens, or else its own answers."""

import asyncio
import json
import math
import time
from collections.abc import Sequence

from liveloop_core.config.graders import TeacherConfig
from liveloop_core.graders.grading import Json
from liveloop_core.log.slots import MAX_TEACHER_ENTRIES
from liveloop_core.user_code import describe_discreetly
from liveloop_policies.chats import Chats
from liveloop_proto.v1.ledger_pb2 import Slot, TeacherScores
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.graders.api import MALFORMED, MAX_REPLY_BYTES, Api, ApiError, RefusedError

TOP_K = 20  # the most that vLLM gives by default
MAX_SCORED_TOKENS = 32_768  # with the prompt's, each of which costs about 1.5 KB of its reply
MAX_ANSWER_TOKENS = 4096
MAX_CORRECTION_CHARACTERS = 65_536
_BYTES_PER_ENTRY = 256
_RECHECK_SECONDS = 300.0  # another model may have been put behind the same name


class Teacher:
    def __init__(self, config: TeacherConfig, chats: Chats) -> None:
        self.lacks: str | None = None  # why it cannot score, as last checked
        self._config = config
        self._chats = chats
        self._api = Api(config)
        self._checking = asyncio.Lock()
        self._checked_until = 0.0

    async def teach(self, record: Record, choices: Sequence[int]) -> list[Slot]:
        """Empty where it has nothing to offer on such a request. Raises ApiError."""
        try:
            await self._check()
            if self.lacks or self._chats.options(record):
                return await self._correct(record, choices[0])
            slots = [await self._score(record, choice) for choice in choices]
        except RefusedError:
            if self.lacks:  # it may have refused everything, as a proxy does while the model loads
                self._checked_until = 0.0
            raise
        except ApiError:
            self._checked_until = 0.0  # what comes back after an outage may be another model
            raise
        return [slot for slot in slots if slot]

    async def aclose(self) -> None:
        await self._api.aclose()

    async def _check(self) -> None:
        async with self._checking:
            if time.monotonic() >= self._checked_until:
                self.lacks = await self._what_it_lacks()
                self._checked_until = time.monotonic() + _RECHECK_SECONDS

    async def _what_it_lacks(self) -> str | None:
        """It scores a text. The keys of its rows are then the ids into which it cut that."""
        text, tokens = self._chats.probe()
        try:
            rows = await self._prompt_logprobs(text, len(tokens), 0)
        except RefusedError as error:
            return f"it gives no prompt_logprobs ({error})"
        # It may begin with a token of its own, and the first row is empty.
        is_same = len(rows) - len(tokens) in (0, 1) and _are_rows_of(rows[-len(tokens) :][1:], tokens[1:])
        return None if is_same else "its tokenizer is not the policy's"

    async def _score(self, record: Record, choice: int) -> Slot | None:
        found = self._chats.tokens(record, choice)
        if found is None:
            return None
        prompt, answer = found
        room = min(MAX_TEACHER_ENTRIES // (TOP_K + 1), MAX_SCORED_TOKENS - len(prompt))
        if room <= 0:
            return None
        answer = answer[:room]
        rows = await self._prompt_logprobs(prompt + answer, len(prompt) + len(answer), TOP_K)
        if not _are_rows_of(rows[len(prompt) :], answer):
            raise ApiError("its prompt_logprobs are not of the tokens that it was sent")
        try:
            return Slot(index=choice, teacher=_scores(rows[len(prompt) :], answer, self._chats.vocabulary))
        except MALFORMED as error:
            raise ApiError(f"its prompt_logprobs cannot be read: {describe_discreetly(error)}") from None

    async def _prompt_logprobs(self, prompt: str | list[int], length: int, top_k: int) -> list[Json | None]:
        body = {"prompt": prompt, "prompt_logprobs": top_k, "max_tokens": 1, "temperature": 0}
        most_bytes = MAX_REPLY_BYTES + length * (top_k + 1) * _BYTES_PER_ENTRY
        reply = await self._api.post("/completions", body, most_bytes)
        try:
            return list(json.loads(reply)["choices"][0]["prompt_logprobs"])
        except MALFORMED:
            raise RefusedError("its reply has none") from None

    async def _correct(self, record: Record, choice: int) -> list[Slot]:
        """One answer for the request, however many choices that had: it would be the same for each."""
        messages = self._chats.messages(record)
        if messages is None:
            return []
        options = self._chats.options(record)
        fields: Json = {}
        if options and not self.lacks:  # a server with vLLM's prompt_logprobs has its choices too
            fields["structured_outputs"] = {"choice": options}
        elif "max_tokens" not in self._config.request:
            wanted = 0 if options else self._chats.max_tokens(record)
            fields["max_completion_tokens"] = min(wanted or MAX_ANSWER_TOKENS, MAX_ANSWER_TOKENS)
        completion = await self._api.chat(messages, fields | self._config.request)
        text = completion.text.encode(errors="replace").decode()
        # Imitating an answer that was cut off would teach the policy to stop in mid-sentence.
        is_whole = 0 < len(text) <= MAX_CORRECTION_CHARACTERS and not completion.is_cut_off
        if not is_whole or (options and text not in options):
            return []
        return [Slot(index=choice, name="teacher", correction=text)]


def _are_rows_of(rows: Sequence[object], tokens: Sequence[int]) -> bool:
    if len(rows) != len(tokens):
        return False
    return all(isinstance(row, dict) and str(token) in row for row, token in zip(rows, tokens, strict=True))


def _scores(rows: Sequence[Json | None], tokens: Sequence[int], vocabulary: int) -> TeacherScores:
    """A row holds the likeliest tokens, and the sampled one wherever that ranks."""
    scores = TeacherScores(top_k=TOP_K)
    for row, token in zip(rows, tokens, strict=True):
        logprobs = {int(name): float(entry["logprob"]) for name, entry in (row or {}).items()}
        # A server that gives raw logits, as vLLM can be told to, would be learned from as nonsense.
        if not sum(map(math.exp, logprobs.values())) <= 1.05:
            raise ApiError("its prompt_logprobs are no log-probabilities")
        scores.sampled.append(min(logprobs[token], 0.0))
        ranked = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:TOP_K]
        likeliest = [own for own in ranked if 0 <= own < vocabulary]  # a larger model's may be padded
        padding = TOP_K - len(likeliest)
        scores.ids.extend(likeliest + [0] * padding)
        scores.logprobs.extend([min(logprobs[own], 0.0) for own in likeliest] + [-math.inf] * padding)
    return scores
