"""What prompts that never repeat can make a server hold. `benchmarks/server_memory.py` measures the whole."""

import subprocess
import sys

from tests.policies.helpers import generate, prompt, request

# oneDNN reports each kernel that it makes, and whether its cache had it.
KERNELS = """
import torch
from liveloop_policies.families import make_samplers
make_samplers({})
layer = torch.nn.Linear(8, 8).requires_grad_(False)
weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 32)
for rows in [*range(2, 200), 199, 2]:
    print("rows", rows, flush=True)
    torch.ops.mkldnn._linear_pointwise(torch.zeros(rows, 8), weight, None, "none", [], "")
"""


def test_the_default_cache_of_a_small_model_stops_at_65536_tokens(sampler):
    prefixes = sampler._engine._runner._prefixes
    for first in range(0, 300, 50):
        generate(sampler, [request(prompt(250, seed), max_tokens=1) for seed in range(first, first + 50)])
    held, nodes = 0, list(prefixes.root(0).children.values())
    while nodes:
        held += 1
        nodes += nodes.pop().children.values()
    assert held == 65_536


def test_a_kernel_for_a_number_of_rows_is_kept_only_while_it_is_recent():
    command = ["env", "-u", "LRU_CACHE_CAPACITY", "-u", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"]
    command += ["ONEDNN_VERBOSE=profile_create", sys.executable, "-c", KERNELS]
    log = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    *_, recent, old = log.split("rows ")
    assert "cache_miss" in old and "cache_miss" not in recent
