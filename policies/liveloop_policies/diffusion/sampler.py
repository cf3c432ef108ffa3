"""The server's side of a diffusion policy."""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from liveloop_core.config import DiffusionConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.diffusion import exchange, trial
from liveloop_policies.diffusion.abilities import Abilities, Plan
from liveloop_policies.diffusion.batching import Batcher, Seat, StandIn, can_batch
from liveloop_policies.diffusion.checkpoint import Checkpoint, tensors_of
from liveloop_policies.diffusion.denoiser import Denoiser, require_denoisers
from liveloop_policies.diffusion.finishing import Finishing, Unplaceable
from liveloop_policies.diffusion.holding import UNPLANNED, Holding
from liveloop_policies.diffusion.media import Frames
from liveloop_policies.diffusion.probes import reproduce
from liveloop_policies.diffusion.rows import Arguments
from liveloop_policies.diffusion.stepping import Call, Exploring, Stepper
from liveloop_policies.diffusion.transitions import Rule
from liveloop_policies.diffusion.uploads import Uploads, picture_arguments
from liveloop_policies.watchdog import Watchdog
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import Output, Record

logger = logging.getLogger(__name__)

_LIKELY_SIZE = (1024, 1024)  # where a pipeline chooses its own


@dataclass(frozen=True)
class Run:
    """One picture or video. What runs beside it changes only its rounding."""

    plan: Plan
    weights: Weights
    seed: int  # of the pipeline's own generator
    noise_seed: int | None = (
        None  # of the stochastic steps, if it takes any. None: it is not to be trained on
    )
    image: Image.Image | Uploads | None = None
    can_wait: bool = False
    on_step: Callable[[], None] = lambda: None  # may raise, to end the run


class DiffusionSampler:
    holds_one_version = False

    def __init__(self, config: DiffusionConfig, holding: Holding = UNPLANNED) -> None:
        self._checkpoint = checkpoint = Checkpoint(config)
        self.base, self.components, self.dtype = checkpoint.base, checkpoint.components, checkpoint.dtype
        self.pipeline = checkpoint.load_pipeline(holding)
        self._models = {name: getattr(self.pipeline, name) for name in checkpoint.denoisers}
        self.learns_from_finished = config.train.learns_from_finished
        try:
            self.abilities = Abilities(self.pipeline, next(iter(self._models.values())), config)
            self.rule = None if self.learns_from_finished else Rule(config.explore, self.pipeline.scheduler)
        except ConfigError as error:
            raise ConfigError(f"cannot serve {config.model}: {error}") from None
        self.cannot_learn = trial.why_it_cannot_learn(
            config, self.pipeline, self._models, self.abilities, self.rule
        )
        self.parameter_count: int = sum(model.num_parameters() for model in self._models.values())
        self._denoisers = {name: Denoiser(model) for name, model in self._models.items()}
        self._takes_full = config.has_large_versions
        self._allowed_gap = math.sqrt(2 * (config.train.parity_kl or 0))
        self._held: dict[int, Weights] = {}
        self._watchdog = Watchdog(config.model, checkpoint.device.type == "cpu")
        self._batch_at = config.batch_at
        self._max_batch = min(config.max_batch, holding.max_batch or config.max_batch)
        if not can_batch(self.pipeline, list(self._models.values())):
            logger.info(
                "%s makes each picture in passes of its own: its pipeline is not batched", config.model
            )
            self._max_batch = 1
        # Enough for all runs that `room` lets begin together. One with no thread would stop the queue.
        self._threads = ThreadPoolExecutor(4 * self._max_batch, "choices")
        self._batcher = Batcher(self._max_batch, self._watchdog, self._use)
        # These belong to whoever has the turn.
        self._written: dict[str, Tensors | None] = {}  # the full weights in each model; None: its own
        self._originals: dict[str, Tensors] = {}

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
        """Blocks. Any number of threads may call it, and their runs share passes of the denoiser."""
        return self._together([run])[0]

    def generate_all(self, runs: Sequence[Run]) -> Iterator[tuple[Frames, Output]]:
        """The same for the runs of one plan, of which as many begin at once as there is room for."""
        while runs:
            wanted = min(len(runs), self._batch_limit(runs[0].plan))
            with self._batcher.room(wanted, runs[0].can_wait) as count:
                made = self._together(runs[:count])
            yield from made
            runs = runs[count:]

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
            seat = Seat(weights)
            self._batcher.admit([seat])
            with self._batcher.turns(seat):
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

    def _batch_limit(self, plan: Plan) -> int:
        width, height = plan.size or _LIKELY_SIZE
        return min(self._max_batch, self._batch_at(width * height * plan.frames))

    def _together(self, runs: Sequence[Run]) -> list[tuple[Frames, Output]]:
        seats = [Seat(run.weights, run.can_wait, self._batch_limit(run.plan)) for run in runs]
        if len(runs) == 1:
            self._batcher.admit(seats)
            return [self._make(runs[0], seats[0])]
        futures = []
        try:
            for run, seat in zip(runs, seats, strict=True):
                futures.append(self._threads.submit(self._make, run, seat))
        finally:
            # All at once and in order, so that a request with no other beside it gives the same bits.
            self._batcher.admit(seats[: len(futures)])
        wait(futures)
        return [future.result() for future in futures]

    def _make(self, run: Run, seat: Seat) -> tuple[Frames, Output]:
        def after_step() -> None:
            run.on_step()
            self._batcher.after_step(seat)

        with self._batcher.turns(seat):
            finishing = self._finishing(run)
            stepper = Stepper(self._exploring(run), after_step, finishing)
            made = self._call_pipeline(run, seat, stepper)
        if not np.isfinite(made).all():
            raise FloatingPointError("the model gave pixels that are not finite")
        frames = (made * 255).round().astype(np.uint8)
        if not self.abilities.makes_video:
            frames = frames[None]
        fault = stepper.fault
        if finishing:
            picture = None if "vae" in self.components else frames
            try:
                stepper.output.diffusion.finished.CopyFrom(finishing.finish(picture))
            except Unplaceable as error:  # it costs the training, and not the answer
                fault = fault or str(error)
        if fault and not self.cannot_learn:
            _warn_once(self.base.model, fault)
        return frames, stepper.output

    def _call_pipeline(self, run: Run, seat: Seat, stepper: Stepper) -> Any:
        def call_denoiser(name: str, arguments: Arguments) -> Any:
            output = self._batcher.call(seat, self._models[name], arguments)
            stepper.calls.append(Call(name, arguments, output[0]))
            return output

        arguments = run.plan.arguments | picture_arguments(self.abilities, run.image, run.plan.size)
        # On the CPU, so that a seed gives the same noise on any device.
        generator = torch.Generator().manual_seed(run.seed)
        pipeline = copy.copy(self.pipeline)  # it keeps a call's settings in its attributes
        for name, model in self._models.items():
            vars(pipeline)[name] = StandIn(model, partial(call_denoiser, name))
        with stepper.scheduler_like(pipeline.scheduler) as scheduler:
            vars(pipeline)["scheduler"] = scheduler
            # Pipelines with no VAE cannot make an array of bfloat16 pixels themselves.
            kind = "np" if "vae" in self.components or self.dtype == "float32" else "pt"
            made = pipeline(**arguments, generator=generator, output_type=kind)[0][0]
        return made.permute(1, 2, 0).float().cpu().numpy() if torch.is_tensor(made) else made

    def _exploring(self, run: Run) -> Exploring | None:
        if run.noise_seed is None or self.rule is None:
            return None
        noise = torch.Generator().manual_seed(run.noise_seed)
        return Exploring(self.rule, noise, self.abilities.guidances(run.plan))

    def _finishing(self, run: Run) -> Finishing | None:
        if run.noise_seed is None or not self.learns_from_finished:
            return None
        return Finishing(self.abilities.guidances(run.plan))

    def _use(self, weights: Weights) -> None:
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


@cache
def _warn_once(model: str, reason: str) -> None:
    logger.warning("%s takes steps that it cannot learn from: %s", model, reason)
