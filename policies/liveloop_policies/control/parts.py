"""Between a space's flat form and its parts: a tensor for each leaf, with the values that callers use."""

from collections.abc import Sequence

import numpy as np
import torch

from liveloop_policies.control.flat import Flat


def parts_of(space: Flat, flat: torch.Tensor, pictures: torch.Tensor | None = None) -> list[torch.Tensor]:
    """New tensors shaped (..., *the leaf's shape): float32 numbers, uint8 pictures, and else int64."""
    parts = []
    for leaf in space.leaves:
        column = pictures if leaf.kind == "picture" else flat
        assert column is not None
        part = column[..., leaf.columns].clone()
        if leaf.kind in ("choices", "category"):
            part = part.long()
        if any(leaf.starts):
            part = part + torch.tensor(leaf.starts)
        parts.append(part.reshape((*column.shape[:-1], *leaf.shape)))
    return parts


def flat_of(space: Flat, parts: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `parts_of`: the flat form, and the pictures."""
    batch = parts[0].shape[: parts[0].dim() - len(space.leaves[0].shape)]
    numbers = []
    pictures = []
    for leaf, part in zip(space.leaves, parts, strict=True):
        part = part.reshape((*batch, leaf.width))
        if leaf.kind == "picture":
            pictures.append(part)
        else:
            numbers.append((part - torch.tensor(leaf.starts) if any(leaf.starts) else part).float())
    return (
        torch.cat(numbers, -1) if numbers else torch.zeros((*batch, 0)),
        torch.cat(pictures, -1) if pictures else torch.zeros((*batch, 0), dtype=torch.uint8),
    )


def random_values(space: Flat, *batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The flat form and the pictures of arbitrary values, which are the same at every call."""
    flat = np.zeros((*batch, space.width), np.float32)
    pictures = np.zeros((*batch, space.picture_bytes), np.uint8)
    space.fill_randomly(flat, pictures, np.random.default_rng(0))
    return torch.from_numpy(flat), torch.from_numpy(pictures)
