"""Rounds of generating, updating and swapping, with a sampler and a learner in one process."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from liveloop_core.config import parse_config
from liveloop_core.versions.store import Store
from liveloop_policies.families import make_samplers, make_scorer, plan_scorers
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_trainer.learner.update import Learner

ROUNDS = 2  # the second is warm, and its parity is that of a swapped version


class Rounds:
    """Each figure is written as soon as it is known, so that a crash leaves those before it."""

    def __init__(self, file: Path) -> None:
        self.store = Store(str(file.parent / "store"))
        self._file = file
        self._figures: dict[str, Any] = {}

    def run(self, table: dict[str, Any], generate: Callable[[Any, Weights], list[Sample]]) -> None:
        """`generate` takes the sampler, and the staged version that it is to answer with."""
        config = parse_config({"policies": {"check": table}}).policies["check"]
        with self._measured("load"):
            planned, placement = plan_scorers({"check": config})["check"]
            learner = Learner(make_scorer(planned, self.store, placement), config.train)
            sampler = make_samplers({"check": config})["check"]
            served = sampler.stage(Weights())
            sampler.load(served, [])
        self._note({"parameters": sampler.parameter_count, "dtype": sampler.dtype})
        try:
            for version in range(1, ROUNDS + 1):
                with self._measured("generate"):
                    samples = generate(sampler, served)
                actions = sum(len(sample.answer.behaviour) or 1 for sample in samples)
                self._note({"actions a second": actions / self._figures["generate, seconds"]})
                with self._measured("update"):
                    update = learner.update(samples)
                self._note({name: update.report.get(name) for name in ("parity_error", "parity_kl", "kl")})
                if update.outcome != "published":
                    raise SystemExit(f"update {version} was {update.outcome}: {update.report}")
                learner.name_version(version)
                with self._measured("swap"):
                    served = sampler.stage(learner.weights)
                    sampler.load(served, update.probes)  # which refuses a version that fails its probes
                    sampler.unload(version - 1)
                self._note({"version": version})
            # A finished picture has no log-probabilities to audit.
            if self._figures["parity_error"] is None and samples[0].answer.behaviour:
                raise SystemExit("the last update made no parity audit")
        finally:
            sampler.close()

    @contextmanager
    def _measured(self, phase: str) -> Iterator[None]:
        if has_gpu := torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        yield
        if has_gpu:
            torch.cuda.synchronize()
            self._note({f"{phase}, peak GiB": torch.cuda.max_memory_allocated() / 2**30})
        self._note({f"{phase}, seconds": time.perf_counter() - began})

    def _note(self, figures: dict[str, Any]) -> None:
        self._figures |= figures
        self._file.write_text(json.dumps(self._figures), encoding="utf-8")
