"""Forward passes through a causal model: packed where its architecture allows, else a sequence at a time."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from liveloop_policies.language.attention import IMPLEMENTATION, Cache, Plan, Slots, Strand

logger = logging.getLogger(__name__)


class Rows(NamedTuple):
    logits: torch.Tensor
    features: torch.Tensor


class Network:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        self._features = torch.empty(0)
        model.get_output_embeddings().register_forward_pre_hook(self._note_features)
        self.packed = self._switch_to_packed()
        if not self.packed:
            logger.warning("%s runs one sequence at a time, with no shared prefixes", type(model).__name__)

    def last_rows(self, sequences: Sequence[list[int]], counts: Sequence[int]) -> list[Rows]:
        """The last `count` positions of each sequence. A shared prefix is computed once."""
        if self.packed:
            return self._packed_last_rows(sequences, counts)
        passes = zip(map(self._plain, sequences), counts, strict=True)
        return [Rows(rows.logits[-count:], rows.features[-count:].clone()) for rows, count in passes]

    def with_features(self, logits: torch.Tensor) -> Rows:
        """The logits of the pass that has just ended, with what the output head read for each row."""
        features, self._features = self._features, torch.empty(0)
        return Rows(logits, features)

    def run(
        self, tokens: list[int], strands: list[Strand], keep: list[int], cache: Cache | None = None
    ) -> Rows:
        """One packed pass. Returns the rows in `keep`."""
        positions = [np.arange(len(strand.path) - strand.rows, len(strand.path)) for strand in strands]
        logits: torch.Tensor = self.model(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.from_numpy(np.concatenate(positions))[None].to(self.device),
            logits_to_keep=torch.tensor(keep, dtype=torch.long, device=self.device),
            use_cache=False,
            liveloop_plan=Plan(strands, self.device, cache),
        ).logits
        return self.with_features(logits[0])

    def _plain(self, tokens: list[int]) -> Rows:
        logits: torch.Tensor = self.model(torch.tensor([tokens], device=self.device), use_cache=False).logits
        return self.with_features(logits[0])

    def _note_features(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        self._features = inputs[0].detach().flatten(0, -2)

    def _packed_last_rows(self, sequences: Sequence[list[int]], counts: Sequence[int]) -> list[Rows]:
        tokens, strands, paths = pack(sequences)
        keep = np.concatenate([paths[index][-count:] for index, count in enumerate(counts)])
        logits, features = self.run(tokens, strands, keep.tolist())
        return list(map(Rows, logits.split(list(counts)), features.split(list(counts))))

    @torch.no_grad()
    def _switch_to_packed(self) -> bool:
        """Trust packing only where it reproduces the model's own output, which recurrent layers do not."""
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if not self.model.is_backend_compatible() or kinds - {"full_attention", "sliding_attention"}:
            return False
        first, second = [1, 2, 3, 4], [1, 2, 5, 6]
        original = self.model.config._attn_implementation
        if getattr(config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation(original := "eager")  # the fused kernel has no soft cap
        expected = self._plain(second).logits.float().log_softmax(-1)
        try:
            self.model.set_attn_implementation(IMPLEMENTATION)
            packed = self._packed_last_rows([first, second], [1, 4])[1].logits.float().log_softmax(-1)
            if (packed - expected).abs().mean() < (1e-4 if self.model.dtype == torch.float32 else 0.1):
                return True
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):
            logger.debug("packed attention does not fit this model", exc_info=True)
        self.model.set_attn_implementation(original)
        return False


def pack(sequences: Sequence[list[int]]) -> tuple[list[int], list[Strand], list[Slots]]:
    """One row of tokens with each shared prefix once, its strands, and each sequence's places in it."""
    tokens: list[int] = []
    strands, paths = [], {}
    previous: list[int] = []
    path = np.empty(0, dtype=np.int64)
    for index, sequence in sorted(enumerate(sequences), key=lambda pair: pair[1]):
        shared = shared_length(previous, sequence)
        rows = len(sequence) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(len(tokens), len(tokens) + rows)])
        if rows:
            strands.append(Strand(path, rows))
        tokens += sequence[shared:]
        previous = sequence
    return tokens, strands, [paths[index] for index in range(len(sequences))]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
