"""Loading a staged version of full weights into a live engine, beside copying the same bytes in memory.

The load includes the check of what was written. The whole pause adds dropping the cache, and the probes.
"""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

import torch

from benchmarks.peers.device import DEVICE, HAS_GPU
from benchmarks.peers.models import add_model_flags, language_table, model_folder
from benchmarks.peers.pairs import Figures, Report, parser_for
from benchmarks.peers.servers import temporary_folder
from liveloop_core.config import LanguageConfig
from liveloop_policies.families import make_samplers
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import ComponentWeights, Tensors, Weights


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    if HAS_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3


def copy(targets: Tensors, tensors: Tensors, _: int) -> Figures:
    """Into memory that is there already."""
    spent = milliseconds(lambda: [target.copy_(tensors[name]) for name, target in targets.items()])
    return {"ms to load": spent, "ms paused": spent}


def load(sampler: Any, tensors: Tensors, versions: "count[int]", _: int) -> Figures:
    figures, engine = {}, sampler._engine
    replace = engine.replace

    def timed(*arguments: Any) -> None:
        figures["ms to load"] = milliseconds(partial(replace, *arguments))

    staged = sampler.stage(Weights(next(versions), {COMPONENT: ComponentWeights(dict(tensors))}))
    engine.replace = timed
    figures["ms paused"] = milliseconds(partial(sampler.load, staged, []))
    del engine.replace
    return figures


def main() -> None:
    parser = parser_for(__doc__, pairs=10)
    add_model_flags(parser)
    report = Report(arguments := parser.parse_args())
    with temporary_folder() as scratch:
        table = language_table(model_folder(arguments.model, scratch), arguments.engine)
        config = LanguageConfig(**table, cache_tokens=4096, train={"lora_rank": 0})
        with closing(make_samplers({"policy": config})["policy"]) as sampler:
            tensors = sampler.base_tensors(COMPONENT, sampler.dtype)
            targets = {name: tensor.to(DEVICE, copy=True) for name, tensor in tensors.items()}
            sides = partial(load, sampler, tensors, count(1)), partial(copy, targets, tensors)
            for warm_up in sides:
                warm_up(0)
            report.compare(f"{sum(tensor.nbytes for tensor in tensors.values()) / 1e6:.0f} MB", *sides)


if __name__ == "__main__":
    main()
