"""A plan: what each engine and each policy's trainer gets, and the configs that carry that out."""

from dataclasses import dataclass
from typing import Any

from liveloop_core.config import LanguageConfig
from liveloop_policies.language.memory.offloading import Offloaded
from liveloop_policies.language.memory.serving import EngineNeeds, Slots
from liveloop_policies.language.memory.sizes import Sizes
from liveloop_policies.language.memory.training import Mode
from liveloop_policies.memory.budget import CUDA_CONTEXT, Budget
from liveloop_policies.memory.cards import Machine, gib
from liveloop_policies.placement import WHOLE, Placement

_HOST_ADAPTERS = 16


@dataclass(frozen=True)
class Serving:
    """One engine, which several policies may share."""

    names: tuple[str, ...]
    config: LanguageConfig
    engine: str
    dtype: str
    cards: tuple[int, ...]
    context: int
    slots: Slots
    needs: EngineNeeds
    cache: int
    is_cache_given: bool  # by the config

    @property
    def bytes(self) -> int:
        """On each card. vLLM's engines have a process each, and the others share the server's."""
        own_context = CUDA_CONTEXT if self.engine == "vllm" else 0
        return own_context + self.needs.weights + self.needs.working + self.cache

    def engine_config(self, machine: Machine) -> LanguageConfig:
        config = self.config
        changes: dict[str, Any] = {"engine": self.engine}
        # With -1, vLLM would serve as much as its cache holds, which may be too long to train on.
        given = {name: value for name, value in config.vllm.items() if (name, value) != ("max_model_len", -1)}
        if "max_model_len" not in given:
            changes["max_context"] = self.context
        if self.engine != "vllm":
            changes["cache_tokens"] = config.cache_tokens or self.needs.tokens_in(self.cache) or self.context
            return config.model_copy(update=changes)
        planned: dict[str, Any] = {}
        if self.slots.adapters:
            planned["max_loras"] = self.slots.adapters
            planned["max_lora_rank"] = self.slots.rank
            planned["max_cpu_loras"] = max(_HOST_ADAPTERS, self.slots.adapters)
        if self.needs.per_sequence:
            planned["max_num_seqs"] = max(1, min(config.max_running, self.cache // self.needs.per_sequence))
        if "gpu_memory_utilization" not in config.vllm:
            # Told its cache's size, vLLM does not profile the card, which a busy trainer would upset at any
            # restart. Its share is then only what must be free as it starts.
            planned["kv_cache_memory_bytes"] = self.cache
            share = (self.needs.weights + self.cache) / machine.cards[self.cards[0]].bytes
            planned["gpu_memory_utilization"] = round(max(0.01, share), 3)
        return config.model_copy(update=changes | {"cache_tokens": None, "vllm": planned | given})

    def describe(self) -> str:
        tokens = self.needs.tokens_in(self.cache)
        held = f" for {tokens:,} tokens" if tokens else ""
        return (
            f"{' and '.join(self.names)}: served by {self.engine} on {_devices(self.cards)} in {self.dtype}, "
            f"with a context of {self.context:,} tokens, in {gib(self.bytes)}: {gib(self.needs.weights)} of "
            f"weights and {gib(self.cache)} of cache{held}"
        )


@dataclass(frozen=True)
class Training:
    name: str
    config: LanguageConfig
    sizes: Sizes
    dtype: str
    card: int
    context: int
    mode: Mode
    micro_batch: int
    tensors: int  # at their peak
    slack: int  # that the allocator cannot use
    host: int  # moved off the card

    @property
    def bytes(self) -> int:
        return self.tensors + self.slack

    @property
    def placement(self) -> Placement:
        return Offloaded() if self.mode is Mode.OFFLOADED else WHOLE

    def scorer_config(self) -> LanguageConfig:
        """Only for the scorer. An update's fingerprint is of the user's own, whatever the card."""
        changes = {
            "micro_batch_tokens": self.micro_batch,
            "gradient_checkpointing": self.mode is Mode.CHECKPOINTED,  # an offloaded model does its own
        }
        train = self.config.train.model_copy(update=changes)
        return self.config.model_copy(update={"train": train, "device": f"cuda:{self.card}"})

    def describe(self) -> str:
        host = f" and {gib(self.host)} of the host's" if self.host else ""
        return (
            f"{self.name}: trained on cuda:{self.card} in {self.dtype}, up to {self.context:,} tokens, in "
            f"{gib(self.bytes)}{host}: {self.mode.value}, and micro-batches of {self.micro_batch:,} tokens"
        )


@dataclass(frozen=True)
class Plan:
    machine: Machine
    engines: tuple[Serving, ...]
    trainers: tuple[Training, ...]
    beside: Budget  # what other families take

    @property
    def own_budget(self) -> Budget:
        budget = Budget(self.machine)
        for engine in self.engines:
            process = budget.engines if engine.engine == "vllm" else budget.server
            process.update(dict.fromkeys(engine.cards, engine.bytes))
        for trainer in self.trainers:
            budget.trainer[trainer.card] += trainer.bytes
        return budget

    @property
    def budget(self) -> Budget:
        return self.own_budget + self.beside


def _devices(cards: tuple[int, ...]) -> str:
    return " and ".join(f"cuda:{card}" for card in cards)
