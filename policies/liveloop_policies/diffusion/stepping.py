"""One run of a pipeline, seen from its scheduler: where it takes turns, and where noise enters."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput

from liveloop_policies.diffusion.arguments import Unreplayable, pack_call
from liveloop_policies.diffusion.finishing import Finishing
from liveloop_policies.diffusion.levels import meaning_at
from liveloop_policies.diffusion.mixing import Rows, branches_of, recognise
from liveloop_policies.diffusion.tensors import pack
from liveloop_policies.diffusion.transitions import Rule, log_density, mean_after
from liveloop_proto.v1.record_pb2 import DenoisingStep, Output, Transition


@dataclass(frozen=True)
class Exploring:
    rule: Rule
    noise: torch.Generator
    guidances: Sequence[float]  # every number that the pipeline might be guiding by


@dataclass(frozen=True)
class Call:
    component: str
    arguments: dict[str, Any]
    output: Rows


class Stepper:
    def __init__(
        self, exploring: Exploring | None, after_step: Callable[[], None], finishing: Finishing | None = None
    ) -> None:
        self.output = Output()  # the stochastic steps, and their log-probabilities
        self.calls: list[Call] = []  # of the denoisers, since the last step
        self.fault: str | None = None  # why a step could not be kept for training
        self._exploring = exploring
        self._finishing = finishing
        self._after_step = after_step
        self._index = 0
        self._skipped = 0  # steps of the schedule, before the run's first
        self._unused: dict[str, Any] = {}  # the scheduler's attributes before its first step
        self._mixing: DenoisingStep | None = None  # how the last step was guided

    @contextmanager
    def scheduler_like(self, original: Any) -> Iterator[Any]:
        """A scheduler for this run alone, whose steps come here."""
        scheduler = self._scheduler = copy.deepcopy(original)
        self._own_step = scheduler.step
        scheduler.step = wraps(scheduler.step)(lambda *given, **named: self._step(*given, **named))
        try:
            yield scheduler
        finally:
            del scheduler.step  # a cycle, which would keep latents on the device until it is collected

    def _step(self, model_output: Any, timestep: Any, sample: Any, *others: Any, **named: Any) -> Any:
        after = None
        try:
            after = self._keep(model_output, timestep, sample)
        except Unreplayable as error:
            self.fault = str(error)
        if after is None:
            result = self._own_step(model_output, timestep, sample, *others, **named)
        else:
            self._begin_anew()
            result = SchedulerOutput(prev_sample=after) if named.get("return_dict", True) else (after,)
        if self._finishing:
            self._finishing.last = result[0]
        self.calls = []
        self._index += 1
        self._after_step()
        return result

    def _keep(self, output: Any, timestep: Any, before: Any) -> torch.Tensor | None:
        """Records what training needs of a step. Returns the next latent, if the step is stochastic."""
        if not (self._exploring or self._finishing):
            return None
        if not (isinstance(before, torch.Tensor) and before.shape == output.shape):
            raise Unreplayable("its scheduler is not given one output for each element of the latent")
        if not self._index:
            self._skipped = _first_place(self._scheduler, timestep)
        if self._finishing:
            self._note(self._finishing, output, before)
        return self._explore(self._exploring, output, before) if self._exploring else None

    def _note(self, finishing: Finishing, output: torch.Tensor, before: torch.Tensor) -> None:
        if finishing.wants(self._index, len(self._scheduler.timesteps) - self._skipped):
            meaning = meaning_at(self._scheduler, self._skipped + self._index)
            finishing.note(self._describe(meaning, output, before, finishing.guidances))

    def _explore(self, how: Exploring, output: torch.Tensor, before: torch.Tensor) -> torch.Tensor | None:
        if not self._index:
            self._unused = _copy_of(vars(self._scheduler))
        transition = how.rule.transition(self._scheduler, self._index, self._skipped)
        if not transition:
            return None
        step = self._describe(transition, output, before, how.guidances)
        mean = mean_after(transition, before, output)
        noise = torch.randn(mean.shape, generator=how.noise, dtype=torch.float32).to(mean.device)
        after = (mean + transition.deviation * noise).to(before.dtype)  # and so scored as it is stored
        step.after.CopyFrom(pack(after))
        self.output.diffusion.steps.append(step)
        self.output.logprobs.append(log_density(transition, mean, after).item())
        return after

    def _begin_anew(self) -> None:
        """A solver's history says nothing of a latent that it did not make.

        It must also know its place at once, since Euler's scales the denoiser's next input by it.
        """
        if hasattr(self._scheduler, "set_begin_index"):
            vars(self._scheduler).update(_copy_of(self._unused), _step_index=None)
            self._scheduler.set_begin_index(self._skipped + self._index + 1)

    def _describe(
        self, transition: Transition, output: torch.Tensor, before: torch.Tensor, guidances: Sequence[float]
    ) -> DenoisingStep:
        branches = [branch for call in self.calls for branch in branches_of(call.output)]
        if len(branches) not in (1, 2):
            raise Unreplayable(f"a step mixes {len(branches)} outputs of the denoiser, and not one or two")
        if len({call.component for call in self.calls}) > 1:
            raise Unreplayable("a step mixes the outputs of two denoisers")
        self._mixing = recognise(branches, output, guidances, self._mixing)
        if not self._mixing:
            raise Unreplayable("a step follows neither the denoiser's output nor a known kind of guidance")
        step = DenoisingStep(
            index=self._index,
            component=self.calls[0].component,
            before=pack(before),
            calls=[pack_call(call.arguments, len(call.output)) for call in self.calls],
            transition=transition,
        )
        step.MergeFrom(self._mixing)
        return step


def _copy_of(attributes: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's own. It changes its lists in place, but never a tensor."""
    own = {name: value for name, value in attributes.items() if name != "step"}
    return {name: list(value) if isinstance(value, list) else value for name, value in own.items()}


def _first_place(scheduler: Any, timestep: Any) -> int:
    """Of a run in its schedule. One from a partly noised image leaves out the first steps."""
    told: int | None = getattr(scheduler, "begin_index", None)
    return int((scheduler.timesteps - timestep).abs().argmin()) if told is None else told
