"""One run of a pipeline, seen from its scheduler: where it takes turns, and where noise enters."""

import copy
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, Protocol

import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput

from liveloop_policies.diffusion.levels import UnknownLevel, meaning_at
from liveloop_policies.diffusion.replay import guide
from liveloop_policies.diffusion.tensors import pack
from liveloop_policies.diffusion.transitions import Rule, log_density, mean_after
from liveloop_proto.v1.record_pb2 import DenoiserCall, DenoisingStep, Output, Transition

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exploring:
    rule: Rule
    noise: torch.Generator
    guidances: Sequence[float]  # every number that the pipeline might be guiding by


@dataclass(frozen=True)
class Call:
    component: str
    arguments: dict[str, Any]
    output: torch.Tensor


class Unreplayable(Exception):
    """A step cannot be taken again from a record. The message says why."""


class Finishing(Protocol):
    """Keeps what it takes to learn from the finished picture."""

    guidances: Sequence[float]
    last: Any  # the latent after the latest step

    def wants(self, index: int, steps: int) -> bool: ...

    def note(self, step: DenoisingStep) -> None: ...


class Stepper:
    def __init__(
        self, exploring: Exploring | None, after_step: Callable[[], None], finishing: Finishing | None = None
    ) -> None:
        self.fault: str | None = None  # why a step could not be kept for training
        self._finishing = finishing
        self.output = Output()  # the stochastic steps, and their log-probabilities
        self.calls: list[Call] = []  # of the denoisers, since the last step
        self._exploring, self._after_step = exploring, after_step
        self._index = self._skipped = 0
        self._has_strayed = False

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
        if (self._exploring or self._finishing) and not self._index:
            self._skipped = _first_place(self._scheduler, timestep)
        if self._finishing:
            self._note(self._finishing, model_output, sample)
        if self._exploring and not self._index:
            self._unused = copy.copy(self._scheduler)
            del self._unused.step
            self._unused = copy.deepcopy(self._unused)
        after = self._explore(self._exploring, model_output, sample) if self._exploring else None
        if after is None:
            result = self._stock_step()(model_output, timestep, sample, *others, **named)
        else:
            result = SchedulerOutput(prev_sample=after) if named.get("return_dict", True) else (after,)
        if self._finishing:
            self._finishing.last = result[0]
        self._has_strayed, self.calls = after is not None, []
        self._index += 1
        self._after_step()
        return result

    def _note(self, finishing: Finishing, output: torch.Tensor, before: torch.Tensor) -> None:
        if self.fault or not finishing.wants(self._index, len(self._scheduler.timesteps) - self._skipped):
            return
        try:
            meaning = meaning_at(self._scheduler, self._skipped + self._index)
            step = self._describe(meaning, output, finishing.guidances)
            step.before.CopyFrom(pack(before))
            finishing.note(step)
        except (Unreplayable, UnknownLevel) as error:
            self.fault = str(error)

    def _stock_step(self) -> Any:
        """A solver's count and history say nothing of a latent that it did not make, so it begins anew."""
        if self._has_strayed and hasattr(self._unused, "set_begin_index"):
            solver = copy.deepcopy(self._unused)
            solver.set_begin_index(self._skipped + self._index)
            self._own_step = solver.step
        return self._own_step

    def _explore(self, how: Exploring, output: torch.Tensor, before: torch.Tensor) -> torch.Tensor | None:
        if not (transition := how.rule.transition(self._scheduler, self._index, self._skipped)):
            return None
        try:
            step = self._describe(transition, output, how.guidances)
        except Unreplayable as error:
            self.fault = str(error)
            _warn_once(str(error))
            return None
        mean = mean_after(transition, before, output)
        noise = torch.randn(mean.shape, generator=how.noise, dtype=torch.float32).to(mean.device)
        after = (mean + transition.deviation * noise).to(before.dtype)  # and so scored as it is stored
        step.before.CopyFrom(pack(before))
        step.after.CopyFrom(pack(after))
        self.output.diffusion.steps.append(step)
        self.output.logprobs.append(log_density(transition, mean, after).item())
        return after

    def _describe(
        self, transition: Transition, output: torch.Tensor, guidances: Sequence[float]
    ) -> DenoisingStep:
        branches = [row for call in self.calls for row in call.output.split(1)]
        if len(branches) not in (1, 2) or len({call.component for call in self.calls}) > 1:
            raise Unreplayable(f"a step has {len(branches)} outputs of denoisers")
        for guided, guidance in ((at, scale) for at in range(len(branches)) for scale in (*guidances, 1.0)):
            if torch.equal(guide(branches, guided, guidance).to(output.dtype), output):
                return DenoisingStep(
                    index=self._index,
                    component=self.calls[0].component,
                    calls=map(_pack_call, self.calls),
                    guided=guided,
                    guidance=guidance,
                    transition=transition,
                )
        raise Unreplayable("a step follows neither the denoiser's output nor plain classifier-free guidance")


def _first_place(scheduler: Any, timestep: Any) -> int:
    """Of a run in its schedule. One from a partly noised image leaves out the first steps."""
    told: int | None = getattr(scheduler, "begin_index", None)
    return int((scheduler.timesteps - timestep).abs().argmin()) if told is None else told


def _pack_call(call: Call) -> DenoiserCall:
    tensors = {name: value for name, value in call.arguments.items() if isinstance(value, torch.Tensor)}
    try:
        return DenoiserCall(
            tensors={name: pack(tensor) for name, tensor in tensors.items()},
            others=json.dumps({name: value for name, value in call.arguments.items() if name not in tensors}),
            rows=len(call.output),
        )
    except (KeyError, TypeError):
        raise Unreplayable("the denoiser takes an argument that is neither a tensor nor JSON") from None


@cache
def _warn_once(reason: str) -> None:
    logger.warning("a pipeline is served with no stochastic steps, as they cannot be replayed: %s", reason)
