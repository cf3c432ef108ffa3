"""Adam's state for a whole model, small enough to be stored with every update.

Between updates a matrix keeps only the row and column means of its second moments, as in Adafactor (Shazeer
and Stern 2018), and four bits of how far each master lies from its half-precision weight. Without those bits,
steps would have to be rounded at random to whole weights, and that noise would build up without end.
"""

import torch
import torch.nn.functional as F

_LEVELS = 7  # of a remainder, on each side of its weight
_NARROW = 32  # a last axis shorter than this is a convolution's kernel


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """A view whose last axis is the columns. The first axis stays, since ranks divide it."""
    return tensor.flatten(1) if tensor.shape[-1] < _NARROW else tensor


def second_moments(row_means: torch.Tensor, column_sums: torch.Tensor) -> torch.Tensor:
    """The matrix of rank one that has these."""
    relative = column_sums / column_sums.mean().clamp_min(torch.finfo(torch.float32).tiny)
    return row_means.unsqueeze(-1) * relative


def pack_remainders(master: torch.Tensor, weight: torch.Tensor, seed: int) -> torch.Tensor:
    """They are rounded at random, so that a step of any size counts on average.

    A code is the level plus 7. The bytes' high bits hold the first half of a row, and the low bits the rest.
    """
    # Floats of one sign are ordered as their bits are, so this is a distance at the weight's own scale.
    distance = master.view(torch.int32) - weight.float().view(torch.int32)
    generator = torch.Generator(master.device).manual_seed(seed)
    levels = torch.rand(master.shape, generator=generator, device=master.device)
    levels.add_(distance, alpha=1 / _level_size(weight.dtype))
    codes = levels.floor_().clamp_(-_LEVELS, _LEVELS).add_(_LEVELS).to(torch.uint8).flatten(1)
    first, second = F.pad(codes, (0, codes.shape[1] % 2)).tensor_split(2, dim=1)
    return first * 16 + second


def unpack_master(remainders: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """It rounds to `weight`."""
    codes = torch.cat([remainders >> 4, remainders & 15], dim=1)[:, : weight.shape[1:].numel()]
    distance = codes.int().sub_(_LEVELS).mul_(_level_size(weight.dtype))
    return distance.reshape(weight.shape).add_(weight.float().view(torch.int32)).view(torch.float32)


def _level_size(dtype: torch.dtype) -> int:
    """In steps of float32. The last level stops just short of halfway to the next weight."""
    halfway = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps) // 2
    return (halfway - 1) // _LEVELS
