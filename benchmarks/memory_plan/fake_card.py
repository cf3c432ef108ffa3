"""A card for fake tensors, and a count of what is on it.

A build of PyTorch for the CPU cannot run a backward pass on a fake `cuda`, so `meta` stands for the card.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers import masking_utils

from liveloop_trainer.learner.update import Learner

CARD = torch.device("meta")
_GRANULE = 512  # to which CUDA's allocator rounds a tensor's bytes
aten = torch.ops.aten


class Peak(TorchDispatchMode):
    """Counts each storage on a device from the operation that makes it until it is freed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.bytes = 0
        self._device = device
        self._now = 0
        self._live: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:  # most calls, and slow through the modes below
            return args[0].fake_device
        result = func(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and _device_of(tensor) == self._device:
                self._note(tensor.untyped_storage())
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._live:
            size = -(-storage.nbytes() // _GRANULE) * _GRANULE
            self._live.add(id(storage))
            self._now += size
            self.bytes = max(self.bytes, self._now)
            weakref.finalize(storage, self._forget, id(storage), size)

    def _forget(self, key: int, size: int) -> None:
        self._live.remove(key)
        self._now -= size


def _device_of(tensor: torch.Tensor) -> torch.device:
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


class _AllIsWell(TorchDispatchMode):
    """Fake tensors hold no values, so every check of one passes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.equal.default:
            return True
        if func is aten._local_scalar_dense.default and getattr(args[0], "constant", None) is None:
            return True if args[0].dtype == torch.bool else 1
        return func(*args, **kwargs or {})


class _HostGenerator(torch.Generator):
    """`meta` has none of its own."""

    def __new__(cls, *_: Any) -> "_HostGenerator":
        return super().__new__(cls)


@contextmanager
def fake_card(patches: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """`patches` are a family's own: each an object, the name of its attribute, and what stands in."""
    with ExitStack() as stack:
        for target, name, replacement in (
            *patches,
            (torch, "Generator", _HostGenerator),
            (masking_utils, "is_tracing", lambda *_: False),  # or it makes masks that a real pass leaves out
            (torch.nn.Module, "to", moved),
            (torch.nn.functional, "scaled_dot_product_attention", _fused_attention),
            (sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None),
        ):
            stack.enter_context(patch.object(target, name, replacement))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(_AllIsWell())
        yield


def give_gradient(learner: Learner) -> None:
    for master in learner._optimizer._masters.values():
        master.grad = torch.zeros_like(master)


def uncounted(function: Callable[..., Any], *arguments: Any) -> Any:
    """A skeleton is on `meta` too, and takes no memory."""
    with _disable_current_modes():
        return function(*arguments)


def moved(model: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """`Module.to` swaps tensors in place, which fake ones do not allow."""
    convert(model, lambda tensor: tensor.detach().to(device))
    return model


def convert(model: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    changed: dict[torch.Tensor, torch.Tensor] = {}  # so that tied weights stay tied
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, change(buffer))
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in changed:
                changed[parameter] = torch.nn.Parameter(change(parameter), parameter.requires_grad)
            setattr(module, name, changed[parameter])


def _fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """The kernels that CUDA would choose. Any other device would make the whole matrix of scores."""
    if attn_mask is None and query.dtype != torch.float32 and query.shape[-1] <= 256:
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal)[0]
    if key.shape[1] != query.shape[1]:
        return aten.scaled_dot_product_attention(query, key, value, attn_mask, is_causal=is_causal, **options)
    bias = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, 0.0, is_causal)[0]
