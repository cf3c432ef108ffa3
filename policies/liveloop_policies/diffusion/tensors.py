"""Tensors in records: the small ones inline, and the others as files in the store."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from math import prod

import torch

from liveloop_core.errors import BadVersion
from liveloop_core.versions.store import Store
from liveloop_proto.v1.record_pb2 import DenoisingStep
from liveloop_proto.v1.tensor_pb2 import Blob, Tensor

INLINE_BYTES = 256
_CACHE_BYTES = 2 << 30
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Evicted(RuntimeError):
    """A tensor's file is gone or damaged."""


def pack(tensor: torch.Tensor) -> Tensor:
    """Raises KeyError for a dtype that a record cannot hold."""
    flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return Tensor(
        dtype=_NAMES[tensor.dtype], shape=tensor.shape, data=flat.view(torch.uint8).numpy().tobytes()
    )


def tensors_in(step: DenoisingStep) -> Iterator[Tensor]:
    yield from (step.before, step.after)
    for call in step.calls:
        yield from call.tensors.values()


def spill(step: DenoisingStep, put: Callable[[bytes], Blob]) -> None:
    """Move what is large out of the step."""
    for tensor in tensors_in(step):
        if len(tensor.data) > INLINE_BYTES:
            tensor.blob.CopyFrom(put(tensor.data))


def is_whole(tensor: Tensor) -> bool:
    size = tensor.blob.size if tensor.HasField("blob") else len(tensor.data)
    is_known = tensor.dtype in _DTYPES and min(tensor.shape, default=0) >= 0
    return is_known and size == prod(tensor.shape) * _DTYPES[tensor.dtype].itemsize


def unpack(tensor: Tensor, data: bytes | None = None) -> torch.Tensor:
    """One with no content is a probe's, and stands for noise that its shape seeds, or else for ones."""
    dtype, shape, data = _DTYPES[tensor.dtype], list(tensor.shape), data or tensor.data
    if data:
        return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
    if not dtype.is_floating_point:
        return torch.ones(shape, dtype=dtype)
    noise = torch.Generator().manual_seed(zlib.crc32(repr(shape).encode()))
    return (torch.rand(shape, generator=noise, dtype=torch.float32) * 2 - 1).to(dtype)


class TensorReader:
    """Keeps what it read last, since an update reads each tensor several times."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._files: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    def __call__(self, tensor: Tensor) -> torch.Tensor:
        return unpack(tensor, self.fetch(tensor.blob) if tensor.HasField("blob") else None)

    def has_all(self, tensors: Iterable[Tensor]) -> bool:
        """Reads them, so that they are then at hand."""
        try:
            for tensor in tensors:
                if tensor.HasField("blob"):
                    self.fetch(tensor.blob)
        except Evicted:
            return False
        return True

    def fetch(self, blob: Blob) -> bytes:
        if blob.sha256 not in self._files:
            try:
                self._files[blob.sha256] = self._store.get(blob)
            except BadVersion as error:
                raise Evicted(f"{error}: see capture.disk_gib") from None
            self._size += blob.size
        self._files.move_to_end(blob.sha256)
        while self._size > _CACHE_BYTES and len(self._files) > 1:
            self._size -= len(self._files.popitem(last=False)[1])
        return self._files[blob.sha256]
