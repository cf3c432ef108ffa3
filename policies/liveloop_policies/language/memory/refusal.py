"""Saying why language policies do not fit, and what might let them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from liveloop_core.config import LanguageConfig
from liveloop_policies.language.memory.plan import Plan
from liveloop_policies.language.memory.planning import Wish
from liveloop_policies.memory.cards import GIB, gib

_OVERHEAD = 6.5 * GIB  # about what a dense model needs besides vLLM's copy of its weights
_SIZING_ARGUMENTS = {"gpu_memory_utilization", "kv_cache_memory_bytes"}


def shortfall(plan: Plan) -> str:
    if plan.budget.fits:
        engine = min(plan.engines, key=lambda engine: engine.cache - engine.needs.least_cache)
        return (
            f"the config leaves {gib(max(0, engine.cache))} for the cache, and {engine.context:,} tokens "
            f"need {gib(engine.needs.least_cache)}"
        )
    context = max(part.context for part in plan.engines or plan.trainers)
    return f"at {context:,} tokens {plan.budget.shortfall()}"


def with_planned_context(wish: Wish) -> Wish:
    return _changed(wish, {"max_context": None})


def remedies(wish: Wish) -> Iterator[tuple[str, Wish]]:
    """Changes that might let it fit, in the words for a user."""
    yield 'quantization = "auto"', _changed(wish, {"quantization": "auto"})
    yield "train.gradient_checkpointing unset", _changed(wish, {}, gradient_checkpointing=None)
    yield "train.micro_batch_tokens = 2048", _changed(wish, {}, micro_batch_tokens=2048)
    yield "an adapter, with train.lora_rank = 16", _changed(wish, {}, lora_rank=16)
    yield "the cache's size left to the plan", _with_planned_caches(wish)


def smaller_model(wish: Wish) -> str:
    room = min(card.bytes for card in wish.machine.cards) - _OVERHEAD
    billions = int(room / max(group.sizes.number for group in wish.groups) / 1e9)
    if 0 < billions * 1e9 < sum(group.sizes.parameters for group in wish.groups):
        return f"a model of up to about {billions}B parameters"
    return "a smaller model"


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
