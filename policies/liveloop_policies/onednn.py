"""The kernels that oneDNN compiles on a CPU: one for each layer's shape and each number of rows in a pass."""

import os

KEPT_KERNELS = 128  # at about 0.4 MB each, the default of 1,024 outweighs a small model


def bound_kernel_caches() -> None:
    """oneDNN and PyTorch's wrapper of it each read their limit once, before the first kernel."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KEPT_KERNELS))
