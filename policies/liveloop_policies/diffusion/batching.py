"""Runs that share a pipeline's models, and where they can, a pass of its denoiser.

Each run is a call of the unmodified pipeline on a thread of its own, and only the one that has the turn goes
on. At the denoiser a run goes to the back of the queue, so that all the others get there too. The first to
come to the head again makes one pass for every waiting call that is like its own.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from liveloop_policies.diffusion.rows import Arguments, call_with, join, layout, rows_of, split
from liveloop_policies.diffusion.turns import Ticket, Turns
from liveloop_policies.folders import gist
from liveloop_policies.openmp import dismiss_helpers
from liveloop_policies.watchdog import Watchdog
from liveloop_policies.weights import Weights

logger = logging.getLogger(__name__)

# By the package of diffusers that has the pipelines. These are known to keep rows apart. Another denoiser may
# read one row's argument for all, and another pipeline may give it attention that pairs rows, as PAG does.
_JOINABLE = {
    "ddim": "UNet2DModel",
    "stable_diffusion": "UNet2DConditionModel",
    "stable_diffusion_xl": "UNet2DConditionModel",
    "stable_diffusion_3": "SD3Transformer2DModel",
    "flux": "FluxTransformer2DModel",
    "flux2": "Flux2Transformer2DModel",
    "qwenimage": "QwenImageTransformer2DModel",
    "z_image": "ZImageTransformer2DModel",
    "wan": "WanTransformer3DModel",
}


def can_batch(pipeline: Any, denoisers: Sequence[Any]) -> bool:
    package = type(pipeline).__module__.removeprefix("diffusers.pipelines.").partition(".")[0]
    return all(type(model).__name__ == _JOINABLE.get(package) for model in denoisers)


class StandIn:
    """A denoiser as one run's pipeline sees it: the same in all but what a call does."""

    def __init__(self, model: Any, call: Callable[[Arguments], Any]) -> None:
        vars(self).update(_model=model, _call=call)

    def __call__(self, *given: Any, **named: Any) -> Any:
        return self._call({str(at): value for at, value in enumerate(given)} | named)

    def __getattribute__(self, name: str) -> Any:
        # Even `__class__`, since a pipeline finds its device by asking its parts whether they are modules.
        is_own = name in ("_model", "_call", "__dict__")
        return super().__getattribute__(name) if is_own else getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)


@dataclass(eq=False)
class _Call:
    model: Any
    arguments: Arguments
    output: Any = None

    @cached_property
    def layout(self) -> Hashable:
        """Not before there is a call to compare it with, since reading positions waits for the card."""
        return layout(self.arguments)


class Seat(Ticket):
    """One run's place at the model."""

    def __init__(self, weights: Weights, can_wait: bool = False, max_batch: int = 1) -> None:
        super().__init__(can_wait)
        self.weights = weights
        self.max_batch = max_batch  # runs in a pass that it is part of
        self.call: _Call | None = None  # that waits for a pass


class Batcher:
    def __init__(self, max_batch: int, watchdog: Watchdog, use: Callable[[Weights], None]) -> None:
        """`use` puts a version into the models."""
        self._watchdog = watchdog
        self._use = use
        self._turns = Turns[Seat]()
        self._spare = {can_wait: threading.Semaphore(max_batch - 1) for can_wait in (False, True)}
        # Memory and cuDNN's plans are cached by thread, so shared passes all run on one.
        self._worker = ThreadPoolExecutor(1, "batches")

    @contextmanager
    def room(self, wanted: int, can_wait: bool) -> Iterator[int]:
        """How many of a caller's runs may begin now. One always may, so no request waits for another's end.

        Every run under way keeps latents on the card, so all callers share one batch's worth of further ones.
        """
        spare = self._spare[can_wait]
        with ExitStack() as taken:
            count = 1
            while count < wanted and spare.acquire(blocking=False):
                taken.callback(spare.release)
                count += 1
            yield count

    def admit(self, seats: Sequence[Seat]) -> None:
        """These come to the denoiser together. Each one's thread must take its `turns`."""
        self._turns.enqueue(seats)

    @contextmanager
    def turns(self, seat: Seat) -> Iterator[None]:
        """The block has the models to itself, with the seat's weights, but in `after_step` and `call`."""
        self._turns.wait(seat)
        try:
            with self._watchdog.step():
                self._use(seat.weights)
                yield
        finally:
            seat.call = None
            self._turns.give_up()

    def after_step(self, seat: Seat) -> None:
        """A run that shares passes lets the others go at each call instead."""
        if seat.max_batch == 1:
            with self._away(seat):
                self._turns.go_last(seat)

    def call(self, seat: Seat, model: Any, arguments: Arguments) -> Any:
        """What the model gives for the arguments."""
        if seat.max_batch == 1:
            return call_with(model, arguments)
        call = _Call(model, arguments)
        seat.call = call
        with self._away(seat):
            self._turns.go_last(seat)
        while call.output is None:
            batch = self._gather(seat, call)
            self._pass(batch)
            with self._away(seat):
                self._turns.go_first(seat, list(batch)[1:])
        return call.output

    @contextmanager
    def _away(self, seat: Seat) -> Iterator[None]:
        """To wait is not to hang, and others may have put their weights in meanwhile."""
        self._watchdog.end_step()
        try:
            yield
        finally:
            self._watchdog.begin_step()
        self._use(seat.weights)

    def _gather(self, first: Seat, call: _Call) -> dict[Seat, _Call]:
        batch = {first: call}
        limit = first.max_batch
        for seat in self._turns.waiting(first.can_wait):
            if seat.call is None or len(batch) >= min(limit, seat.max_batch):
                continue
            is_same_model = seat.weights is first.weights and seat.call.model is call.model
            if is_same_model and seat.call.layout == call.layout:
                batch[seat] = seat.call
                limit = min(limit, seat.max_batch)
        return batch

    def _pass(self, batch: dict[Seat, _Call]) -> None:
        """If it fails, its runs go on in batches of half the size. Only one that fails alone is ended."""
        calls = list(batch.values())
        if len(calls) == 1:
            outputs = [call_with(calls[0].model, calls[0].arguments)]
        else:
            try:
                with self._away(next(iter(batch))):
                    dismiss_helpers()
                    outputs = self._worker.submit(self._shared_pass, calls).result()
            except Exception as error:  # each kind of device has its own for a lack of memory
                kind = type(error).__name__
                logger.warning("a batch of %d is halved after %s: %s", len(calls), kind, gist(error))
                for seat in batch:
                    seat.max_batch = (len(calls) + 1) // 2
                return
        for (seat, call), own in zip(batch.items(), outputs, strict=True):
            call.output = own
            seat.call = None

    @torch.no_grad()
    def _shared_pass(self, calls: Sequence[_Call]) -> list[Any]:
        try:
            with self._watchdog.step():
                output = call_with(calls[0].model, join([call.arguments for call in calls]))
        finally:
            dismiss_helpers()
        return split(output, [rows_of(call.arguments) for call in calls])
