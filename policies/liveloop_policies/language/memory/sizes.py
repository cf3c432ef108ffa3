"""What a model's memory depends on, read from its modules with no weights behind them. All in bytes.

The factors count the tensors that transformers' layers keep for the backward pass.
`python -m benchmarks.memory_plan` holds them against traces of the trainer.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Linear, Module
from transformers.pytorch_utils import Conv1D

from liveloop_core.config import LanguageConfig
from liveloop_policies.adapters import initial_adapter
from liveloop_policies.language import architecture
from liveloop_policies.language.checkpoint import read_config
from liveloop_policies.language.lora import adaptable_layers
from liveloop_policies.language.memory.offloading import host_tables
from liveloop_policies.memory.cards import FLOAT
from liveloop_policies.placement import blocks_of

_WIDEST_FUSED_HEAD = 256  # that CUDA's flash attention takes
_PACKED_EXPERT = 0.62  # bytes for a weight of 4 bits, with its scale and vLLM's padding


@dataclass(frozen=True)
class Attention:
    heads: int
    queries: int  # the width of all heads
    keys: int
    window: int | None
    is_fused: bool  # else it makes each head's whole matrix of scores


@dataclass(frozen=True)
class Block:
    weights: int
    kept: int  # for each token, from the forward pass to the backward pass
    passing: int  # for each token, the most that the backward pass holds besides
    unkept: int  # for each token, the most that a pass with no gradient holds
    attention: Attention | None
    state: int  # of a recurrent layer, for each sequence


@dataclass(frozen=True)
class Sizes:
    number: int  # the bytes of one, in the model's dtype
    parameters: int
    adapter: int  # its parameters at rank 1
    width: int
    vocabulary: int
    has_soft_cap: bool  # on its logits
    has_vision: bool
    context: int | None
    blocks: tuple[Block, ...]
    side_inputs: int  # for each token, where every block has an embedding of its own
    has_blocks: bool  # else the whole model stands as the one block
    offloadable: int
    packed_away: int  # what vLLM saves by keeping a checkpoint's 4-bit experts as they are

    @property
    def weights(self) -> int:
        return self.parameters * self.number

    @property
    def cache_per_token(self) -> int:
        return sum(2 * block.attention.keys * self.number for block in self.blocks if block.attention)

    @property
    def state(self) -> int:
        return sum(block.state for block in self.blocks)


def read_sizes(config: LanguageConfig, dtype: str) -> Sizes:
    """Of the model's files, only config.json is read."""
    whole = read_config(config)
    text = whole.get_text_config()
    model = architecture.skeleton(whole, dtype, with_vision=bool(config.train.lora_rank))
    number = getattr(torch, dtype).itemsize
    width = model.get_input_embeddings().weight.shape[1]
    decoder = set(model.get_decoder().modules())
    blocks = [block for block in blocks_of(model) if block in decoder]
    on_host = _parameters([*blocks_of(model), *host_tables(model)])
    experts = sum(each.numel() for block in blocks for each in _expert_weights(block))
    with torch.device("meta"):
        adapter = initial_adapter(adaptable_layers(model), rank=1, seed=0)
    return Sizes(
        number=number,
        parameters=_parameters([model]),
        adapter=sum(tensor.numel() for tensor in adapter.tensors.values()),
        width=width,
        vocabulary=len(model.get_output_embeddings().weight),
        has_soft_cap=bool(getattr(text, "final_logit_softcapping", None)),
        has_vision=architecture.has_vision(model),
        context=architecture.context_limit(text),
        blocks=tuple(_measure(block, text, width, number) for block in blocks or [model.get_decoder()]),
        side_inputs=len(blocks) * getattr(text, "hidden_size_per_layer_input", 0) * (FLOAT + 3 * number),
        has_blocks=bool(blocks),
        offloadable=on_host * number,
        packed_away=int(experts * (number - _PACKED_EXPERT)) if architecture.quantisation_of(whole) else 0,
    )


def _measure(block: Module, text: Any, width: int, number: int) -> Block:
    attending = next((module for module in block.modules() if _is_attention(module)), None)
    recurring = next((module for module in block.modules() if hasattr(module, "A_log")), None)
    mixing = {module for mixer in (attending, recurring) if mixer for module in mixer.modules()}
    others = [module for module in block.modules() if module not in mixing]

    # A norm keeps its input in float32. A feed-forward layer keeps what it widens to, and its activation.
    norms = sum("Norm" in type(module).__name__ for module in others)
    widened = sum(outputs for outputs in map(_outputs, others) if outputs != width) * number
    kept = norms * width * FLOAT + 2 * width * number + 2 * widened
    passing = max(widened + width * number, 4 * width * FLOAT)
    unkept = 2 * widened

    expert_weights = list(_expert_weights(block))
    if expert_weights:
        chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 8
        inner = max(each[0].numel() for each in expert_weights) // width
        kept += chosen * (2 * inner + 2 * width) * number
        passing = max(passing, chosen * max(2 * width, inner) * number)
        unkept += chosen * (2 * inner + 3 * width) * number

    attention = _attention(attending, text, number) if attending else None
    if attention:
        has_norms = any("Norm" in type(module).__name__ for module in mixing)
        kept += (3 * attention.queries + 2 * attention.keys) * number
        kept += has_norms * (attention.queries + attention.keys) * FLOAT
        unkept = max(unkept, 3 * attention.queries * FLOAT)

    scanned, state = _recurrence(recurring) if recurring else (0, 0)
    return Block(
        weights=_parameters([block]) * number,
        kept=kept + scanned,
        passing=passing,
        unkept=max(unkept, scanned) + 4 * width * number,
        attention=attention,
        state=state,
    )


def _is_attention(module: Module) -> bool:
    return type(module).__name__.endswith("Attention") and not hasattr(module, "A_log")


def _attention(module: Any, text: Any, number: int) -> Attention:
    heads = text.num_attention_heads
    head = getattr(module, "head_dim", None) or text.hidden_size // heads
    groups = getattr(module, "num_key_value_groups", 1)
    kinds = getattr(text, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    is_plain = not hasattr(module, "sinks") and not getattr(text, "attn_logit_softcapping", None)
    # Of CUDA's fused kernels only flash attention takes grouped heads, and it has no float32.
    has_kernel = groups == 1 or (number < FLOAT and head <= _WIDEST_FUSED_HEAD)
    return Attention(
        heads=heads,
        queries=heads * head,
        keys=heads * head // groups,
        window=getattr(text, "sliding_window", None) if slides else None,
        is_fused=is_plain and has_kernel,
    )


def _recurrence(mixer: Any) -> tuple[int, int]:
    """What its scan in plain PyTorch holds for a token, and its state. Optional kernels need less."""
    if hasattr(mixer, "head_v_dim"):  # a gated delta rule
        values = mixer.num_v_heads * mixer.head_v_dim
        return 21 * values * FLOAT, values * mixer.head_k_dim * FLOAT
    if hasattr(mixer, "chunk_size") and hasattr(mixer, "ssm_state_size"):  # Mamba 2
        per_head = 5 * mixer.ssm_state_size + 6 * mixer.chunk_size + 14 * mixer.head_dim
        return mixer.num_heads * per_head * FLOAT, mixer.intermediate_size * mixer.ssm_state_size * FLOAT
    state = mixer.A_log.numel() * FLOAT  # Mamba 1 keeps several for each token
    return 8 * state, state


def _expert_weights(block: Module) -> Iterator[torch.Tensor]:
    """Each holds one layer of all the experts."""
    return (each for name, each in block.named_parameters() if "experts" in name and each.ndim == 3)


def _outputs(module: Any) -> int:
    if isinstance(module, Linear):
        return module.out_features
    return int(module.nf) if type(module) is Conv1D else 0


def _parameters(modules: Iterable[Module]) -> int:
    return sum(each.numel() for each in {each for module in modules for each in module.parameters()})
