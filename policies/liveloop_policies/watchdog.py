"""Telling a model that hangs from one that is slow."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger(__name__)

HUNG = "the model hangs, and is being recovered; retry soon"
LOOK_SECONDS = 1.0
IDLE_LOOKS = 20  # a step that uses no processor for so long is stopped, or waits for ever
# A hang can also spin, as a wait for a GPU does. Only a CPU has honest steps of many minutes.
BUSY_LOOKS = 300
BUSY_LOOKS_ON_CPU = 1800
_IDLE_SHARE = 0.01  # of one core


class Silence:
    """One step that has not ended. Looks are counted and not timed, so a suspended machine has no hang."""

    def __init__(self, is_on_cpu: bool) -> None:
        self.is_hang = False
        self._most_looks = BUSY_LOOKS_ON_CPU if is_on_cpu else BUSY_LOOKS
        self._looks = 0
        self._idle_looks = 0
        self._used = 0.0

    def look(self, cpu_seconds: float | None) -> None:
        """With the processor time that the worker has used so far, where that says whether it works."""
        self._looks += 1
        if cpu_seconds is not None:
            is_idle = abs(cpu_seconds - self._used) < _IDLE_SHARE * LOOK_SECONDS
            self._idle_looks = self._idle_looks + 1 if is_idle else 0
            self._used = cpu_seconds
        self.is_hang |= self._idle_looks >= IDLE_LOOKS or self._looks >= self._most_looks


class Watchdog:
    """Over the threads that run a model in this process. None can be killed, so a hang is only reported."""

    def __init__(self, name: str, is_on_cpu: bool, on_hang: Callable[[], None] = lambda: None) -> None:
        self._name = name
        self._is_on_cpu = is_on_cpu
        self._on_hang = on_hang
        self._steps: dict[int, tuple[Silence, int | None]] = {}  # by thread, with its processor clock
        self._closed = threading.Event()
        threading.Thread(target=self._keep_looking, name="watchdog", daemon=True).start()

    @property
    def is_hung(self) -> bool:
        """Until the step ends after all."""
        return any(silence.is_hang for silence, _ in list(self._steps.values()))

    def begin_step(self) -> None:
        thread = threading.get_ident()
        # A thread that waits for an accelerator may sleep meanwhile, and macOS has no such clock.
        has_clock = self._is_on_cpu and hasattr(time, "pthread_getcpuclockid")
        clock = time.pthread_getcpuclockid(thread) if has_clock else None
        self._steps[thread] = Silence(self._is_on_cpu), clock

    def end_step(self) -> None:
        self._steps.pop(threading.get_ident(), None)

    @contextmanager
    def step(self) -> Iterator[None]:
        self.begin_step()
        try:
            yield
        finally:
            self.end_step()

    def close(self) -> None:
        self._closed.set()

    def _keep_looking(self) -> None:
        was_hung = False
        while not self._closed.wait(LOOK_SECONDS):
            for silence, clock in list(self._steps.values()):
                with suppress(OSError):  # the thread has just ended
                    silence.look(None if clock is None else time.clock_gettime(clock))
            is_hung = self.is_hung
            if is_hung and not was_hung:
                logger.error("%s hangs: its requests fail until it goes on", self._name)
            if is_hung:
                self._on_hang()
            was_hung = is_hung
