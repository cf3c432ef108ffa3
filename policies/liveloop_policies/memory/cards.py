"""The cards that a plan is for: this machine's, or one that is not there."""

import importlib.util
from collections.abc import Collection
from dataclasses import dataclass

import torch

from liveloop_core.errors import ConfigError
from liveloop_policies.precision import choose_dtype

GIB = 1 << 30
FLOAT = 4  # the bytes of a float32
# By the size that a card is sold as, the GiB that CUDA reports of the smallest common one: a T4, an L4, an
# RTX 5090, an A100, an L40S, an H100, an RTX PRO 6000 and an H200.
USABLE_GIB = {16: 14.5, 24: 22.0, 32: 31.3, 40: 39.3, 48: 44.3, 80: 79.1, 96: 94.9, 141: 139.7}


@dataclass(frozen=True)
class Card:
    name: str
    bytes: int  # all of its memory: what is free depends on which process asks first


@dataclass(frozen=True)
class Machine:
    cards: tuple[Card, ...]
    has_vllm: bool
    dtype: str  # what `auto` comes to


def this_machine() -> Machine:
    """One that has CUDA. Asking takes no memory on a card."""
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    cards = tuple(Card(card.name, card.total_memory) for card in found)
    return Machine(cards, has_vllm(), choose_dtype("auto", torch.device("cuda")))


def imagined_machine(gib: float, count: int = 1) -> Machine:
    """A size that cards are sold as stands for such a card, and any other for just so much memory."""
    usable = next((usable for size, usable in USABLE_GIB.items() if size == gib), None)
    card = Card(f"a card of {gib:g} GB" if usable else "a card", int((usable or gib) * GIB))
    return Machine((card,) * count, has_vllm=True, dtype="bfloat16")


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def named_card(device: str, machine: Machine) -> int | None:
    index = device.partition(":")[2]
    if index and int(index) >= len(machine.cards):
        raise ConfigError(f"device = {device!r}, but the last card is cuda:{len(machine.cards) - 1}")
    return int(index) if index else None


def training_card(device: str, serving: Collection[int], machine: Machine) -> int:
    """The one that the config names, else the first that serves nothing, else the last."""
    named = named_card(device, machine)
    if named is not None:
        return named
    cards = range(len(machine.cards))
    return next((card for card in cards if card not in serving), cards[-1])


def gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"
