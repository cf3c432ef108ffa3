"""The trainer's side of a diffusion policy. It holds only the denoisers."""

import json
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch.nn.functional import pad

from liveloop_core.config import DiffusionConfig
from liveloop_core.versions.store import Store
from liveloop_policies.diffusion import noising
from liveloop_policies.diffusion.checkpoint import Checkpoint
from liveloop_policies.diffusion.denoiser import require_denoisers
from liveloop_policies.diffusion.probes import make_probe, spaced
from liveloop_policies.diffusion.recipe import DiffusionRecipe
from liveloop_policies.diffusion.replay import layout, outputs_of
from liveloop_policies.diffusion.tensors import TensorReader, is_whole, tensors_in
from liveloop_policies.diffusion.trainable import Trainable
from liveloop_policies.diffusion.transitions import entropy, log_density, mean_after
from liveloop_policies.interfaces import Answer, Scores, joined_outlines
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
        self.recipe: Recipe = DiffusionRecipe(config.train, self._read)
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
        if answer.index >= len(answer.record.outputs):
            return "it has no such choice"
        if noising.is_finished(answer) and self._config.learns_from_finished:
            finished = answer.output.diffusion.finished
            return noising.fault_of(finished) or next(
                filter(None, map(self._fault_of_calls, finished.levels)), None
            )
        steps = answer.output.diffusion.steps
        if not steps:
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
        for alike in _by_layout([_steps_of(answer)[0] for answer in answers]):
            may_join = False
            for at in alike:
                steps = _steps_of(answers[at])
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
        if noising.is_finished(answers[0]):
            return self._score_noised(answers, base, since)
        steps = [step for answer in answers for step in answer.output.diffusion.steps]
        means, gaps = self._means_and_gaps(steps, base)
        logprobs = self._logprobs(steps, means)
        deviations = logprobs.new_tensor([step.transition.deviation for step in steps])
        picked = [spaced(mean.detach(), _OUTLINE) for mean in means]
        outline = torch.stack([pad(own, (0, _OUTLINE - len(own))) for own in picked]) / deviations[:, None]
        squares = (outline - (outline if since is None else since.to(outline))).square().sum(1)
        behaviour = logprobs.new_tensor([logprob for answer in answers for logprob in answer.behaviour])
        return Scores(
            logprobs,
            logprobs.new_tensor([entropy(step.transition) for step in steps]),
            outline,
            moved=squares / logprobs.new_tensor(list(map(len, picked))) / 2,
            # Over so many elements one sample's log-ratio is a close estimate.
            behaviour_kl=(behaviour - logprobs.detach()).abs(),
            features=torch.zeros(len(answers), 0),
            own_loss=None if gaps is None else gaps / deviations**2,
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

    def _score_noised(self, answers: Sequence[Answer], base: bool, since: torch.Tensor | None) -> Scores:
        """The outline is the residual, with its gradient.

        Movement is the KL between Gaussians about the denoiser's estimates, each as wide as its error was.
        """
        steps = [
            noising.noised(answer.output.diffusion.finished, answer.record.noise_id, self._read.fetch)
            for answer in answers
        ]
        means, gaps = self._means_and_gaps(steps, base)
        pairs = zip(steps, means, strict=True)
        residuals = [
            spaced(mean - self._read(step.after).to(mean.device), noising.RESIDUAL) for step, mean in pairs
        ]
        outline = joined_outlines([residual[None] for residual in residuals])
        old = outline.detach() if since is None else since[:, : outline.shape[1]].to(outline)
        moved = (outline.detach() - old).square().sum(1) / old.square().sum(1).clamp(min=1e-12) / 2
        return Scores(
            self._logprobs(steps, means),
            moved.new_tensor([entropy(step.transition) for step in steps]),
            outline,
            moved,
            behaviour_kl=torch.zeros_like(moved),
            features=torch.zeros(len(answers), 0),
            own_loss=gaps,
        )

    def _means_and_gaps(
        self, steps: Sequence[DenoisingStep], base: bool
    ) -> tuple[list[torch.Tensor], torch.Tensor | None]:
        """The gaps are the KL penalty, for steps with a deviation of 1."""
        if not (torch.is_grad_enabled() and self._config.kl_penalty > 0):
            return self._means(steps, base), None
        with torch.no_grad():
            base_means = self._means(steps, base=True)
        means = self._means(steps, base)
        gaps = [(mean - its).square().mean() for mean, its in zip(means, base_means, strict=True)]
        return means, self._config.kl_penalty * torch.stack(gaps) / 2

    def _logprobs(self, steps: Sequence[DenoisingStep], means: list[torch.Tensor]) -> torch.Tensor:
        pairs = zip(steps, means, strict=True)
        return torch.stack(
            [
                log_density(step.transition, mean, self._read(step.after).to(mean.device))
                for step, mean in pairs
            ]
        )

    def _fault_of(self, step: DenoisingStep) -> str | None:
        if not step.transition.deviation > 0:
            return "a step is malformed"
        if not all(map(is_whole, tensors_in(step))) or step.before.shape != step.after.shape:
            return "a tensor does not fit its shape"
        return self._fault_of_calls(step)

    def _fault_of_calls(self, step: DenoisingStep) -> str | None:
        if step.component not in self._trained:
            return f"the model has no denoiser named {step.component!r:.80}"
        branches = sum(call.rows for call in step.calls)
        if branches not in (1, 2) or step.guided >= branches:
            return "a step is malformed"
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


def _steps_of(answer: Answer) -> Sequence[DenoisingStep]:
    """Of a finished picture: the level that it is scored at."""
    output = answer.output.diffusion
    return output.steps or output.finished.levels[:1]


def _by_layout(steps: Sequence[DenoisingStep]) -> list[list[int]]:
    alike: dict[Hashable, list[int]] = {}
    for at, step in enumerate(steps):
        # A finished picture's level has the shape of its latent only here.
        latents = frozenset(tuple(place.shape) for call in step.calls for place in call.latents.values())
        alike.setdefault((layout(step), latents), []).append(at)
    return list(alike.values())
