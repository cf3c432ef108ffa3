"""Prints what the installed vLLM requires, less what only a GPU can use, for `pip install --requirement`."""

from importlib.metadata import requires

# torch comes from the constraints, and its companions do not import beside a CPU build.
GPU_ONLY = (
    "fastsafetensors",
    "flashinfer",
    "humming",
    "instanttensor",
    "nvidia",
    "nvtx",
    "pynvvideocodec",
    "quack",
    "tilelang",
    "tokenspeed",
    "torch",
)

for requirement in requires("vllm"):
    if "extra ==" not in requirement and not requirement.lower().startswith(GPU_ONLY):
        print(requirement)
