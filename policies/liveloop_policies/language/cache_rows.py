"""transformers' caches of single sequences, joined into one batch and taken apart again.

Keys and values are padded on the left. Recurrent and convolution states have one size, whatever the length.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

_BY_TOKEN = ("keys", "values")  # shaped (rows, heads, tokens, width)
_BY_SEQUENCE = ("conv_states", "recurrent_states")  # a tensor, or a dict of them
_COUNTER = "cumulative_length"  # what the names of a layer's counts of tokens begin with


def join(caches: Sequence[Any], lengths: Sequence[int]) -> Any:
    longest = caches[lengths.index(max(lengths))]

    def joined(name: str, tensors: list[torch.Tensor]) -> torch.Tensor:
        if name in _BY_TOKEN:
            width = max(tensor.shape[2] for tensor in tensors)
            tensors = [F.pad(tensor, (0, 0, width - tensor.shape[2], 0)) for tensor in tensors]
        return torch.cat(tensors)

    return _rebuilt(longest, caches, joined, 0)


def row_of(cache: Any, row: int, length: int, longest: int) -> Any:
    def own(name: str, tensors: list[torch.Tensor]) -> torch.Tensor:
        tensor = tensors[0][row : row + 1]
        return (tensor[:, :, -length:] if name in _BY_TOKEN else tensor).clone()

    return _rebuilt(cache, [cache], own, longest - length)


def sizes_of(cache: Any) -> tuple[int, int]:
    """The bytes that a cache of one sequence takes for each token, and those that it takes in any case."""
    sizes = dict.fromkeys((*_BY_TOKEN, *_BY_SEQUENCE), 0)

    def note(name: str, tensors: list[torch.Tensor]) -> torch.Tensor:
        sizes[name] += tensors[0].nbytes // (tensors[0].shape[2] if name in _BY_TOKEN else 1)
        return tensors[0]

    _rebuilt(cache, [cache], note, 0)
    return sum(sizes[name] for name in _BY_TOKEN), sum(sizes[name] for name in _BY_SEQUENCE)


def _rebuilt(
    pattern: Any, sources: Sequence[Any], make: Callable[[str, list[torch.Tensor]], torch.Tensor], fewer: int
) -> Any:
    """A cache like `pattern` that has seen `fewer` tokens, with each tensor made from the sources'."""

    def made(name: str, values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: made(name, [value[key] for value in values]) for key in values[0]}
        return make(name, values) if values[0] is not None and values[0].numel() else values[0]

    cache = copy.copy(pattern)
    cache.layers = [copy.copy(layer) for layer in pattern.layers]
    for at, layer in enumerate(cache.layers):
        for name, value in list(vars(layer).items()):
            if name in _BY_TOKEN or name in _BY_SEQUENCE:
                value = made(name, [getattr(source.layers[at], name) for source in sources])
            elif name.startswith(_COUNTER):
                value = value - fewer * (value > 0)  # a layer with no state has counted nothing
            elif isinstance(value, dict):
                value = dict(value)
            setattr(layer, name, value)
    return cache
