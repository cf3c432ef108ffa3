"""A card for machines that have none. Its tensors are on the CPU, and may not meet those that say so."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CARD = torch.device("cpu", 1)
# CUDA lets these cross devices, and PyTorch sorts the tensors of the last two kinds by device itself.
_CROSSING = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "_foreach_", "_fused_")


def is_on_card(tensor):
    return getattr(tensor.untyped_storage(), "is_on_card", False)


def _put(result, on_card):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            tensor.untyped_storage().is_on_card = on_card
    return result


class PretendedCard(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        if name == "__deepcopy__":
            return _put(function(*args), is_on_card(args[0]))
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        devices = [
            torch.device(own) for own in leaves if isinstance(own, torch.device | str) and "cpu" in str(own)
        ]
        on_card = any(map(is_on_card, tensors))
        if name == "__get__" and function.__self__.__name__ == "device" and on_card:
            return CARD
        if name == "_parse_to" or name.startswith(_CROSSING):
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            goes_to_card = devices[0] == CARD if devices else name == "to" and is_on_card(tensors[-1])
            result = function(*args, **kwargs)
            return _put(result if goes_to_card == is_on_card(args[0]) else result.clone(), goes_to_card)

        is_indexed_from_cpu = name in ("__getitem__", "__setitem__") and is_on_card(args[0])
        if on_card and not is_indexed_from_cpu:
            assert name not in ("numpy", "__array__"), "a tensor on the card has no array"
            assert all(is_on_card(own) or not own.dim() for own in tensors), f"{name} mixes two devices"
        result = function(*args, **kwargs)
        return _put(result, True) if (devices[0] == CARD if devices else on_card) else result
