"""A stack of causal attention layers, whose dropout draws from a generator that its caller gives."""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import gelu

from liveloop_core.config import TransformerConfig

Noise = torch.Generator | None  # None: no dropout


class Attended(NamedTuple):
    features: torch.Tensor  # (windows, wanted tokens, width)
    attention: list[torch.Tensor]  # by layer: (windows, heads, tokens, tokens); the last has the wanted rows


class Stack(nn.Module):
    def __init__(self, width: int, layers: int, config: TransformerConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(width, config) for _ in range(layers))
        self.norm, self._dropout = nn.LayerNorm(width), config.embedding_dropout

    def forward(self, tokens: torch.Tensor, present: torch.Tensor, wanted: slice, noise: Noise) -> Attended:
        """Tokens that are not `present` are padding. The last layer computes only those that are `wanted`."""
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        visible = (present[:, None, None] | itself).tril()  # padding sees itself, or its softmax is NaN
        bias = torch.zeros(visible.shape, device=tokens.device).masked_fill(~visible, -math.inf)
        tokens, attention = _drop(tokens.where(present[..., None], 0), self._dropout, noise), []
        for layer in self.layers:
            tokens, weights = layer(tokens, bias, wanted if layer is self.layers[-1] else slice(None), noise)
            attention.append(weights)
        return Attended(self.norm(tokens), attention)


class _Layer(nn.Module):
    def __init__(self, width: int, config: TransformerConfig) -> None:
        super().__init__()
        self._config = config
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.expand, self.contract = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(
        self, tokens: torch.Tensor, bias: torch.Tensor, wanted: slice, noise: Noise
    ) -> tuple[torch.Tensor, torch.Tensor]:
        config, normed = self._config, self.attention_norm(tokens)
        query, key, value = (
            part.unflatten(-1, (config.heads, -1)).transpose(1, 2)
            for part in (self.query(normed[:, wanted]), self.key(normed), self.value(normed))
        )
        weights = (query / math.sqrt(key.shape[-1]) @ key.mT + bias[:, :, wanted]).softmax(-1)
        mixed = self.mix((_drop(weights, config.attention_dropout, noise) @ value).transpose(1, 2).flatten(2))
        tokens = tokens[:, wanted] + _drop(mixed, config.residual_dropout, noise)
        fed = self.contract(gelu(self.expand(self.feed_norm(tokens))))
        return tokens + _drop(fed, config.residual_dropout, noise), weights


def _drop(values: torch.Tensor, share: float, noise: Noise) -> torch.Tensor:
    if noise is None or not share:
        return values
    kept = torch.rand(values.shape, generator=noise, dtype=values.dtype).ge_(share) / (1 - share)
    return values * kept.to(values.device)
