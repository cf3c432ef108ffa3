"""Forward passes through a causal model: packed where its architecture allows, else a sequence at a time."""

import logging
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from liveloop_policies.language import attention
from liveloop_policies.language.architecture import has_vision
from liveloop_policies.language.attention import Cache, Plan, Slots, Strand
from liveloop_policies.language.head import Head, Rows
from liveloop_policies.language.vision import Pictures, Vision

logger = logging.getLogger(__name__)

GPU_LOGITS_AT_ONCE = 1 << 26
_SAMPLE, _NEIGHBOUR = [1, 2, 5, 6], [1, 2, 3, 4]

T = TypeVar("T")
# From a sequence's number, some consecutive ones of its wanted positions, and their logits.
Reader = Callable[[int, slice, torch.Tensor], T]


class Network:
    def __init__(self, model: Any) -> None:
        self.model, self.head = model, Head(model)
        self.device: torch.device = model.device
        self.logits_at_once = 1 << 24 if self.device.type == "cpu" else GPU_LOGITS_AT_ONCE
        self.vision = Vision(model) if has_vision(model) else None
        with torch.no_grad():
            self.head.calibrate(self._plain(_SAMPLE))
        self.packed = self._switch_to_packed()
        if not self.packed:
            logger.info("%s cannot share prefixes between sequences", type(model).__name__)

    def read_last(
        self,
        sequences: Sequence[list[int]],
        counts: Sequence[int],
        read: Reader[T],
        pictures: Sequence[Pictures | None] | None = None,
    ) -> tuple[list[list[T]], torch.Tensor]:
        """What `read` makes of the last `count` positions of each sequence, and the features at their first.

        A shared prefix is computed once. Where the logits are many, `read` gets them in parts, and is called
        again in the backward pass. A sequence with pictures has its prompt end at the first of its positions.
        """
        with self.head.deferred():
            rows = self._last_rows(sequences, counts, pictures or [None] * len(sequences))
        *starts, total = accumulate(counts, initial=0)
        size = max(1, self.logits_at_once // self.head.vocabulary) if self.head.is_separable else total

        def read_block(first: int) -> list[tuple[int, T]]:
            parts = [
                (at, slice(max(0, first - start), min(count, first + size - start)))
                for at, (start, count) in enumerate(zip(starts, counts, strict=True))
                if first - count < start < first + size
            ]
            logits = self.head.logits(rows, slice(first, first + size))
            shares = logits.split([part.stop - part.start for _, part in parts])
            return [(at, read(at, part, own)) for (at, part), own in zip(parts, shares, strict=True)]

        is_recomputed = total > size and torch.is_grad_enabled()
        results: list[list[T]] = [[] for _ in sequences]
        for first in range(0, total, size):
            block = checkpoint(read_block, first, use_reentrant=False) if is_recomputed else read_block(first)
            for at, result in block:
                results[at].append(result)
        return results, rows.features[starts].detach()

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
        return self.head.rows(logits[0])

    def sample_logits(self) -> torch.Tensor:
        """Of a few tokens, to compare two ways of computing them."""
        return self._packed_last_rows([_NEIGHBOUR, _SAMPLE], [1, 4]).logits[1:]

    def unpacked(self, tokens: list[list[int]], pictures: Pictures | None = None, **options: Any) -> Any:
        """The model's own pass and output. Pictures are for a batch of one."""
        ids = torch.tensor(tokens, device=self.device)
        with attention.own_masks():
            if pictures is None:
                return self.model(ids, **options)
            if self.vision is None:
                raise ValueError("this model takes no pictures")
            with self.vision.inputs(pictures, len(tokens[0])) as inputs:
                return self.model(ids, **inputs, **options)

    def as_read(self, answer: list[int], pictures: Pictures | None) -> list[int]:
        """The tokens that the model reads in place of an answer's."""
        return self.vision.without_placeholders(answer) if self.vision and pictures else answer

    def _plain(self, tokens: list[int], pictures: Pictures | None = None) -> Rows:
        return self.head.rows(self.unpacked([tokens], pictures, use_cache=False).logits[0])

    def _last_rows(
        self, sequences: Sequence[list[int]], counts: Sequence[int], pictures: Sequence[Pictures | None]
    ) -> Rows:
        together = [at for at, own in enumerate(pictures) if self.packed and own is None]
        if len(together) == len(sequences):
            return self._packed_last_rows(sequences, counts)
        found: dict[int, Rows] = {}
        if together:
            sizes = [counts[at] for at in together]
            logits, features = self._packed_last_rows([sequences[at] for at in together], sizes)
            # Deferred logits have no rows, and then neither has any sequence's part of them.
            bounds = list(accumulate(sizes, initial=0))
            for at, start, end in zip(together, bounds, bounds[1:], strict=False):
                found[at] = Rows(logits[start:end], features[start:end])
        for at, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
            if at not in found:
                prompt = len(sequence) - count + 1
                tokens = sequence[:prompt] + self.as_read(sequence[prompt:], pictures[at])
                logits, features = self._plain(tokens, pictures[at])
                found[at] = Rows(logits[-count:], features[-count:].clone())
        return Rows(*map(torch.cat, zip(*(found[at] for at in range(len(sequences))), strict=True)))

    def _packed_last_rows(self, sequences: Sequence[list[int]], counts: Sequence[int]) -> Rows:
        tokens, strands, paths = pack(sequences)
        keep = np.concatenate([paths[index][-count:] for index, count in enumerate(counts)])
        return self.run(tokens, strands, keep.tolist())

    @torch.no_grad()
    def _switch_to_packed(self) -> bool:
        """Trust packing only where it reproduces the model's own output, which recurrent layers do not."""
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        # Only the language model's attention is changed, and not a tower's.
        text = self.model if config is self.model.config else self.model.get_decoder()
        if not text.is_backend_compatible() or kinds - {"full_attention", "sliding_attention"}:
            return False
        original = config._attn_implementation  # transformers has a public setter, but no getter
        if getattr(config, "attn_logit_softcapping", None):
            text.set_attn_implementation(original := "eager")  # the fused kernel has no soft cap
        expected = self._plain(_SAMPLE).logits.float().log_softmax(-1)
        try:
            text.set_attn_implementation(
                attention.WITH_OWN_MASKS if self.vision else attention.IMPLEMENTATION
            )
            packed = self.sample_logits().float().log_softmax(-1)
            if (packed - expected).abs().mean() < (1e-4 if self.model.dtype == torch.float32 else 0.1):
                return True
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):
            logger.debug("packed attention does not fit this model", exc_info=True)
        text.set_attn_implementation(original)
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
