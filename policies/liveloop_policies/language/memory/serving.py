"""What an engine needs on each of its cards, in bytes."""

from dataclasses import dataclass
from typing import NamedTuple

from liveloop_core.config import LanguageConfig
from liveloop_policies.language.memory.sizes import Block, Sizes
from liveloop_policies.memory.cards import FLOAT, GIB, Card

ADAPTERS_PER_SLOT = 2  # the transformers engine keeps every version that it holds on the card
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has kernels for
_VLLM_FIXED = 3 * GIB // 4  # CUDA graphs, and attention's workspace, which is 394 MiB for FlashInfer
_VLLM_SCORED_ROWS = 1024  # of a prompt's logits at once
_VLLM_SPARE_TOKENS = 64  # it keeps a block for itself, and rounds down
_VLLM_STATES = 4  # for one sequence: a prefix cache takes two or three, in padded pages
_PER_SAMPLED_LOGIT = 32  # copies in float32, and top-p's sort
_STEP_TOKENS = 4096  # of the transformers engine
_OPTION_TOKENS = 512
_ALLOCATOR = 1.25  # steps of many sizes leave gaps in what it holds
_MOST_TOKENS = 1 << 20  # in its cache, whose index is in host memory


class Slots(NamedTuple):
    """The adapters that an engine has room for."""

    adapters: int
    rank: int


def lora_rank_for(wanted: int) -> int:
    return min(rank for rank in _LORA_RANKS if rank >= wanted)


def adapter_slots(config: LanguageConfig, is_lean: bool) -> Slots:
    """Where there is room, an imported adapter may have a higher rank than the trainer's."""
    rank = config.train.lora_rank
    if not rank:
        return Slots(0, 0)
    usual = Slots(2, lora_rank_for(rank)) if is_lean else Slots(4, lora_rank_for(max(rank, 64)))
    return Slots(
        adapters=int(vllm_number(config, "max_loras") or usual.adapters),
        rank=int(vllm_number(config, "max_lora_rank") or usual.rank),
    )


def vllm_number(config: LanguageConfig, name: str) -> float:
    """0 unless the config has a positive one. vLLM refuses any other kind of value itself."""
    value = config.vllm.get(name)
    return value if isinstance(value, int | float) and value > 0 else 0


def card_count(config: LanguageConfig) -> int:
    tensor, pipeline = (vllm_number(config, f"{kind}_parallel_size") or 1 for kind in ("tensor", "pipeline"))
    return int(tensor * pipeline)


@dataclass(frozen=True)
class EngineNeeds:
    weights: int  # with the adapters
    working: int  # what a step takes
    per_token: int  # of the cache
    least_cache: int  # for one whole context
    most_cache: int  # beyond which it would go unused
    spare_cache: int  # the part of the cache that holds no tokens
    per_sequence: int = 0  # of the cache, for each that vLLM may run at once, or it does not start

    def cache_for(self, tokens: int) -> int:
        return tokens * self.per_token + self.spare_cache

    def tokens_in(self, cache: int) -> int | None:
        return (cache - self.spare_cache) // self.per_token if self.per_token else None


def vllm_needs(sizes: Sizes, config: LanguageConfig, card: Card, context: int, slots: Slots) -> EngineNeeds:
    cards = card_count(config)
    weights = sizes.weights - sizes.packed_away
    if config.vllm.get("quantization") and not sizes.packed_away:  # to 8 bits or fewer
        weights -= sum(block.weights for block in sizes.blocks) * (sizes.number - 1) // sizes.number
    weights = max(0, weights // cards - int(vllm_number(config, "cpu_offload_gb") * GIB))
    adapters = slots.adapters * slots.rank * sizes.adapter * sizes.number

    sequences = int(vllm_number(config, "max_num_seqs")) or config.max_running
    step = int(vllm_number(config, "max_num_batched_tokens")) or _vllm_step_tokens(card)
    logits = sizes.vocabulary * max(sequences * _PER_SAMPLED_LOGIT, _VLLM_SCORED_ROWS * sizes.number)
    activations = step * max(block.unkept for block in sizes.blocks)

    # With more cards than heads of keys, each card has a copy of one.
    heads = min((_key_heads(block) for block in sizes.blocks if block.attention), default=cards)
    per_token = sizes.cache_per_token // min(cards, heads)
    spare = _VLLM_SPARE_TOKENS * per_token + _VLLM_STATES * sizes.state // cards
    if sizes.state:  # layers of two kinds share pages, and the fewer kind is padded
        per_token += per_token // 4
    least = context * per_token + spare
    return EngineNeeds(
        weights=weights + adapters,
        working=_VLLM_FIXED + activations + logits,
        per_token=per_token,
        least_cache=least,
        most_cache=sequences * least,
        spare_cache=spare,
        per_sequence=_vllm_state_block(sizes) // cards,
    )


def _vllm_state_block(sizes: Sizes) -> int:
    """A block has a page for each attention layer, and a page holds one layer's state with some padding."""
    pages = sum(bool(block.attention) for block in sizes.blocks) or len(sizes.blocks)
    return pages * max(block.state for block in sizes.blocks) * 5 // 4


def transformers_needs(sizes: Sizes, config: LanguageConfig, context: int, slots: Slots) -> EngineNeeds:
    adapters = ADAPTERS_PER_SLOT * slots.adapters * config.train.lora_rank * sizes.adapter * sizes.number
    is_packed = all(block.attention for block in sizes.blocks)
    # Without packing a prompt is read whole, and a batch's cache is copied when a sequence comes or goes.
    rows = min(context, _STEP_TOKENS) if is_packed and not sizes.has_vision else context
    copies = is_packed + 2 * (sizes.has_vision or not is_packed)
    blocks = max(_step(block, sizes, rows, context) for block in sizes.blocks)
    sampled = config.max_running * _PER_SAMPLED_LOGIT
    logits = sizes.vocabulary * max(sampled, _OPTION_TOKENS * (sizes.number + 2 * FLOAT))
    per_token = copies * sizes.cache_per_token
    spare = _OPTION_TOKENS * sizes.cache_per_token + copies * sizes.state
    least = context * per_token + spare
    return EngineNeeds(
        weights=sizes.weights + adapters,
        working=int(_ALLOCATOR * max(blocks, logits)),
        per_token=per_token,
        least_cache=least,
        most_cache=max(least, min(config.max_running * context, _MOST_TOKENS) * per_token + spare),
        spare_cache=spare,
    )


def _step(block: Block, sizes: Sizes, rows: int, context: int) -> int:
    """The last rows of a whole context. A mask is made in float32, and then kept in the model's dtype."""
    attention = block.attention
    if not attention:
        return rows * block.unkept
    mask = rows * context * sizes.number
    keys = 2 * context * (attention.queries + attention.keys) * sizes.number
    scores = 0 if attention.is_fused else attention.heads * rows * context * 3 * FLOAT
    attending = max(rows * context * FLOAT, keys + scores) + rows * 6 * attention.queries * sizes.number
    return mask * (2 if attention.window else 1) + max(rows * block.unkept, attending)


def _key_heads(block: Block) -> int:
    assert block.attention
    return block.attention.heads * block.attention.keys // block.attention.queries


def _vllm_step_tokens(card: Card) -> int:
    """The defaults of `vllm serve`."""
    if card.bytes >= 160 * GIB:
        return 16_384
    return 8192 if card.bytes >= 70 * GIB and "A100" not in card.name else 2048
