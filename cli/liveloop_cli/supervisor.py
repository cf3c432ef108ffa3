"""Child processes that are restarted when they die, and that never outlive their parent."""

import logging
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

logger = logging.getLogger(__name__)

_STOP_SECONDS = 45.0
_LONGEST_PAUSE, _STEADY_SECONDS = 30.0, 30.0
# Leads the children's process group, and ends it when its input closes, as on `kill -9` of the parent.
_WATCHDOG = 'trap "" TERM HUP; read _; kill -TERM 0; sleep 10; kill -KILL 0'


@dataclass
class Child:
    name: str
    command: list[str]
    environment: dict[str, str] | None = None
    folder: Path | None = None
    stops_last: bool = False
    prepare: Callable[[], None] | None = None  # before each start
    process: subprocess.Popen[bytes] | None = field(default=None, init=False)
    exits: list[int] = field(default_factory=list, init=False)  # the last few statuses
    started_at: float = field(default=0.0, init=False)
    pause: float = field(default=0.0, init=False)
    restart_at: float | None = field(default=None, init=False)

    @property
    def exit_status(self) -> int | None:
        return self.process.poll() if self.process else None


class Supervisor:
    def __init__(self, inherited: IO[bytes]) -> None:
        """Every child holds `inherited` open, so a lock on it lasts until the last of them has gone."""
        self._inherited = inherited
        self._children: list[Child] = []
        silent = subprocess.DEVNULL
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, stdout=silent, stderr=silent, process_group=0
        )

    def start(self, child: Child) -> Child:
        self._children.append(child)
        self._spawn(child)
        return child

    def revive(self) -> None:
        """Restart what has died: at once, or after a growing pause if it keeps dying young."""
        now = time.monotonic()
        for child in self._children:
            if child.restart_at is None and (status := child.exit_status) is not None:
                child.exits = [*child.exits[-9:], status]
                died_young = len(child.exits) > 1 and now - child.started_at < _STEADY_SECONDS
                child.pause = min(2 * child.pause + 0.25, _LONGEST_PAUSE) if died_young else 0.0
                child.restart_at = now + child.pause
                logger.warning(
                    "the %s ended with status %d: restarting it in %.0f s", child.name, status, child.pause
                )
            elif child.restart_at is not None and now >= child.restart_at:
                self._spawn(child)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _stop([child for child in self._children if not child.stops_last])
        _stop([child for child in self._children if child.stops_last])
        self._watchdog.kill()
        self._watchdog.communicate()

    def _spawn(self, child: Child) -> None:
        if child.prepare:
            child.prepare()
        child.process = subprocess.Popen(
            child.command,
            env=child.environment,
            cwd=child.folder,
            stdin=subprocess.DEVNULL,
            pass_fds=[self._inherited.fileno()],
            process_group=self._watchdog.pid,
        )
        child.started_at, child.restart_at = time.monotonic(), None


def _stop(children: Sequence[Child]) -> None:
    processes = [child.process for child in children if child.process]
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes:
        try:
            process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
