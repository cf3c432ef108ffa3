"""From messages or text to the token ids that the model sees."""

from typing import Any

from jinja2 import TemplateError

from liveloop_core.errors import InvalidRequest

# The markers before the prefix, the suffix and the middle.
_FILL_IN_MARKERS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
]


class Prompts:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.get_vocab()
        self.longest_token = max(map(len, vocabulary))
        known = (markers for markers in _FILL_IN_MARKERS if all(marker in vocabulary for marker in markers))
        self._fill_in = [vocabulary[marker] for marker in next(known, ())]
        bos = tokenizer.bos_token_id
        self._start = [bos] if bos is not None and tokenizer.encode("a")[0] == bos else []

    def chat(self, messages: list[dict[str, Any]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("this model has no chat template: use /v1/completions", param="messages")
        try:
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidRequest(
                f"the chat template refuses these messages: {error}", param="messages"
            ) from None
        return self._encode(text, "messages", add_special_tokens=False)

    def completion(self, prompt: str | list[int], suffix: str | None) -> list[int]:
        if not suffix:
            return self._encode(prompt, "prompt") if isinstance(prompt, str) else prompt
        if not self._fill_in:
            raise InvalidRequest("suffix needs a model that fills in the middle", param="suffix")
        if isinstance(prompt, str):
            prompt = self._encode(prompt, "prompt", add_special_tokens=False)
        after = self._encode(suffix, "suffix", add_special_tokens=False)
        prefix_marker, suffix_marker, middle_marker = self._fill_in
        return [*self._start, prefix_marker, *prompt, suffix_marker, *after, middle_marker]

    def _encode(self, text: str, param: str, **options: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:  # JSON can spell what UTF-8 cannot
            raise InvalidRequest(f"there is half a surrogate pair in {param}", param=param) from None
        ids: list[int] = self._tokenizer.encode(text, verbose=False, **options)
        return ids
