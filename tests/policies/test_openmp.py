import subprocess
import sys

import pytest

PROGRAM = """
import psutil, torch
from liveloop_policies.openmp import dismiss_helpers

torch.set_num_threads(3)
threads = psutil.Process().num_threads
for _ in range(2):
    assert torch.ones(1 << 20).sum() == 1 << 20
    busy = threads()
    dismiss_helpers()
    while threads() != busy - 2:
        pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP is what torch has on Linux")
def test_a_thread_s_helpers_end_and_come_back_when_it_computes_again():
    assert subprocess.run([sys.executable, "-c", PROGRAM], timeout=120).returncode == 0
