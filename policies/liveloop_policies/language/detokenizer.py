"""Decoding an answer token by token, with the `DecodeStream` of the tokenizers library."""

from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import Decoder, DecodeStream
from tokenizers.models import WordLevel

INCOMPLETE = "\ufffd"  # how a part of a character reads
_MAX_HELD_TOKENS = 16
_MAX_CHARACTER_TOKENS = 4


class Detokenizer:
    """Adds what a `DecodeStream` lacks: a flush, a limit on what it holds, and a way past a broken byte."""

    def __init__(self, tokenizer: Any, context: list[int]) -> None:
        """`context` is the end of the prompt, since how a token reads depends on those before it."""
        self._tokenizer = tokenizer.backend_tokenizer if tokenizer.is_fast else _wrapped(tokenizer)
        self._previous: list[int]  # the tokens of the last text that was released
        self._pending: list[int]  # and those since
        self._repeated: int  # how many of the characters that the stream gives next are out already
        # With byte fallback, half a character would spoil the whole run of bytes that follows it.
        while self._decode(context).startswith(INCOMPLETE):
            context = context[1:]
        self._restart(context)

    @property
    def is_holding(self) -> bool:
        return bool(self._pending)

    def step(self, token: int) -> str:
        """The whole characters that this token adds."""
        self._pending.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # it has no class of its own
            # With byte fallback, a broken byte changes the text before it, and the stream fails for good.
            return self.flush()
        if text is None:
            return self._release_early() if len(self._pending) >= _MAX_HELD_TOKENS else ""
        if self._repeated:
            return self.flush()
        self._previous = self._pending
        self._pending = []
        return text

    def flush(self) -> str:
        """All that is held, whole or not."""
        text = self._pending_text()
        # Tokens with no text of their own have only finished the prompt's last character.
        self._restart(self._pending if text else self._previous + self._pending)
        return text

    def _release_early(self) -> str:
        """Where token after token ends inside a character, only the last mark has to wait."""
        text = self._pending_text()
        if not text.endswith(INCOMPLETE):
            return ""
        self._previous = []
        self._pending = self._pending[-_MAX_CHARACTER_TOKENS:]
        self._stream = DecodeStream(self._pending)
        self._repeated = len(self._decode(self._pending)) - 1
        return text[:-1]

    def _restart(self, previous: list[int]) -> None:
        self._stream = DecodeStream(previous)
        self._previous = previous
        self._pending = []
        # A stream whose first tokens end inside a character gives their text again.
        text = self._decode(previous)
        self._repeated = len(text) if text.endswith(INCOMPLETE) else 0

    def _pending_text(self) -> str:
        released = self._repeated or len(self._decode(self._previous))
        return self._decode(self._previous + self._pending)[released:]

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text


@lru_cache(64)
def _wrapped(tokenizer: Any) -> Tokenizer:
    """A stream takes no tokenizer that is written in Python, so it gets one that passes the ids on to it."""

    class Decoding:
        def decode_chain(self, names: list[str]) -> list[str]:
            return [tokenizer.decode([int(name) for name in names], clean_up_tokenization_spaces=False)]

    wrapper = Tokenizer(WordLevel({str(token): token for token in range(len(tokenizer))}))
    wrapper.decoder = Decoder.custom(Decoding())
    return wrapper
