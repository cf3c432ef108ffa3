"""Pictures a second through REST with capture on, beside the bare diffusers pipeline in this process.

The bare side ends at a PIL image. liveloop goes on to the PNG, the stored latents, the record and the reply.
"""

import sys
import time
from functools import partial
from typing import Any

import diffusers
import torch

from benchmarks.peers.device import DEVICE, DTYPE
from benchmarks.peers.pairs import Figures, Report, cores, parser_for
from benchmarks.peers.servers import POLICY, liveloop_serve
from liveloop import Client


def rate(make: Any, pictures: int, _: int) -> Figures:
    began = time.perf_counter()
    for _ in range(pictures):
        make()
    return {"pictures a second": pictures / (time.perf_counter() - began)}


def bare_pipeline(model: str) -> Any:
    """liveloop serves a DDPM model as DDIM, whose steps can be skipped."""
    is_ddpm = diffusers.DiffusionPipeline.load_config(model)["_class_name"] == "DDPMPipeline"
    kind = diffusers.DDIMPipeline if is_ddpm else diffusers.DiffusionPipeline
    pipeline = kind.from_pretrained(model, dtype=getattr(torch, DTYPE), use_safetensors=True).to(DEVICE)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def main() -> None:
    parser = parser_for(__doc__, pairs=20)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--prompt", default="", help="for a model that takes one")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--pictures", type=int, default=1, help="in a run")
    report = Report(arguments := parser.parse_args())
    torch.set_num_threads(cores())
    table = {"kind": "diffusion", "model": arguments.model, "dtype": DTYPE, "steps": arguments.steps}
    with liveloop_serve(table, cores()) as server, Client(server.url) as client:
        prompt = {"prompt": arguments.prompt} if arguments.prompt else {}
        ours = partial(client.generate_images, POLICY, arguments.prompt)
        theirs = partial(bare_pipeline(arguments.model), num_inference_steps=arguments.steps, **prompt)
        if not client.inference(ours().id)["choices"][0]["logprobs"]:
            sys.exit("no stochastic step was captured")
        theirs()
        report.compare(
            f"{arguments.steps} steps", *(partial(rate, side, arguments.pictures) for side in (ours, theirs))
        )


if __name__ == "__main__":
    main()
