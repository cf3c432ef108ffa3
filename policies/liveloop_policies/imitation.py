"""Making a policy act as some demonstrations do. That moves it far further than a guarded update may."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple

from liveloop_core.config import ControlConfig, PolicyConfig
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import ComponentWeights, Tensors, Weights


class Demonstrated(NamedTuple):
    answer: Answer
    weight: float = 1.0  # of each of its actions
    is_new: bool = True  # else an earlier version was taught it


@dataclass(frozen=True)
class Imitation:
    components: dict[str, ComponentWeights]  # those that change: none, unless it acts more like them
    state: Tensors  # the recipe's
    figures: dict[str, Any]  # for the report
    note: str  # the same, for whoever sent them


# From the demonstrations, the weights, the recipe's state and whether time is up. It changes none of them.
# Raises ValueError if they can teach nothing, and FloatingPointError if a number is not finite.
Imitator = Callable[[Sequence[Demonstrated], Weights, Tensors, Callable[[], bool]], Imitation]


@singledispatch
def make_imitator(config: PolicyConfig) -> Imitator:
    raise TypeError(f"no family imitates episodes for a {type(config).__name__}")


@make_imitator.register
def _(config: ControlConfig) -> Imitator:
    from liveloop_policies.control.demonstrations.imitator import ControlImitator

    return ControlImitator(config)
