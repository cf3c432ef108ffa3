"""The trainer's side of a diffusion policy. It holds only the denoisers."""

import json
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch.nn.functional import pad

from liveloop_core.config import DiffusionConfig
from liveloop_core.versions.store import Store
from liveloop_policies.diffusion.checkpoint import Checkpoint
from liveloop_policies.diffusion.denoiser import require_denoisers
from liveloop_policies.diffusion.probes import make_probe, spaced
from liveloop_policies.diffusion.recipe import DiffusionRecipe
from liveloop_policies.diffusion.replay import layout, outputs_of
from liveloop_policies.diffusion.tensors import TensorReader, is_whole, tensors_in
from liveloop_policies.diffusion.trainable import Trainable
from liveloop_policies.diffusion.transitions import entropy, log_density, mean_after
from liveloop_policies.interfaces import Answer, Scores
from liveloop_policies.micro_batches import Cost, cut, positions
from liveloop_policies.placement import WHOLE, Placement
from liveloop_policies.training.batch import Recipe
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import DenoisingStep, Record

_OUTLINE = 1024  # elements of a step's mean, from which its movement is estimated


class DiffusionScorer:
    knows_staleness = True

    def __init__(self, config: DiffusionConfig, store: Store, placement: Placement = WHOLE) -> None:
        self._checkpoint = checkpoint = Checkpoint(config)
        self.base = checkpoint.base
        self.components = checkpoint.components
        self.dtype = checkpoint.dtype
        self._config = config.train
        self._read = TensorReader(store)
        self.recipe: Recipe = DiffusionRecipe(self._read)
        self._trained = {
            name: Trainable(checkpoint, name, config.train, placement) for name in checkpoint.denoisers
        }
        self.micro_batch_limit = config.train.micro_batch_steps
        self._last_trained: dict[str, DenoisingStep] = {}  # by component

    def base_tensors(self, component: str, dtype: str) -> Tensors:
        return self._checkpoint.base_tensors(component, dtype)

    def load(self, weights: Weights) -> None:
        require_denoisers(weights, self._trained)
        for name, trained in self._trained.items():
            trained.load(weights.components.get(name))

    def weights(self) -> dict[str, ComponentWeights]:
        return {name: part for name, trained in self._trained.items() if (part := trained.copy())}

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return {
            f"{component}/{name}": parameter
            for component, trained in self._trained.items()
            for name, parameter in trained.parameters.items()
        }

    def fault(self, answer: Answer) -> str | None:
        if answer.index >= len(answer.record.outputs) or not (steps := answer.output.diffusion.steps):
            return "it has no stochastic steps"
        if not len(steps) == len(answer.output.logprobs) == answer.output.delivered:
            return "its steps and its log-probabilities differ in number"
        if not math.isfinite(sum(answer.behaviour)):
            return "its log-probabilities are not finite"
        return next(filter(None, map(self._fault_of, steps)), None)

    def split(self, answers: Sequence[Answer]) -> list[list[int]]:
        return list(map(positions, cut(self.costs(answers), self.micro_batch_limit)))

    def costs(self, answers: Sequence[Answer]) -> list[Cost]:
        """In steps. An answer of several goes alone, and its own steps are batched."""
        costs: list[Cost] = []
        for alike in _by_layout([answer.output.diffusion.steps[0] for answer in answers]):
            may_join = False
            for at in alike:
                steps = answers[at].output.diffusion.steps
                passes = tuple(
                    (steps[own[0]].component, len(steps[own[0]].calls)) for own in self._batches(steps)
                )
                costs.append(Cost(at, len(steps), 1 if may_join and len(steps) == 1 else None, passes))
                may_join = len(steps) == 1
        return costs

    def observe(self, answers: Sequence[Answer]) -> bool:
        return False

    def score(
        self, answers: Sequence[Answer], *, base: bool = False, since: torch.Tensor | None = None
    ) -> Scores:
        """A KL is per element, as the log-probabilities are."""
        steps = [step for answer in answers for step in answer.output.diffusion.steps]
        is_penalised = torch.is_grad_enabled() and self._config.kl_penalty > 0
        with torch.no_grad():
            base_means = self._means(steps, base=True) if is_penalised else None
        means = self._means(steps, base)
        logprobs = torch.stack(
            [
                log_density(step.transition, mean, self._read(step.after).to(mean.device))
                for step, mean in zip(steps, means, strict=True)
            ]
        )
        deviations = logprobs.new_tensor([step.transition.deviation for step in steps])
        picked = [spaced(mean.detach(), _OUTLINE) for mean in means]
        outline = torch.stack([pad(own, (0, _OUTLINE - len(own))) for own in picked]) / deviations[:, None]
        squares = (outline - (outline if since is None else since.to(outline))).square().sum(1)
        behaviour = logprobs.new_tensor([logprob for answer in answers for logprob in answer.behaviour])
        penalties = None
        if base_means:
            gaps = [(mean - its).square().mean() for mean, its in zip(means, base_means, strict=True)]
            penalties = self._config.kl_penalty * torch.stack(gaps) / (2 * deviations**2)
        return Scores(
            logprobs,
            logprobs.new_tensor([entropy(step.transition) for step in steps]),
            outline,
            moved=squares / logprobs.new_tensor(list(map(len, picked))) / 2,
            # Over so many elements one sample's log-ratio is a close estimate.
            behaviour_kl=(behaviour - logprobs.detach()).abs(),
            features=torch.zeros(len(answers), 0),
            own_loss=penalties,
        )

    def probes(self) -> list[Record]:
        steps = self._last_trained.values()
        return [make_probe(self._trained[step.component].model, step, self.dtype) for step in steps]

    def corrected(self, answer: Answer, correction: str) -> tuple[Answer, Answer]:
        raise TypeError("a picture cannot be corrected")

    def starting_critic(
        self, critic: Tensors, answers: Sequence[Answer], features: torch.Tensor
    ) -> tuple[Tensors, list[str]]:
        raise TypeError("a diffusion policy has no critic")

    def value_function(
        self, answers: Sequence[Answer], features: torch.Tensor, with_next: bool = False
    ) -> Callable[[Tensors], torch.Tensor]:
        raise TypeError("a diffusion policy has no critic")

    def _fault_of(self, step: DenoisingStep) -> str | None:
        if step.component not in self._trained:
            return f"the model has no denoiser named {step.component!r:.80}"
        branches = sum(call.rows for call in step.calls)
        if branches not in (1, 2) or step.guided >= branches or not step.transition.deviation > 0:
            return "a step is malformed"
        if not all(map(is_whole, tensors_in(step))) or step.before.shape != step.after.shape:
            return "a tensor does not fit its shape"
        try:
            for call in step.calls:
                dict(json.loads(call.others))
        except (ValueError, TypeError):
            return "a step's arguments are not JSON"
        return None

    def _batches(self, steps: Sequence[DenoisingStep]) -> Iterator[list[int]]:
        size = self.micro_batch_limit
        return (own[start : start + size] for own in _by_layout(steps) for start in range(0, len(own), size))

    def _means(self, steps: Sequence[DenoisingStep], base: bool) -> list[torch.Tensor]:
        means: dict[int, torch.Tensor] = {}
        for own in self._batches(steps):
            batch = [steps[at] for at in own]
            for at, step, output in zip(own, batch, self._outputs(batch, base), strict=True):
                means[at] = mean_after(step.transition, self._read(step.before).to(output.device), output)
        return [means[at] for at in range(len(steps))]

    def _outputs(self, batch: list[DenoisingStep], base: bool) -> list[torch.Tensor]:
        trained = self._trained[batch[0].component]
        if base:
            with trained.base_model() as model:
                return outputs_of(model, batch, self._read)
        if torch.is_grad_enabled():
            self._last_trained[batch[0].component] = batch[0]
        return outputs_of(trained.model, batch, self._read)


def _by_layout(steps: Sequence[DenoisingStep]) -> list[list[int]]:
    alike: dict[Hashable, list[int]] = {}
    for at, step in enumerate(steps):
        alike.setdefault(layout(step), []).append(at)
    return list(alike.values())
