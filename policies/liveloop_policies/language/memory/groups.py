"""Which policies share an engine, which kind it is, and which cards they and their trainers go on."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from liveloop_core.config import LanguageConfig, PolicyConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.language.memory.serving import card_count
from liveloop_policies.language.memory.sizes import Sizes, read_sizes
from liveloop_policies.language.vllm.allowed import require_allowed
from liveloop_policies.memory.cards import Machine, named_card

_NOT_THE_ENGINES = {
    *PolicyConfig.model_fields,
    "swap",
    "aliases",
    "generation_config",
    "sampling",
    "chat_template_kwargs",
    "teacher",
    "image_hosts",
    "quantization",
    "tool_call_parser",
    "reasoning_parser",
}
# vLLM's arguments that only tune its speed. Where `auto` takes transformers, they have nothing to tune.
_ONLY_TUNING = {
    "async_scheduling",
    "attention_backend",
    "block_size",
    "compilation_config",
    "disable_custom_all_reduce",
    "enable_chunked_prefill",
    "enforce_eager",
    "max_cudagraph_capture_size",
    "max_num_batched_tokens",
}


@dataclass(frozen=True)
class Group:
    """Policies with one engine between them."""

    configs: dict[str, LanguageConfig]
    engine: str
    dtype: str
    sizes: Sizes
    cards: tuple[int, ...]


def engine_groups(configs: Mapping[str, LanguageConfig]) -> list[dict[str, LanguageConfig]]:
    """LoRA policies whose model and engine settings are equal get one engine between them."""
    groups: dict[tuple[str, str], dict[str, LanguageConfig]] = defaultdict(dict)
    for name, config in configs.items():
        settings = config.model_dump_json(exclude=_NOT_THE_ENGINES)
        groups[settings, "" if config.train.lora_rank else name][name] = config
    return list(groups.values())


def leading_config(configs: Mapping[str, LanguageConfig]) -> LanguageConfig:
    """The one that a shared engine is started with."""
    return max(configs.values(), key=lambda config: config.train.lora_rank)


def choose_engine(config: LanguageConfig, dtype: str, *, on_cuda: bool, has_vllm: bool) -> str:
    lacks_kernels = on_cuda and config.train.lora_rank and dtype == "float32"
    suits_vllm = has_vllm and on_cuda and not lacks_kernels
    if config.engine == "transformers" or (config.engine == "auto" and not suits_vllm):
        # A card's share means nothing where there is no card.
        harmless = _ONLY_TUNING if on_cuda else {*_ONLY_TUNING, "gpu_memory_utilization"}
        wanted = config.vllm.keys() - harmless
        if wanted:
            raise ConfigError(
                f"vllm.{min(wanted)} has no effect, as the engine here is transformers: remove it, "
                'or set engine = "vllm"'
            )
        return "transformers"
    if not has_vllm:
        raise ConfigError('engine = "vllm" needs vLLM: install liveloop[vllm]')
    if lacks_kernels:
        raise ConfigError(
            'vLLM has no float32 LoRA on a GPU: use dtype = "bfloat16" or engine = "transformers"'
        )
    return "vllm"


def read_groups(configs: Mapping[str, LanguageConfig], machine: Machine, *, serves: bool) -> list[Group]:
    """A trainer alone needs neither an engine nor its cards."""
    groups = []
    for members in engine_groups(configs):
        config = leading_config(members)
        dtype = machine.dtype if config.dtype == "auto" else config.dtype
        engine = ""
        cards: tuple[int, ...] = ()
        if serves:
            require_allowed(config)
            engine = choose_engine(config, dtype, on_cuda=True, has_vllm=machine.has_vllm)
            cards = _serving_cards(config, machine)
        sizes = read_sizes(config, dtype)
        if sizes.context and (config.max_context or 0) > sizes.context:
            raise ConfigError(f"max_context is {config.max_context}, but the model allows {sizes.context}")
        groups.append(Group(members, engine, dtype, sizes, cards))
    return groups


def _serving_cards(config: LanguageConfig, machine: Machine) -> tuple[int, ...]:
    count = card_count(config)
    first = named_card(config.device, machine) or 0
    cards = tuple(range(first, first + count))
    given = config.vllm.get("device_ids")
    if isinstance(given, list):  # vLLM also takes UUIDs, which stay its own to look up
        cards = tuple(card for card in given if isinstance(card, int))[:count] or cards
    if not all(0 <= card < len(machine.cards) for card in cards):
        raise ConfigError(f"vLLM is to serve on the cards {cards}, and there are {len(machine.cards)}")
    return cards
