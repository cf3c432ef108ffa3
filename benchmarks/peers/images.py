"""Pictures a second through REST with capture on, beside the bare diffusers pipeline in this process.

Each caller asks for one picture at a time, and the pipeline is called with a batch of one for each caller.
The bare side ends at PIL images. liveloop goes on to the PNG, the stored latents, the record and the reply.
"""

import argparse
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import diffusers
import torch

from benchmarks.peers.device import DEVICE, DTYPE
from benchmarks.peers.pairs import Figures, Report, cores, parser_for
from benchmarks.peers.servers import POLICY, liveloop_serve
from liveloop import Client

_DEFAULT = "default"


def rate(make: Callable[[], object], pictures: int, _: int) -> Figures:
    began = time.perf_counter()
    make()
    return {"pictures a second": pictures / (time.perf_counter() - began)}


def bare_pipeline(model: str) -> Any:
    """liveloop serves a DDPM model as DDIM, whose steps can be skipped."""
    is_ddpm = diffusers.DiffusionPipeline.load_config(model)["_class_name"] == "DDPMPipeline"
    kind = diffusers.DDIMPipeline if is_ddpm else diffusers.DiffusionPipeline
    pipeline = kind.from_pretrained(model, dtype=getattr(torch, DTYPE), use_safetensors=True).to(DEVICE)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def call_bare(pipeline: Any, arguments: argparse.Namespace) -> None:
    count = arguments.callers
    batch = {"prompt": [arguments.prompt] * count} if arguments.prompt else {"batch_size": count}
    for _ in range(arguments.pictures):
        pipeline(num_inference_steps=arguments.steps, **batch)


def call_server(client: Client, arguments: argparse.Namespace) -> list[str]:
    """The inferences' ids. The callers do not wait for each other, so they arrive a little apart."""

    def ask(_: int) -> list[str]:
        return [client.generate_images(POLICY, arguments.prompt).id for _ in range(arguments.pictures)]

    with ThreadPoolExecutor(arguments.callers) as callers:
        return [own for ids in callers.map(ask, range(arguments.callers)) for own in ids]


def is_captured(client: Client, inference_id: str) -> bool:
    (choice,) = client.inference(inference_id)["choices"]
    return bool(choice["logprobs"] or choice["noise_levels"])


def main() -> None:
    parser = parser_for(__doc__, pairs=20)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--prompt", default="", help="for a model that takes one")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--callers", type=int, default=8)
    parser.add_argument("--pictures", type=int, default=1, help="for each caller in a run")
    parser.add_argument("--algorithms", nargs="+", default=[_DEFAULT, "flow_grpo"])
    arguments = parser.parse_args()
    report = Report(arguments)
    torch.set_num_threads(cores())
    theirs = partial(call_bare, bare_pipeline(arguments.model), arguments)
    theirs()
    for algorithm in arguments.algorithms:
        table = {"kind": "diffusion", "model": arguments.model, "dtype": DTYPE, "steps": arguments.steps}
        if algorithm != _DEFAULT:
            table["train.algorithm"] = algorithm
        with liveloop_serve(table, cores()) as server, Client(server.url) as client:
            ours = partial(call_server, client, arguments)
            if not all(is_captured(client, own) for own in ours()):
                sys.exit("a picture was not captured for training")
            pictures = arguments.callers * arguments.pictures
            work = f"{algorithm} algorithm, {arguments.callers} callers, {arguments.steps} steps"
            report.compare(work, partial(rate, ours, pictures), partial(rate, theirs, pictures))


if __name__ == "__main__":
    main()
