"""A diffusion policy's batch. Each denoising step is a row, so that only one's activations are in memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, pstdev

from liveloop_core.config import DiffusionTrainConfig, UpdateConfig
from liveloop_core.log.fates import EVICTED
from liveloop_policies.diffusion.forward_update import ForwardUpdate
from liveloop_policies.diffusion.noising import at_level, is_finished
from liveloop_policies.diffusion.pace import Evidence
from liveloop_policies.diffusion.tensors import TensorReader, tensors_in
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.batch import Recipe, TrainBatch, rows_of
from liveloop_policies.training.samples import Sample, any_revised
from liveloop_policies.training.trajectories import Turns, has_spread
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.record_pb2 import Output, Record


class DiffusionRecipe(Recipe):
    def __init__(self, config: DiffusionTrainConfig, reader: TensorReader) -> None:
        self._reader = reader
        self._most_rate = math.inf
        self._forward: ForwardUpdate | None = None
        if config.learns_from_finished:
            # Its rate is only a ceiling, and far too high for steps that were served before it took over.
            self._most_rate = DiffusionTrainConfig(
                algorithm="flow_grpo", lora_rank=config.lora_rank
            ).learning_rate
            self._forward = ForwardUpdate(config, reader)
        self.own_update = self._forward

    def make_batch(self, samples: Sequence[Sample], config: UpdateConfig, version: int) -> TrainBatch:
        dropped = {at: EVICTED for at, sample in enumerate(samples) if self._is_evicted(sample.answer)}
        kept = [at for at in range(len(samples)) if at not in dropped]
        if not kept:
            return TrainBatch(dropped=dropped, empty_outcome=EVICTED)

        samples = _with_picks_to_scale(samples)
        steps, positions = [], []
        for at in kept:
            for step in self.parts(samples[at].answer):
                steps.append(replace(samples[at], answer=step))
                positions.append(at)
        turns = Turns(steps)  # the steps of one picture share its cell, and so its advantage
        if not has_spread(turns.rewards) and not any_revised(steps):
            return TrainBatch(dropped=dropped)
        return TrainBatch(
            rewarded=[replace(row, position=at) for row, at in zip(rows_of(steps), positions, strict=True)],
            trajectories=turns,
            full_size=config.batch_size * len(steps) / len(kept),  # train.batch_size counts pictures
            rate_scale=self._most_rate / config.learning_rate
            if config.learning_rate > self._most_rate
            else 1.0,
            has_own_kl_penalty=True,  # between two Gaussians it is known exactly
            dropped=dropped,
        )

    def parts(self, answer: Answer) -> Sequence[Answer]:
        if is_finished(answer):
            return [at_level(answer, 0, seed=0)]
        record, output = answer.record, answer.output
        outputs = (
            Output(logprobs=[logprob], delivered=1, spans=output.spans, diffusion={"steps": [step]})
            for step, logprob in zip(output.diffusion.steps, output.logprobs, strict=True)
        )
        labels = {name: getattr(record, name) for name in ("version", "dtype", "context", "assignment")}
        return [Answer(Record(**labels, outputs=[own])) for own in outputs]

    def action_dimensions(self, answer: Answer) -> list[int]:
        return [math.prod(step.after.shape) for step in answer.output.diffusion.steps]

    def state(self) -> Tensors:
        return self._forward.evidence.state() if self._forward else {}

    def restore(self, state: Tensors) -> None:
        if self._forward:
            self._forward.evidence = Evidence.restored(state)

    def _is_evicted(self, answer: Answer) -> bool:
        tensors = (tensor for step in answer.output.diffusion.steps for tensor in tensors_in(step))
        return not self._reader.has_all(tensors)


def _with_picks_to_scale(samples: Sequence[Sample]) -> list[Sample]:
    """A deviation above and below the others' mean, as an algorithm may compare them with the whole batch."""
    others = [sample.reward for sample in samples if sample.reward is not None and not sample.is_pick]
    mean = fmean(others or [0.0])
    deviation = pstdev(others or [0.0]) or max(1.0, abs(mean))
    return [
        replace(sample, reward=mean + deviation * (2 * sample.reward - 1))
        if sample.is_pick and sample.reward is not None
        else sample
        for sample in samples
    ]
