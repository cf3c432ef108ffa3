"""Generated pieces in OpenAI's shapes, whole or as a stream of chunks."""

from collections.abc import AsyncIterator
from typing import Any

from liveloop_policies.language.engine import Token
from liveloop_policies.language.rollout import Piece
from liveloop_policies.language.text import token_bytes
from liveloop_server.language.generation import Generation

Json = dict[str, Any]


class Reply:
    WHOLE: str
    CHUNK: str

    def __init__(self, generation: Generation) -> None:
        self._generation, self._request = generation, generation.request
        self._completion_tokens = 0
        self._head = {
            "id": str(generation.id),
            "created": generation.id.created_ms // 1000,
            "model": self._request.model,
            "policy_version": generation.version,
        }

    async def whole(self) -> Json:
        pieces: list[list[Piece]] = [[] for _ in range(self._request.n)]
        async for piece in self._pieces():
            pieces[piece.index].append(piece)
        choices = [self._choice(_joined(parts), streamed=False) for parts in pieces]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        head = self._head | {"object": self.CHUNK}
        for choice in self._openings():
            yield head | {"choices": [choice]}
        async for piece in self._pieces():
            yield head | {"choices": [self._choice(piece, streamed=True)]}
        if self._request.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    async def _pieces(self) -> AsyncIterator[Piece]:
        async for piece in self._generation.rollout.events():
            self._completion_tokens += len(piece.tokens)
            yield piece

    def _choice(self, piece: Piece, streamed: bool) -> Json:
        logprobs = None if self._request.alternatives is None else self._logprobs(piece)
        content = self._content(piece.text, streamed)
        return {"index": piece.index, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _usage(self) -> Json:
        generation = self._generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": generation.prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.rollout.cached_tokens},
        }

    def _describe(self, token_id: int, logprob: float) -> Json:
        content = token_bytes(self._generation.sampler.tokenizer, token_id)
        return {
            "token": content.decode(errors="backslashreplace"),
            "logprob": logprob,
            "bytes": list(content),
        }

    def _likeliest(self, token: Token) -> list[Json]:
        found = token.alternatives
        return list(map(self._describe, found.ids, found.logprobs)) if found else []

    def _openings(self) -> list[Json]:
        return []

    def _content(self, text: str, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, piece: Piece) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    WHOLE, CHUNK = "chat.completion", "chat.completion.chunk"

    def _openings(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self._request.n)]

    def _content(self, text: str, streamed: bool) -> Json:
        return (
            {"delta": {"content": text}} if streamed else {"message": {"role": "assistant", "content": text}}
        )

    def _logprobs(self, piece: Piece) -> Json:
        return {
            "content": [
                self._describe(token.id, token.logprob) | {"top_logprobs": self._likeliest(token)}
                for token in piece.tokens
            ]
        }


class CompletionReply(Reply):
    WHOLE = CHUNK = "text_completion"

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._offsets = [0] * self._request.n

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, piece: Piece) -> Json:
        texts = [self._describe(token.id, token.logprob)["token"] for token in piece.tokens]
        offsets = []
        for text in texts:
            offsets.append(self._offsets[piece.index])
            self._offsets[piece.index] += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in piece.tokens],
            "top_logprobs": [
                {entry["token"]: entry["logprob"] for entry in self._likeliest(token)}
                for token in piece.tokens
            ],
            "text_offset": offsets,
        }


def _joined(pieces: list[Piece]) -> Piece:
    tokens = [token for piece in pieces for token in piece.tokens]
    return Piece(pieces[0].index, "".join(piece.text for piece in pieces), tokens, pieces[-1].finish_reason)
