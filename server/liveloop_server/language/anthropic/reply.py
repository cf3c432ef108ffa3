"""Generated pieces as one of Anthropic's messages, whole or as a stream of events."""

import secrets
from collections.abc import Iterator
from typing import Any, cast

from liveloop_policies.language.chat.conversation import Json
from liveloop_server.language.anthropic.errors import anthropic_envelope
from liveloop_server.language.anthropic.request import MessagesRequest
from liveloop_server.language.event_replies import Block, EventReply
from liveloop_server.language.generation import Generation
from liveloop_server.language.messages import whole_values

# Frameworks send a thinking block back only if it has a signature. Nothing reads it.
_SIGNATURE = "liveloop"
# The type of each kind's delta, and the field that has its fragment.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(EventReply):
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._request = cast(MessagesRequest, generation.request)
        self._content: list[Json] = []
        self._begun: Json = {}  # the open block, as it began
        self._has_broken_call = False

    def ending(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def failure(self, status: int, envelope: Json) -> list[Json]:
        return [anthropic_envelope(status, envelope)]

    def _opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self._body()}]

    def _open(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            self._begun = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "text":
            self._begun = {"type": "text", "text": ""}
        else:
            call_id = f"toolu_{secrets.token_hex(12)}"
            self._begun = {"type": "tool_use", "id": call_id, "name": block.name, "input": {}}
        yield self._event("start", content_block=self._begun)

    def _add(self, block: Block, fragment: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield self._event("delta", delta={"type": kind, field: fragment})

    def _close(self, block: Block) -> Iterator[Json]:
        written: Json
        if block.kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
            written = {"thinking": block.text, "signature": _SIGNATURE}
        elif block.kind == "text":
            written = {"text": block.text}
        else:
            written = {"input": whole_values(block.text)}
            self._has_broken_call |= block.is_cut_short
        yield self._event("stop")
        self._content.append(self._begun | written)

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._content), **fields}

    def _body(self) -> Json:
        return {
            "id": str(self._generation.id),
            "type": "message",
            "role": "assistant",
            "model": self._request.model,
            "policy_version": self._generation.version,
            "content": list(self._content),
            **self._stop(),
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reason = self._stop_reason()
        sequence = self._last.stop_string if self._last and reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_reason(self) -> str | None:
        if self._last is None:
            return None
        if self._last.finish_reason == "length":
            room = self._generation.sampler.max_context - self._generation.prompt_tokens
            is_full = room <= self._output_tokens < self._request.max_tokens
            return "model_context_window_exceeded" if is_full else "max_tokens"
        if any(block["type"] == "tool_use" for block in self._content) and not self._has_broken_call:
            return "tool_use"
        return "stop_sequence" if self._last.stop_string else "end_turn"

    def _usage(self) -> Json:
        """Anthropic counts a cached token apart from the other input, and not as a part of it."""
        cached = self._generation.rollout.cached_tokens if self._last else 0
        return {
            "input_tokens": self._generation.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }
