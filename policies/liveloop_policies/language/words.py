"""Texts as sums of their tokens' embeddings, which takes no pass through the model."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch.nn.functional import embedding_bag, normalize

_WIDTH = 512  # of a wider embedding, so many columns tell words apart well enough


class Words:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        """Before the model is placed, while its embeddings are whole and on the CPU."""
        table = model.get_input_embeddings().weight.detach()[:, :_WIDTH].float()
        self._table = normalize(table - table.mean(0)).bfloat16()
        self._tokenizer = tokenizer

    def of_prompts(self, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        used, places = torch.tensor(list(chain(*prompts)), dtype=torch.long).unique(return_inverse=True)
        starts = torch.tensor([0, *accumulate(map(len, prompts[:-1]))])
        return embedding_bag(places, self._table[used].float(), starts, mode="sum")

    def of_options(self, options: Sequence[Sequence[int]]) -> torch.Tensor:
        """As their words would be spelt within a prompt, which takes other tokens than an answer's start."""
        texts = self._tokenizer.batch_decode(list(map(list, options)), skip_special_tokens=True)
        spelt = (
            self._tokenizer.encode(" " + text.replace("_", " ").strip(), add_special_tokens=False)
            for text in texts
        )
        return self.of_prompts([[token for token in own if token < len(self._table)] for own in spelt])
