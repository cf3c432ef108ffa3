"""The helper threads that OpenMP keeps for each thread that has computed."""

import ctypes
import os
from contextlib import suppress

_SOFT_PAUSE = 1


def dismiss_helpers() -> None:
    """End this thread's. They come back if it computes again.

    With more helpers than cores, even idle ones, GNU OpenMP lets all of them sleep between operations.
    A model on a CPU then spends several per cent of its time on waking them.
    """
    with suppress(OSError, AttributeError):  # another runtime, or an older one
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)
