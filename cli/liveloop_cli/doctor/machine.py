"""What the machine has, and how much of its memory is in use."""

import platform
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

import psutil
import torch

_PACKAGES = ("liveloop", "torch", "transformers", "vllm", "diffusers")
_LOOK_SECONDS = 0.25
_MIB = 1 << 20


class CardState(NamedTuple):
    name: str
    driver: str
    used: int
    total: int


@dataclass
class Peaks:
    """In bytes."""

    host: Counter[str] = field(default_factory=Counter)  # by the daemon's command
    cards: Counter[int] = field(default_factory=Counter)  # by nvidia-smi's number, with all programs


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def card_states() -> list[CardState]:
    """From the driver's own tool, which works where PyTorch does not, and takes no memory on a card."""
    fields = "--query-gpu=name,driver_version,memory.used,memory.total"
    try:
        command = ["nvidia-smi", fields, "--format=csv,noheader,nounits"]
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
        rows = [line.rsplit(", ", 3) for line in output.splitlines()]
        return [CardState(name, driver, _bytes(used), _bytes(total)) for name, driver, used, total in rows]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def _bytes(mebibytes: str) -> int:
    """A card that shares the host's memory has no figure."""
    return int(mebibytes) * _MIB if mebibytes.isdecimal() else 0


@contextmanager
def watching_memory(has_cards: bool) -> Iterator[Peaks]:
    """Of the daemons that this process starts. It looks four times a second, and so may miss a brief peak."""
    peaks = Peaks()
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(_LOOK_SECONDS):
            peaks.host |= _daemons_memory()
            if has_cards:
                peaks.cards |= Counter({at: card.used for at, card in enumerate(card_states())})

    watcher = threading.Thread(target=watch, name="memory")
    watcher.start()
    try:
        yield peaks
    finally:
        has_ended.set()
        watcher.join()


def _daemons_memory() -> Counter[str]:
    used = Counter[str]()
    with suppress(psutil.Error):  # one has just ended
        for up in psutil.Process().children():
            for daemon in up.children():
                family = [daemon, *daemon.children(recursive=True)]
                for command in {"serve", "train"}.intersection(daemon.cmdline()):
                    used[command] = sum(process.memory_info().rss for process in family)
    return used
