"""A plan's figures, beside traces of what the plan would start."""

from dataclasses import dataclass

from benchmarks.memory_plan.tracing import trace_serving, trace_training
from liveloop_core.config import LanguageConfig
from liveloop_policies.language.memory.plan import Plan, Training
from liveloop_policies.language.memory.planning import find_plan
from liveloop_policies.language.memory.serving import ADAPTERS_PER_SLOT
from liveloop_policies.memory.cards import imagined_machine
from liveloop_policies.memory.start import make_wish

TOLERANCE = 0.15
# A model, a card, and the least context that the defaults must give it there.
TARGETS = [
    ("Qwen3-4B", 24, 8192),
    ("Qwen3-8B", 24, 4096),
    ("Qwen3-8B", 80, 32_768),
    ("Qwen3-30B-A3B", 80, 8192),
]


@dataclass(frozen=True)
class Comparison:
    planned: int
    traced: int

    @property
    def excess(self) -> float:
        return self.planned / self.traced - 1

    @property
    def holds(self) -> bool:
        return 0 <= self.excess <= TOLERANCE


def plan_on(config: LanguageConfig, gib: float, cards: int = 1) -> Plan | None:
    wish = make_wish({"policy": config}, imagined_machine(gib, cards))
    assert wish
    return find_plan(wish.language)


def compare(trainer: Training) -> Comparison:
    config = trainer.scorer_config().model_copy(update={"dtype": trainer.dtype})
    return Comparison(trainer.tensors, trace_training(config, trainer.placement, trainer.context))


def compare_serving(plan: Plan) -> Comparison:
    """Of the transformers engine, with a model that it packs."""
    (engine,) = plan.engines
    config = engine.engine_config(plan.machine).model_copy(update={"dtype": engine.dtype})
    return Comparison(engine.bytes, trace_serving(config, ADAPTERS_PER_SLOT * engine.slots.adapters))
