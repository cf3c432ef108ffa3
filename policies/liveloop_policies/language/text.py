"""From generated tokens to the text that a client sees."""

import re
from collections.abc import Container, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_INCOMPLETE = "\ufffd"
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_MAX_HELD_TOKENS = 16
_MAX_CHARACTER_TOKENS = 4


class TextStream:
    """Releases text as it becomes certain: whole characters that cannot be the start of a stop string."""

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[str],
        context: Sequence[int] = (),
        *,
        hidden: Container[int] | None = None,
        keeps_stop: bool = False,
    ) -> None:
        """`hidden` tokens have no text: by default, all of the special ones."""
        self.stopped = False
        self._hidden, self._keeps_stop = hidden, keeps_stop
        self._tokenizer, self._stops = tokenizer, [stop for stop in stops if stop]
        # How a token reads depends on the one before, so the last piece is decoded again with the next.
        self._window = list(context)
        # With byte fallback, half a character would spoil the whole run of bytes that follows it.
        while self._decode(self._window).startswith(_INCOMPLETE):
            del self._window[0]
        self._decoded = len(self._window)
        self._known = len(self._decode(self._window))  # how many of the window's characters are not new
        self._held = ""

    @property
    def is_holding(self) -> bool:
        return bool(self._held) or self._decoded < len(self._window)

    def push(self, token: int | None, *, last: bool = False) -> str:
        if token is not None:
            self._window.append(token)
        self._held += self._decode_new(last)
        found = [
            at + len(stop) * self._keeps_stop for stop in self._stops if (at := self._held.find(stop)) >= 0
        ]
        self.stopped = bool(found)
        end = min(found) if found else len(self._held) if last else self._start_of_possible_stop()
        text, self._held = self._held[:end], "" if found else self._held[end:]
        return text

    def _decode_new(self, last: bool) -> str:
        text = self._decode(self._window)
        new = text[self._known :]
        if text.endswith(_INCOMPLETE) and not last:
            if len(self._window) - self._decoded < _MAX_HELD_TOKENS:
                return ""
            # Only the last mark can still become a character, so the text before it need not wait.
            del self._window[:-_MAX_CHARACTER_TOKENS]
            self._decoded, self._known = 0, max(len(self._decode(self._window)) - 1, 0)
            return new[:-1]
        if new:
            del self._window[: self._decoded]
        self._decoded, self._known = len(self._window), len(self._decode(self._window))
        return new

    def _decode(self, ids: list[int]) -> str:
        if self._hidden is not None:
            ids = [token for token in ids if token not in self._hidden]
        text: str = self._tokenizer.decode(
            ids, skip_special_tokens=self._hidden is None, clean_up_tokenization_spaces=False
        )
        return text

    def _start_of_possible_stop(self) -> int:
        held = self._held
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        return next(starts, len(held))


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Exact even where a token is only part of a character."""
    text: str = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    piece: str = tokenizer.convert_ids_to_tokens(token) or ""
    if _INCOMPLETE in text:
        if match := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        if all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
    return (" " + text if piece.startswith("\u2581") and not text.startswith(" ") else text).encode()
