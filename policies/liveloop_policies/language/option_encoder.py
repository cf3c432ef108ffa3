"""From the texts of a fixed set of answers to the tokens that are scored."""

from collections.abc import Sequence
from dataclasses import dataclass

from liveloop_core.errors import InvalidRequest
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.prompts import Prompts

MAX_OPTION_TOKENS = 128
OPTIONS_PARAM = "structured_outputs.choice"

_SAMPLE_ANSWER = "probe_answer"


@dataclass(frozen=True)
class Option:
    text: str
    tokens: list[int]  # the end token included


class OptionEncoder:
    def __init__(self, checkpoint: Checkpoint, prompts: Prompts) -> None:
        self._tokenizer, self._prompts = checkpoint.tokenizer, prompts
        ends = {token for token in checkpoint.end_token_ids() if 0 <= token < checkpoint.config.vocab_size}
        added = self._tokenizer.added_tokens_decoder
        self._reserved = ends | {token for token, known in added.items() if known.special}
        candidates = [*self._after_an_answer(), self._tokenizer.eos_token_id, *sorted(ends)]
        self.end = next((token for token in candidates if token in ends), None)

    def encode(self, texts: Sequence[str], prompt: list[int], continues_prompt: bool) -> list[Option]:
        return self.encode_as(texts, is_joined=continues_prompt or self.follows_space(prompt))

    def encode_as(self, texts: Sequence[str], is_joined: bool) -> list[Option]:
        if self.end is None:
            message = "structured_outputs is not supported with this model, which has no end token"
            raise InvalidRequest(message, param="structured_outputs", code="unsupported_parameter")
        places: dict[tuple[int, ...], int] = {}
        for at, text in enumerate(texts):
            param = f"{OPTIONS_PARAM}.{at}"
            tokens = self._prompts.answer(text, param, is_joined=is_joined)
            self._require_plain(tokens, param)
            if (first := places.setdefault((*tokens, self.end), at)) != at:
                raise InvalidRequest(f"{param} has the same tokens as option {first}", param=param)
        return [Option(texts[at], list(tokens)) for tokens, at in places.items()]

    def follows_space(self, prompt: list[int]) -> bool:
        """After a bare marker, such as [/INST], an answer begins with the space that a tokenizer adds."""
        return bool(self._tokenizer.decode(prompt[-2:])[-1:].isspace())

    def _require_plain(self, tokens: list[int], param: str) -> None:
        if reserved := sorted(self._reserved.intersection(tokens)):
            name = self._tokenizer.convert_ids_to_tokens(reserved[0])
            raise InvalidRequest(f"{param} may not hold the special token {name}", param=param)
        if not 0 < len(tokens) <= MAX_OPTION_TOKENS:
            message = f"{param} has {len(tokens)} tokens, and must have from 1 to {MAX_OPTION_TOKENS}"
            raise InvalidRequest(message, param=param)

    def _after_an_answer(self) -> list[int]:
        """Of a model's several end tokens, only its template tells which one ends a turn."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAMPLE_ANSWER}]
        try:
            text = self._prompts.render(turns, add_generation_prompt=False)
            return self._prompts.answer(text.partition(_SAMPLE_ANSWER)[2], "messages", is_joined=False)
        except InvalidRequest:
            return []
