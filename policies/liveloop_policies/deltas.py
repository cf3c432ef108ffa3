"""Lossless differences between two sets of tensors.

A changed tensor becomes one zstd frame. It holds, for the elements whose bits differ, the gaps between their
positions as uint32, then the zigzagged differences of their bits read as integers. Both are little-endian and
stored a byte plane at a time, as the high planes are nearly all zero.
"""

import zlib
from typing import Any

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray

from liveloop_core.errors import BadVersion

Tensors = dict[str, torch.Tensor]

_GAP = np.dtype("<u4")


def are_alike(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(
        (tensor.shape, tensor.dtype) == (second[name].shape, second[name].dtype) and tensor.numel() <= 2**32
        for name, tensor in first.items()
    )


def difference(old: Tensors, new: Tensors) -> Tensors:
    frames, compressor = {}, zstandard.ZstdCompressor(level=1)
    for name, tensor in new.items():
        before, after = _bits(old[name]), _bits(tensor)
        if len(changed := np.flatnonzero(before != after)):
            steps = after[changed] - before[changed]  # wraps around, and so is always reversible
            zigzag = (steps << 1) ^ (steps >> (8 * steps.itemsize - 1))
            gaps = np.diff(changed, prepend=0).astype(_GAP)
            # A block per plane, so that each gets its own entropy code.
            stream = compressor.compressobj(gaps.nbytes + zigzag.nbytes)
            blocks = [
                stream.compress(plane.tobytes()) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
                for numbers in (gaps, zigzag)
                for plane in numbers.view(np.uint8).reshape(len(changed), -1).T
            ]
            frames[name] = torch.frombuffer(bytearray().join([*blocks, stream.flush()]), dtype=torch.uint8)
    return frames


def apply(tensors: Tensors, frames: Tensors) -> None:
    """In place."""
    for name, frame in frames.items():
        try:
            bits = _bits(tensors[name])
            planes = np.frombuffer(zstandard.decompress(frame.numpy().tobytes()), np.uint8)
            planes = planes.reshape(_GAP.itemsize + bits.itemsize, -1)
            changed = _from_planes(planes[: _GAP.itemsize], _GAP).cumsum(dtype=np.int64)
            zigzag = _from_planes(planes[_GAP.itemsize :], np.dtype(f"<u{bits.itemsize}"))
            bits[changed] += ((zigzag >> 1) ^ -(zigzag & 1)).view(bits.dtype)
        except (KeyError, ValueError, IndexError, zstandard.ZstdError) as error:
            raise BadVersion(f"the delta of {name} does not fit: {error}") from None


def checksum(tensors: Tensors) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(_bits(tensors[name]).data, zlib.crc32(name.encode(), crc))
    return crc


def _bits(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.view(-1).view(torch.uint8).numpy().view(f"<i{tensor.element_size()}")


def _from_planes(planes: NDArray[np.uint8], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(planes.T).view(dtype)[:, 0]
