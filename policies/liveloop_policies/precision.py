"""Where a model runs, in what precision, and how closely two runs of it can agree."""

import math
import os
from pathlib import Path

import torch

from liveloop_core.errors import ConfigError

_DEVICE_FILES = Path("/dev")
_HALF_PRECISION_KL = 1e-2
_LARGEST_LOGIT = 32


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name.startswith(("auto", "cuda")) and not available["cuda"] and _has_visible_card():
        raise ConfigError(
            f"this machine has a GPU that PyTorch {torch.__version__} cannot use: {_cuda_fault()}. To run on "
            'the CPU, set device = "cpu", or CUDA_VISIBLE_DEVICES to nothing'
        )
    device = torch.device(next(kind for kind in available if available[kind]) if name == "auto" else name)
    beyond_last_card = device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
    if not available[device.type] or beyond_last_card:
        raise ConfigError(f"device = {name!r}, but PyTorch finds no such device")
    return device


def _has_visible_card() -> bool:
    """The driver's files are there whatever its version, and whichever build of PyTorch this is."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _cuda_fault() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return " ".join(str(error).split()).rstrip(".")
    return "it finds no CUDA device"


def choose_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if fast else "float32"


def parity_kl_limit(*dtypes: str) -> float:
    """A KL is about half the squared gap, so rounding explains 1e-10 in float32 and 3e-4 in bfloat16.

    Large models and mixtures of experts round worse, which the limit for half precision leaves room for.
    """
    return 1e-4 if all(dtype == "float32" for dtype in dtypes) else _HALF_PRECISION_KL


def rounding_gain(temperature: float, *dtypes: str) -> float:
    """How many times as large a KL rounding explains, at this temperature as at 1.

    A temperature divides the logits' errors. The KL grows as their square while they are small, and then in
    proportion. The limit for float32 has room enough as it is.
    """
    if all(dtype == "float32" for dtype in dtypes):
        return 1.0
    error = math.sqrt(2 * _HALF_PRECISION_KL)
    return (math.hypot(1, error / min(1.0, temperature)) - 1) / (math.hypot(1, error) - 1)


def probe_limit(*dtypes: str) -> float:
    """The mean gap that rounding explains on a language model's few probe tokens, between two engines.

    Logits reach about 32, and each engine rounds them in its own way. In bfloat16 that gives 0.25.
    """
    spacing = torch.finfo(torch.float32 if set(dtypes) == {"float32"} else torch.bfloat16).eps
    return max(agreement_limit("float32"), _LARGEST_LOGIT * spacing)


def agreement_limit(*dtypes: str) -> float:
    """The mean gap in log-probability that rounding explains: some 1e-5 in float32, 0.02 in bfloat16."""
    return 1e-3 if all(dtype == "float32" for dtype in dtypes) else 0.1
