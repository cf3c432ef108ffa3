"""Saying why no plan fits, and what would."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from liveloop_core.config import LanguageConfig
from liveloop_policies.language.memory.cards import GIB, USABLE_GIB, imagined_machine
from liveloop_policies.language.memory.plan import Plan, gib
from liveloop_policies.language.memory.planning import Wish, find_plan, smallest_plan

_OVERHEAD = 6.5 * GIB  # about what a dense model needs besides vLLM's copy of its weights
_SIZING_ARGUMENTS = {"gpu_memory_utilization", "kv_cache_memory_bytes"}


def explain(wish: Wish) -> str:
    plan = smallest_plan(wish)
    models = " and ".join(dict.fromkeys(c.model for group in wish.groups for c in group.configs.values()))
    return f"{models} cannot fit: {_shortfall(plan)}. What would fit: {'; '.join(_remedies(wish))}"


def _shortfall(plan: Plan) -> str:
    index = min(range(len(plan.machine.cards)), key=plan.spare)
    if plan.spare(index) >= 0:
        engine = min(plan.engines, key=lambda engine: engine.cache - engine.needs.least_cache)
        return (
            f"the config leaves {gib(max(0, engine.cache))} for the cache, and {engine.context:,} tokens "
            f"need {gib(engine.needs.least_cache)}"
        )
    needs = {"serving": plan.serving_bytes()[index], "training": plan.training_bytes()[index]}
    parts = " and ".join(f"{job} needs {gib(size)}" for job, size in needs.items() if size)
    context = max(part.context for part in plan.engines or plan.trainers)
    card = plan.machine.cards[index]
    return f"at {context:,} tokens {parts} on cuda:{index}, {card.name}, which has {gib(card.bytes)}"


def _remedies(wish: Wish) -> Iterator[str]:
    """Each has been planned, but for the last."""
    plan = find_plan(_changed(wish, {"max_context": None}))
    if plan:
        yield f"max_context = {min(part.context for part in plan.engines or plan.trainers)}"
    defaults = {
        'quantization = "auto"': _changed(wish, {"quantization": "auto"}),
        "train.gradient_checkpointing unset": _changed(wish, {}, gradient_checkpointing=None),
        "train.micro_batch_tokens = 2048": _changed(wish, {}, micro_batch_tokens=2048),
        "an adapter, with train.lora_rank = 16": _changed(wish, {}, lora_rank=16),
        "the cache's size left to the plan": _with_planned_caches(wish),
    }
    yield from (remedy for remedy, changed in defaults.items() if find_plan(changed))

    machine = wish.machine
    if find_plan(replace(wish, machine=replace(machine, cards=(*machine.cards, machine.cards[-1])))):
        yield "one more such card"
    for size in USABLE_GIB:
        cards = imagined_machine(size, len(machine.cards)).cards
        if find_plan(replace(wish, machine=replace(machine, cards=cards))):
            yield f"{'a card' if len(cards) == 1 else 'cards'} of {size} GB"
            break
    room = min(card.bytes for card in machine.cards) - _OVERHEAD
    billions = int(room / max(group.sizes.number for group in wish.groups) / 1e9)
    if 0 < billions * 1e9 < sum(group.sizes.parameters for group in wish.groups):
        yield f"a model of up to about {billions}B parameters"
    else:
        yield "a smaller model"


def _changed(wish: Wish, changes: dict[str, Any], **train: Any) -> Wish:
    def change(config: LanguageConfig) -> LanguageConfig:
        return config.model_copy(update=changes | {"train": config.train.model_copy(update=train)})

    return _with_each(wish, change)


def _with_planned_caches(wish: Wish) -> Wish:
    def change(config: LanguageConfig) -> LanguageConfig:
        arguments = {name: value for name, value in config.vllm.items() if name not in _SIZING_ARGUMENTS}
        return config.model_copy(update={"cache_tokens": None, "vllm": arguments})

    return _with_each(wish, change)


def _with_each(wish: Wish, change: Callable[[LanguageConfig], LanguageConfig]) -> Wish:
    groups = [
        replace(group, configs={name: change(config) for name, config in group.configs.items()})
        for group in wish.groups
    ]
    return replace(wish, groups=groups)
