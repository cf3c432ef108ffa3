"""What a network makes of a picture, and of a category. Each gives a term of its first layer."""

import math

import torch
from torch import nn
from torch.nn.functional import embedding, layer_norm

from liveloop_policies.control.flat import HASHES, Leaf

EMBEDDING = 16
_PATCH = 4  # pixels a side
_FIRST_CHANNELS = 16
_CHANNELS = 32
_LAST_SIDE = 6  # a map is halved until it is no larger
_FIRST_GAIN = 0.5
_SCRAMBLE = 10_368_889  # odd, so multiplying by it permutes the hashes


def buckets_of(hashes: torch.Tensor, buckets: int) -> torch.Tensor:
    """Two for each value, on a new last axis: values that share one are still told apart by the other."""
    whole = hashes.long()
    return torch.stack([whole % buckets, whole * _SCRAMBLE % HASHES * buckets // HASHES], -1)


class CategoryEncoder(nn.Module):
    """Hashed embeddings. They start at zero, so an unseen value says as little as a missing one."""

    def __init__(self, leaf: Leaf, outputs: int) -> None:
        super().__init__()
        self.leaf = leaf
        self.table = nn.Parameter(torch.zeros(leaf.buckets, EMBEDDING))
        self.projection = nn.Parameter(torch.randn(EMBEDDING, outputs) / math.sqrt(EMBEDDING))

    def forward(self, flat: torch.Tensor) -> torch.Tensor:
        hashes = flat[..., self.leaf.columns]
        is_present = (hashes > 0)[..., None]
        vectors = embedding(buckets_of(hashes, self.leaf.buckets), self.table).sum(-2)
        mean = (vectors * is_present).sum(-2) / is_present.sum(-2).clamp(min=1)  # over a list of values
        return mean @ self.projection

    @torch.no_grad()
    def silence(self) -> None:
        self.table.zero_()


class PictureEncoder(nn.Module):
    """Patches that do not overlap, and then strided convolutions: few enough operations to learn on a CPU."""

    def __init__(self, leaf: Leaf, outputs: int) -> None:
        super().__init__()
        self.leaf = leaf
        axis = leaf.height_axis
        height, width = leaf.shape[axis : axis + 2]
        self._axes = (math.prod(leaf.shape[:axis]), height, width, math.prod(leaf.shape[axis + 2 :]))
        # Padded, so that no row or column of pixels is left unread.
        padding = ((-height % _PATCH + 1) // 2, (-width % _PATCH + 1) // 2)
        layers = [nn.Conv2d(leaf.width // (height * width), _FIRST_CHANNELS, _PATCH, _PATCH, padding)]
        sides = [math.ceil(height / _PATCH), math.ceil(width / _PATCH)]
        while len(layers) == 1 or max(sides) > _LAST_SIDE:
            layers.append(nn.Conv2d(layers[-1].out_channels, _CHANNELS, 3, 2, 1))
            sides = [math.ceil(side / 2) for side in sides]
        self.convolutions = nn.ModuleList(layers)
        self.projection = nn.Linear(_CHANNELS * math.prod(sides), outputs, bias=False)
        self.gain = nn.Parameter(torch.full((outputs,), _FIRST_GAIN))
        for layer in layers:
            assert layer.bias is not None
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)
        nn.init.orthogonal_(self.projection.weight)

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        """From a row's `pictures`, which is uint8 and shaped (..., bytes)."""
        pixels = pictures[..., self.leaf.columns].reshape(-1, *self._axes)
        # Channels are last in memory, where a CPU's convolutions are fastest. Bytes are the cheapest to move.
        pixels = pixels.permute(0, 2, 3, 1, 4).flatten(3).contiguous().permute(0, 3, 1, 2)
        maps = pixels.to(self.projection.weight.dtype).div_(255)
        for layer in self.convolutions:
            maps = layer(maps).relu_()
        projected = self.projection(maps.permute(0, 2, 3, 1).flatten(1))
        # The maps are many and all positive, so a few of Adam's steps would saturate the next layer for good.
        outputs = layer_norm(projected, projected.shape[1:]) * self.gain
        return outputs.reshape(*pictures.shape[:-1], self.projection.out_features)

    @torch.no_grad()
    def silence(self) -> None:
        self.gain.zero_()
