"""What the server and the trainer take of each card."""

from collections import Counter
from dataclasses import dataclass, field

from liveloop_policies.memory.cards import GIB, Machine, gib

CUDA_CONTEXT = GIB // 2  # of each process, with its libraries' kernels and workspaces
FRAGMENTATION = 0.1  # of what a process allocates and frees


@dataclass(frozen=True)
class Budget:
    """In bytes, by card."""

    machine: Machine
    engines: Counter[int] = field(default_factory=Counter)  # processes of their own, with CUDA's share
    server: Counter[int] = field(default_factory=Counter)
    trainer: Counter[int] = field(default_factory=Counter)  # policies are trained at the same time

    def __add__(self, other: "Budget") -> "Budget":
        return Budget(
            self.machine,
            self.engines + other.engines,
            self.server + other.server,
            self.trainer + other.trainer,
        )

    def serving_bytes(self) -> Counter[int]:
        return self.engines + _with_cuda(self.server)

    def training_bytes(self) -> Counter[int]:
        return _with_cuda(self.trainer)

    def spare(self, card: int) -> int:
        return self.machine.cards[card].bytes - self.serving_bytes()[card] - self.training_bytes()[card]

    @property
    def fullest_card(self) -> int:
        return min(range(len(self.machine.cards)), key=self.spare)

    @property
    def fits(self) -> bool:
        return self.spare(self.fullest_card) >= 0

    @property
    def shared_cards(self) -> set[int]:
        return self.serving_bytes().keys() & self.training_bytes().keys()

    def describe(self) -> list[str]:
        lines = []
        used = self.serving_bytes() + self.training_bytes()
        for index in sorted(used):
            card = self.machine.cards[index]
            planned = f"{gib(used[index])} of {gib(card.bytes)}"
            lines.append(f"cuda:{index}, {card.name}: {planned} planned, with CUDA's own share")
        return lines

    def shortfall(self) -> str:
        index = self.fullest_card
        needs = {"serving": self.serving_bytes()[index], "training": self.training_bytes()[index]}
        parts = " and ".join(f"{job} needs {gib(size)}" for job, size in needs.items() if size)
        card = self.machine.cards[index]
        return f"{parts} on cuda:{index}, {card.name}, which has {gib(card.bytes)}"


def _with_cuda(process: Counter[int]) -> Counter[int]:
    return process + Counter(dict.fromkeys(process, CUDA_CONTEXT))
