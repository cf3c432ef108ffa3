"""How far an update has come, and who is told."""

from dataclasses import dataclass, field
from typing import Any

from liveloop_policies.weights import Tensors


@dataclass
class Progress:
    """Plain JSON values. With the weights and the optimiser's state, it is all that a restart needs."""

    passes_completed: int = 0
    completed: list[int] = field(default_factory=list)  # rows of the pass that is under way
    remaining: list[list[int]] = field(default_factory=list)  # its minibatches
    passes: list[dict[str, Any]] = field(default_factory=list)  # the audit that ended each
    grad_norms: list[float] = field(default_factory=list)
    clipped: int = 0
    actions: int = 0
    audits: int = 0
    seconds: float = 0.0


class Journal:
    """This one keeps nothing."""

    def recall(self) -> tuple[Progress, Tensors] | None:
        """Where this very update stopped, if it has been begun before."""
        return None

    def save(self, progress: Progress, tensors: Tensors) -> None: ...

    def note_step(self, event: dict[str, Any]) -> None: ...
