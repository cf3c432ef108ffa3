"""What a record shows a reader of the archive, in each family."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from liveloop_core.archive.contents import Content, ContentOf
from liveloop_core.log import step_rows
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.version_pb2 import Base

_MAX_NUMBERS = 1 << 20  # in a segment's column. Beyond that, as with pixels, only its record has them
_REMEMBERED_OPTIONS = 4096


class Contents:
    def __init__(self, tokenizer: Any = None) -> None:
        """Without a tokenizer, a language policy's rows have token ids and no text."""
        self._tokenizer = tokenizer
        self._option_text = lru_cache(_REMEMBERED_OPTIONS)(self._answer_text)

    def __call__(self, record: Record, choice: int) -> Content:
        if record.HasField("language"):
            return self._of_language(record, choice)
        if record.HasField("control"):
            return _of_steps(record)
        prompt = (record, *record.workflow.stages)[-1].diffusion.prompt
        return Content(prompt=prompt or None, media=record.outputs[choice].diffusion.media.path or None)

    def _of_language(self, record: Record, choice: int) -> Content:
        prompt = record.language.prompt_token_ids[:]
        answer = record.outputs[choice].language.token_ids[:]
        if self._tokenizer is None:
            return Content(prompt_token_ids=prompt, token_ids=answer)
        return Content(
            prompt=self._tokenizer.decode(prompt, clean_up_tokenization_spaces=False),
            answer=self._answer_text(tuple(answer)),
            options=[self._option_text(tuple(own.token_ids)) for own in record.language.options] or None,
            prompt_token_ids=prompt,
            token_ids=answer,
        )

    def _answer_text(self, tokens: tuple[int, ...]) -> str:
        text: str = self._tokenizer.decode(
            list(tokens), clean_up_tokenization_spaces=False, skip_special_tokens=True
        )
        return text


def contents_without_model(base: Base, revision: str | None) -> ContentOf:
    """For a policy that has left the config. Its tokenizer is looked for once a record needs it."""

    @cache
    def with_text() -> Contents:
        from liveloop_policies.language.checkpoint import tokenizer_of  # it takes seconds to import

        return Contents(tokenizer_of(base, revision))

    def content_of(record: Record, choice: int) -> Content:
        contents = with_text() if record.HasField("language") else Contents()
        return contents(record, choice)

    return content_of


def _of_steps(record: Record) -> Content:
    try:
        rows = step_rows.unpack(record.control)
        taken = rows[:-1] if len(rows) > 1 else rows  # a segment's last row only brings a reward
        return Content(observations=_flat(taken["observation"]), actions=_flat(taken["action"]))
    except (ValueError, TypeError, SyntaxError):  # it is damaged, and has the fate `invalid`
        return Content()


def _flat(values: Any) -> Any:
    return np.ascontiguousarray(values, np.float32).ravel() if values.size <= _MAX_NUMBERS else None
