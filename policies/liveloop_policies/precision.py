"""Where a model runs, in what precision, and how closely two runs of it can agree."""

import torch

from liveloop_core.errors import ConfigError


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(kind for kind in available if available[kind]) if name == "auto" else name)
    beyond_last_card = device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
    if not available[device.type] or beyond_last_card:
        raise ConfigError(f"device = {name!r}, but PyTorch finds no such device")
    return device


def choose_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if fast else "float32"


def parity_kl_limit(*dtypes: str) -> float:
    """A KL is about half the squared gap, so rounding explains 1e-10 in float32 and 3e-4 in bfloat16.

    Large models and mixtures of experts round worse, which the limit for half precision leaves room for.
    """
    return 1e-4 if all(dtype == "float32" for dtype in dtypes) else 1e-2


def agreement_limit(*dtypes: str) -> float:
    """The mean gap in log-probability that rounding explains: some 1e-5 in float32, 0.02 in bfloat16."""
    return 1e-3 if all(dtype == "float32" for dtype in dtypes) else 0.1
