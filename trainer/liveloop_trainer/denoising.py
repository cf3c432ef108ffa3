"""The learner of diffusion policies. Each step is a row, so that only one's activations are in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch

from liveloop_core.config import DiffusionConfig
from liveloop_core.versions.store import Store
from liveloop_policies.diffusion.scorer import DiffusionScorer
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_trainer.learner.checkpoint import ONE_PROCESS, Checkpointer
from liveloop_trainer.learner.progress import Journal
from liveloop_trainer.learner.result import UpdateResult
from liveloop_trainer.learner.update import Learner


class DenoisingScorer(Scorer, Protocol):
    def is_evicted(self, answer: Answer) -> bool: ...


class DenoisingLearner(Learner):
    scorer: DenoisingScorer

    def __init__(
        self,
        config: DiffusionConfig,
        store: Store,
        scorer: DenoisingScorer | None = None,
        checkpointer: Checkpointer = ONE_PROCESS,
    ) -> None:
        self._train = config.train
        super().__init__(scorer or DiffusionScorer(config, store), config.train, checkpointer)

    def update(self, samples: Sequence[Sample], journal: Journal | None = None) -> UpdateResult:
        """A sample is `trained` if any of its steps is."""
        kept = [at for at, sample in enumerate(samples) if not self.scorer.is_evicted(sample.answer)]
        fates = ["evicted"] * len(samples)
        if not kept:
            return UpdateResult("evicted", fates)
        owners, steps = zip(*((at, step) for at in kept for step in _steps_of(samples[at])), strict=True)
        # A batch counts answers. The KL to the base is the scorer's, which knows it exactly.
        batch_size = self._train.batch_size * len(steps) / len(kept)
        self.config = self._train.model_copy(update={"batch_size": batch_size, "kl_penalty": 0.0})
        update = super().update(steps, journal)
        for at, fate in zip(owners, update.fates, strict=True):
            fates[at] = fates[at] if fates[at] == "trained" else fate
        if update.details:
            update.details["positions"] = torch.tensor(owners)[update.details["positions"]]
        return replace(update, fates=fates)

    def _probes(self) -> list[Record]:
        return self.scorer.probes()


def _steps_of(sample: Sample) -> Iterator[Sample]:
    record, output = sample.answer.record, sample.answer.output
    for step, logprob in zip(output.diffusion.steps, output.logprobs, strict=True):
        alone = Output(logprobs=[logprob], delivered=1, diffusion={"steps": [step]})
        own = Record(version=record.version, dtype=record.dtype, context=record.context, outputs=[alone])
        yield replace(sample, answer=Answer(own))
