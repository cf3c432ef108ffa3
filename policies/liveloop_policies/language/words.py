"""Texts as sums of their tokens' embeddings, which takes no pass through the model."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.nn.functional import normalize

from liveloop_policies.language.chat.recovery import Recovery
from liveloop_policies.language.prompts import Prompts
from liveloop_proto.v1.record_pb2 import LanguageInput

_WIDTH = 512  # of a wider embedding, so many columns tell words apart well enough


class Words:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        """Before the model is placed, while its embeddings are whole and on the CPU."""
        table = model.get_input_embeddings().weight.detach()[:, :_WIDTH].float()
        self._table = normalize(table - table.mean(0)).bfloat16()
        self._tokenizer = tokenizer
        self._recovery = Recovery(tokenizer, Prompts(tokenizer))

    def of_prompts(self, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        return torch.stack([self._table[list(prompt)].sum(0, dtype=torch.float32) for prompt in prompts])

    def of_questions(self, requests: Sequence[LanguageInput]) -> torch.Tensor:
        """Of what the user wrote last, without the instructions or the date that stand around it."""
        return self.of_prompts(list(map(self._question, requests)))

    def of_options(self, options: Sequence[Sequence[int]]) -> torch.Tensor:
        return self.of_prompts(list(map(self._within_a_prompt, options)))

    def _question(self, request: LanguageInput) -> Sequence[int]:
        chat = self._recovery.conversation(request.prompt_token_ids, request.conversation)
        asked = [message["content"] for message in chat.messages if message["role"] == "user"] if chat else []
        if not asked:
            return request.prompt_token_ids
        tokens = self._tokenizer.encode(asked[-1], add_special_tokens=False)
        return [token for token in tokens if token < len(self._table)]

    def _within_a_prompt(self, option: Sequence[int]) -> Sequence[int]:
        """Words take other tokens there than at an answer's start. A closed vocabulary may lack those."""
        with suppress(Exception):  # the library's only kind
            text = self._tokenizer.decode(list(option), skip_special_tokens=True).replace("_", " ")
            tokens = self._tokenizer.encode(" " + text.strip(), add_special_tokens=False)
            return [token for token in tokens if token < len(self._table)]
        return option
