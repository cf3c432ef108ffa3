"""From the tokens that one model logged to those that another would have had."""

from collections.abc import Sequence
from typing import Any

from liveloop_core.errors import InvalidRequest
from liveloop_policies.language.chat.call_formats import FORMATS
from liveloop_policies.language.chat.conversation import Conversation
from liveloop_policies.language.chat.parser import END_THINK, THINK, AnswerParser, Layout, Parts, Thinking
from liveloop_policies.language.chat.recovery import Recovery
from liveloop_policies.language.composing import Completion, Composer, Prompt, Said
from liveloop_policies.language.prompts import Prompts
from liveloop_proto.v1.record_pb2 import Output, Record

_TAIL_TOKENS = 16
_MARKERS = {THINK, END_THINK, *(own for style in FORMATS.values() for own in (style.opener, style.closer))}


def writes_alike(one: Any, other: Any) -> bool:
    """Whether two tokenizers make the same tokens of every chat."""
    return bool(one.chat_template == other.chat_template and one.get_vocab() == other.get_vocab())


class Translator:
    def __init__(self, origin: Any, composer: Composer) -> None:
        """`origin` is the tokenizer of the model that made the records."""
        self._tokenizer = origin
        self._prompts = Prompts(origin)
        self._recovery = Recovery(origin, self._prompts)
        self._composer = composer
        added = origin.added_tokens_decoder
        self._special = {token for token, known in added.items() if known.special}
        self._hidden = {token for token in self._special if added[token].content not in _MARKERS}

    def translate(self, record: Record, choice: int = 0) -> Record:
        """With the same labels, and its other choices blank. Raises InvalidRequest if it cannot be done."""
        request = record.language
        if request.pictures:
            raise InvalidRequest("it has pictures, which only a model with the same tokenizer can inherit")
        output = record.outputs[choice]
        prompt = self._prompt(list(request.prompt_token_ids), request.conversation)
        if request.options:
            options = [self._text(option.token_ids[:-1]) for option in request.options]
            made = self._composer.choice(prompt, options, output.language.option)
        else:
            made = self._composer.free_text(prompt, [self._said(output, prompt, request.prompt_token_ids)])

        translated = Record()
        translated.CopyFrom(record)
        translated.language.CopyFrom(made.language)
        translated.language.sampling.temperature = request.sampling.temperature
        for each in translated.outputs:
            each.Clear()
        own = translated.outputs[choice]
        own.CopyFrom(made.outputs[0])
        own.deterministic = output.deterministic
        own.finish_reason = output.finish_reason
        return translated

    def _prompt(self, tokens: list[int], note: bytes) -> Prompt:
        conversation = self._recovery.conversation(tokens, note)
        if conversation:
            return conversation
        before, after = self._prompts.around_gap(tokens)
        if self._special.intersection([*before, *after]):
            raise InvalidRequest("its prompt cannot be read back as a conversation")
        return Completion(self._text(before), self._text(after))

    def _said(self, output: Output, prompt: Prompt, prompt_tokens: Sequence[int]) -> Said:
        tokens = output.language.token_ids[: output.delivered]
        is_whole = bool(tokens) and tokens[-1] in self._hidden
        if not isinstance(prompt, Conversation):
            # Decoded alone, an answer would lose the space that it begins with under some tokenizers.
            tail = list(prompt_tokens[-_TAIL_TOKENS:])
            return Said(Parts(content=self._text([*tail, *tokens]).removeprefix(self._text(tail))), is_whole)
        is_begun = self._text(prompt_tokens[-_TAIL_TOKENS:]).rstrip().endswith(THINK)
        thinking: Thinking = "begun" if is_begun else "maybe"
        text = self._text(tokens)
        names = frozenset(tool.name for tool in prompt.tools)
        for style in FORMATS.values() if names else ():
            parts = AnswerParser(Layout(thinking, style, names)).push(text, last=True)
            if parts.calls:
                return Said(parts, is_whole)
        return Said(AnswerParser(Layout(thinking)).push(text, last=True), is_whole)

    def _text(self, tokens: Sequence[int]) -> str:
        shown = [token for token in tokens if token not in self._hidden]
        return str(self._tokenizer.decode(shown, clean_up_tokenization_spaces=False))
