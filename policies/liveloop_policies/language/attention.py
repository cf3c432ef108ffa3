"""Attention over many sequences packed into one row, with no padding and shared prefixes present once.

It plugs into transformers' AttentionInterface, so the model's own code does everything else. Keys are
addressed by slot: a row of the same pass when scoring, a place in the cache when generating.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

IMPLEMENTATION = "liveloop_packed"
# The same, for a model whose passes with pictures are unpacked and need the model's own masks.
WITH_OWN_MASKS = "liveloop_packed_or_masked"

Slots = NDArray[np.int64]
# Takes a layer's new keys and values, shaped (rows, heads, width), and returns all that it holds, by slot.
Cache = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Strand:
    """A sequence's part in a pass: the last `rows` of its positions."""

    path: Slots  # the slot of each position
    rows: int


@dataclass
class _Block:
    """Strands that attend in one kernel call, over the union of their paths."""

    keys: list[Slots] = field(default_factory=list)
    strands: list[Strand] = field(default_factory=list)  # with paths that index into `keys`
    rows: int = 0
    width: int = 0

    def mask(self, window: int | None) -> torch.Tensor | None:
        if len(self.strands) == 1 and self.rows == self.width <= (window or self.width):
            return None  # plain causal attention, for which kernels need no mask
        allowed = np.zeros((self.rows, self.width), dtype=bool)
        row = 0
        for strand in self.strands:
            length, first = len(strand.path), len(strand.path) - strand.rows
            visible = np.tri(strand.rows, length, first, dtype=bool)
            if window:
                visible &= ~np.tri(strand.rows, length, first - window, dtype=bool)
            allowed[row : row + strand.rows, strand.path] = visible
            row += strand.rows
        return torch.from_numpy(allowed)


class Plan:
    """Who attends to whom in one pass."""

    def __init__(self, strands: Iterable[Strand], device: torch.device, cache: Cache | None = None) -> None:
        self.cache = cache
        self._device = device
        self._blocks = _form_blocks(list(strands), call_cost=4096 if device.type == "cpu" else 1 << 20)
        self.rows = [block.rows for block in self._blocks]
        self.slots = [torch.from_numpy(np.concatenate(block.keys)).to(device) for block in self._blocks]
        self._masks: dict[int | None, list[torch.Tensor | None]] = {}

    def masks(self, window: int | None, dtype: torch.dtype) -> list[torch.Tensor | None]:
        if window not in self._masks:
            allowed = (block.mask(window) for block in self._blocks)
            self._masks[window] = [
                None if mask is None else torch.where(mask.to(self._device), 0.0, -torch.inf).to(dtype)
                for mask in allowed
            ]
        return self._masks[window]


def _form_blocks(strands: list[Strand], call_cost: int) -> list[_Block]:
    """Join neighbours while the masked-out work costs less than another call and rereading the keys."""

    def cost(rows: int, keys: int) -> int:
        return (rows + 8) * keys + call_cost

    column = np.full(max(int(strand.path.max()) for strand in strands) + 1, -1)
    blocks = [_Block()]
    for strand in strands:
        block, new = blocks[-1], strand.path[column[strand.path] < 0]
        apart = cost(block.rows, block.width) + cost(strand.rows, len(strand.path))
        if cost(block.rows + strand.rows, block.width + len(new)) > apart:
            column[np.concatenate(block.keys)] = -1
            blocks.append(block := _Block())
            new = strand.path
        column[new] = np.arange(block.width, block.width + len(new))
        block.keys.append(new)
        block.strands.append(Strand(column[strand.path], strand.rows))
        block.rows += strand.rows
        block.width += len(new)
    return blocks


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    liveloop_plan: Plan | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    plan = liveloop_plan
    if plan is None:
        if attention_mask is None:
            raise ValueError("attention got neither a plan nor a mask")
        return _attend(query, key, value, attention_mask, scaling, softcap, s_aux).transpose(1, 2), None
    keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if plan.cache:
        keys, values = plan.cache(keys, values)
    masks = plan.masks(_window(module), query.dtype)
    outputs = []
    for queries, slots, mask in zip(query.split(plan.rows, dim=2), plan.slots, masks, strict=True):
        k, v = (held.index_select(0, slots).transpose(0, 1)[None] for held in (keys, values))
        outputs.append(_attend(queries, k, v, mask, scaling, softcap, s_aux).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def _window(module: Any) -> int | None:
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    fused = softcap is None and sinks is None
    # CUDA's fused kernels take grouped heads or a mask, not both.
    if not fused or (mask is not None and not query.is_cpu):
        key, value = (held.repeat_interleave(query.shape[1] // held.shape[1], dim=1) for held in (key, value))
    if fused:
        grouped = key.shape[1] != query.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
        )
    scores = query @ key.transpose(2, 3) * (scale or query.shape[-1] ** -0.5)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + (scores.new_full(scores.shape[-2:], -torch.inf).triu(1) if mask is None else mask)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    return scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype) @ value


class _Masks(threading.local):
    are_wanted = False


_masks = _Masks()


@contextmanager
def own_masks() -> Iterator[None]:
    """For this thread's unpacked passes. A packed one would pay for a mask that it does not use."""
    _masks.are_wanted = True
    try:
        yield
    finally:
        _masks.are_wanted = False


def _mask(*arguments: Any, **options: Any) -> Any:
    return eager_mask(*arguments, **options) if _masks.are_wanted else None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
AttentionInterface.register(WITH_OWN_MASKS, _packed_attention)
AttentionMaskInterface.register(WITH_OWN_MASKS, _mask)
