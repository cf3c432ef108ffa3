"""A plan: what each engine and each policy's trainer gets, and the configs that carry that out."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from liveloop_core.config import LanguageConfig
from liveloop_policies.language.memory.cards import GIB, Machine
from liveloop_policies.language.memory.offloading import Offloaded
from liveloop_policies.language.memory.serving import EngineNeeds, Slots
from liveloop_policies.language.memory.sizes import Sizes
from liveloop_policies.language.memory.training import Mode
from liveloop_policies.placement import WHOLE, Placement

CUDA_CONTEXT = GIB // 2  # of each process, with its libraries' kernels and workspaces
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
    has_neighbours: bool

    def serving_bytes(self) -> Counter[int]:
        """By card."""
        used = Counter[int]()
        for engine in self.engines:
            used.update(dict.fromkeys(engine.cards, engine.bytes))
        in_server = {card for engine in self.engines if engine.engine != "vllm" for card in engine.cards}
        return used + Counter(dict.fromkeys(in_server, CUDA_CONTEXT))

    def training_bytes(self) -> Counter[int]:
        """By card. Policies are trained at the same time, in one process."""
        used = Counter({trainer.card: CUDA_CONTEXT for trainer in self.trainers})
        for trainer in self.trainers:
            used[trainer.card] += trainer.bytes
        return used

    def spare(self, card: int) -> int:
        return self.machine.cards[card].bytes - self.serving_bytes()[card] - self.training_bytes()[card]

    @property
    def shared_cards(self) -> set[int]:
        return self.serving_bytes().keys() & self.training_bytes().keys()

    def describe(self) -> list[str]:
        lines = [part.describe() for part in self.engines]
        lines += [part.describe() for part in self.trainers]
        used = self.serving_bytes() + self.training_bytes()
        for index in sorted(used):
            card = self.machine.cards[index]
            planned = f"{gib(used[index])} of {gib(card.bytes)}"
            lines.append(f"cuda:{index}, {card.name}: {planned} planned, with CUDA's own share")
        return lines


def gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"


def _devices(cards: tuple[int, ...]) -> str:
    return " and ".join(f"cuda:{card}" for card in cards)
