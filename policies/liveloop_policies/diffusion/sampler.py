"""The server's side of a diffusion policy."""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from liveloop_core.config import DiffusionConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.diffusion import exchange
from liveloop_policies.diffusion.abilities import Abilities, Plan
from liveloop_policies.diffusion.checkpoint import Checkpoint, tensors_of
from liveloop_policies.diffusion.denoiser import Denoiser, require_denoisers
from liveloop_policies.diffusion.finishing import Finishing, Unplaceable
from liveloop_policies.diffusion.holding import UNPLANNED, Holding
from liveloop_policies.diffusion.media import Frames, stretch
from liveloop_policies.diffusion.probes import reproduce
from liveloop_policies.diffusion.stepping import Call, Exploring, Stepper, Unreplayable
from liveloop_policies.diffusion.transitions import Rule
from liveloop_policies.diffusion.turns import Turns
from liveloop_policies.watchdog import Watchdog
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import DenoisingStep, Output, Record

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """One picture or video. A pipeline is never given a batch, so no run depends on what runs beside it."""

    plan: Plan
    weights: Weights
    seed: int  # of the pipeline's own generator
    noise_seed: int | None = (
        None  # of the stochastic steps, if it takes any. None: it is not to be trained on
    )
    image: Image.Image | None = None
    can_wait: bool = False
    on_step: Callable[[], None] = lambda: None  # may raise, to end the run


class _Finishing(Finishing):
    """Its fault costs the training, and not the answer."""

    def note(self, step: DenoisingStep) -> None:
        try:
            super().note(step)
        except Unplaceable as error:
            raise Unreplayable(str(error)) from None


class DiffusionSampler:
    holds_one_version = False

    def __init__(self, config: DiffusionConfig, holding: Holding = UNPLANNED) -> None:
        self._checkpoint = checkpoint = Checkpoint(config)
        self.base, self.components, self.dtype = checkpoint.base, checkpoint.components, checkpoint.dtype
        self.pipeline = checkpoint.load_pipeline(holding)
        self._models = {name: getattr(self.pipeline, name) for name in checkpoint.denoisers}
        try:
            self.abilities = Abilities(self.pipeline, next(iter(self._models.values())), config)
            self.rule = Rule(config.explore, self.pipeline.scheduler)
        except ConfigError as error:
            raise ConfigError(f"cannot serve {config.model}: {error}") from None
        self.parameter_count: int = sum(model.num_parameters() for model in self._models.values())
        self._denoisers = {name: Denoiser(model) for name, model in self._models.items()}
        self.learns_from_finished = config.train.learns_from_finished
        self._takes_full = config.has_large_versions
        self._allowed_gap = math.sqrt(2 * (config.train.parity_kl or 0))
        self._held: dict[int, Weights] = {}
        self._turns = Turns()
        self._watchdog = Watchdog(config.model, checkpoint.device.type == "cpu")
        # These belong to whoever has the turn.
        self._stepper: Stepper | None = None
        self._written: dict[str, Tensors | None] = {}  # the full weights in each model; None: its own
        self._originals: dict[str, Tensors] = {}
        for name, model in self._models.items():
            model.register_forward_hook(partial(self._note_call, name), with_kwargs=True)

    @property
    def is_ready(self) -> bool:
        return not self.is_hung

    @property
    def is_hung(self) -> bool:
        return self._watchdog.is_hung

    def held(self, version: int) -> Weights:
        """For a `Run`, which can go on with them after the version is unloaded."""
        return self._held[version]

    def generate(self, run: Run) -> tuple[Frames, Output]:
        """Blocks. Any number of threads may call it."""

        def after_step() -> None:
            run.on_step()
            self._watchdog.end_step()
            self._turns.let_others_go(run.can_wait)
            self._watchdog.begin_step()
            self._use(run.weights, stepper)

        finishing = self._finishing(run)
        stepper = Stepper(self._exploring(run), after_step, finishing)
        arguments = dict(run.plan.arguments)
        if run.image and self.abilities.needs_image:
            # Some pipelines work at their image's size.
            arguments["image"] = stretch(run.image, run.plan.size)
        # On the CPU, so that a seed gives the same noise on any device.
        generator = torch.Generator().manual_seed(run.seed)
        with self._turn(run.weights, stepper, run.can_wait):
            pipeline = copy.copy(self.pipeline)  # it keeps a call's settings in its attributes
            with stepper.scheduler_like(pipeline.scheduler) as scheduler:
                vars(pipeline)["scheduler"] = scheduler
                made = pipeline(**arguments, generator=generator, output_type="np")[0][0]
        if not np.isfinite(made).all():
            raise FloatingPointError("the model gave pixels that are not finite")
        frames = (made * 255).round().astype(np.uint8)
        if not self.abilities.makes_video:
            frames = frames[None]
        if finishing:
            self._finish(finishing, stepper, frames)
        return frames, stepper.output

    def base_tensors(self, component: str, dtype: str) -> Tensors:
        return self._checkpoint.base_tensors(component, dtype)

    def stage(self, weights: Weights) -> Weights:
        require_denoisers(weights, self._denoisers)
        staged = {}
        for name, part in weights.components.items():
            self._denoisers[name].check(part, self._takes_full)
            staged[name] = part if part.lora is None else self._on_device(part)
        return replace(weights, components=staged)

    def load(self, weights: Weights, probes: Sequence[Record]) -> None:
        for probe in probes:
            with self._turn(weights):
                reproduce(self._models, probe, self.dtype, self._allowed_gap)
        self._held[weights.version] = weights

    def unload(self, version: int) -> None:
        del self._held[version]

    def read_folder(self, folder: Path) -> dict[str, ComponentWeights]:
        found = exchange.read_folder(self._denoisers, folder)
        for name, part in found.items():
            self._denoisers[name].check(part, self._takes_full)
        return found

    def write_folder(self, weights: Weights, folder: Path, merged: bool) -> None:
        exchange.write_folder(self._checkpoint, self._denoisers, weights, folder, merged)

    def close(self) -> None:
        self._watchdog.close()
        self._held.clear()

    def _exploring(self, run: Run) -> Exploring | None:
        if run.noise_seed is None or self.learns_from_finished:
            return None
        noise = torch.Generator().manual_seed(run.noise_seed)
        return Exploring(self.rule, noise, self.abilities.guidances(run.plan))

    def _finishing(self, run: Run) -> Finishing | None:
        if run.noise_seed is None or not self.learns_from_finished:
            return None
        return _Finishing(self.abilities.guidances(run.plan))

    def _finish(self, finishing: Finishing, stepper: Stepper, frames: Frames) -> None:
        """Add what the trainer needs to the output. Without that, the picture is served all the same."""
        if stepper.fault:
            _warn_once(self.base.model, stepper.fault)
            return
        try:
            finished = finishing.finish(None if "vae" in self.components else frames)
        except Unplaceable as error:
            _warn_once(self.base.model, str(error))
            return
        stepper.output.diffusion.finished.CopyFrom(finished)

    @contextmanager
    def _turn(
        self, weights: Weights, stepper: Stepper | None = None, can_wait: bool = False
    ) -> Iterator[None]:
        self._turns.take(can_wait)
        try:
            with self._watchdog.step():
                self._use(weights, stepper)
                yield
        finally:
            self._stepper = None
            self._turns.give_up()

    def _use(self, weights: Weights, stepper: Stepper | None) -> None:
        self._stepper = stepper
        for name, denoiser in self._denoisers.items():
            part = weights.components.get(name)
            denoiser.adapter = part if part and part.lora is not None else None
            full = part.tensors if part and part.lora is None else None
            if full is not self._written.get(name):
                if name not in self._originals:
                    self._originals[name] = tensors_of(denoiser.model)
                self._written[name] = {}  # neither the old nor the new, should the copy fail
                denoiser.write(full or self._originals[name])
                self._written[name] = full

    def _on_device(self, adapter: ComponentWeights) -> ComponentWeights:
        tensors = {name: tensor.to(self._checkpoint.device) for name, tensor in adapter.tensors.items()}
        return replace(adapter, tensors=tensors)

    def _note_call(
        self, name: str, _: Any, given: tuple[Any, ...], named: dict[str, Any], output: Any
    ) -> None:
        if self._stepper:
            arguments = {str(at): value for at, value in enumerate(given)} | named
            self._stepper.calls.append(Call(name, arguments, output[0]))


@cache
def _warn_once(model: str, reason: str) -> None:
    logger.warning("%s serves pictures that it cannot learn from: %s", model, reason)
