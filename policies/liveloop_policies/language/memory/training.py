"""What the trainer needs on a card for one policy, in bytes."""

from enum import Enum

from liveloop_core.config import TrainConfig
from liveloop_policies.language.memory import offloading
from liveloop_policies.language.memory.sizes import Block, Sizes
from liveloop_policies.language.network import GPU_LOGITS_AT_ONCE
from liveloop_policies.memory.cards import FLOAT

_PER_LOGIT = 24  # six copies in float32, from the temperature to the entropy's gradient
_PER_SCORE = 3 * FLOAT  # of unfused attention: the softmax, and a gradient on either side of it
_MARGIN = 1.06  # on activations


class Mode(Enum):
    """How the trainer holds its model. Each is slower and smaller than the one before."""

    KEPT = "activations kept"
    CHECKPOINTED = "gradient checkpointing"
    OFFLOADED = "gradient checkpointing, with the frozen base in host memory"


def training_tensors(sizes: Sizes, train: TrainConfig, mode: Mode, tokens: int) -> int:
    """The peak, where the largest pass has so many tokens."""
    weights = resident_weights(sizes, train, mode)
    trained = sizes.adapter * train.lora_rank or sizes.parameters
    has_copy = bool(train.lora_rank) or sizes.number < FLOAT  # in float32, which Adam moves
    optimizer = trained * FLOAT * (2 + has_copy)
    gradient = trained * FLOAT
    if train.lora_rank:
        # The adapter's copies in the model's dtype are activations, and so last as long as the others.
        gradient += trained * sizes.number // (1 if mode is Mode.KEPT else len(sizes.blocks))
        # Restoring makes Adam's new moments before the old ones go.
        restoring = 2 * trained * FLOAT
    else:
        gradient += trained * sizes.number  # a pass's own, until it is added to the sum
        restoring = optimizer + 3 * sizes.vocabulary * sizes.width * FLOAT
    activations = int(_MARGIN * _activations(sizes, mode, tokens))
    return weights + optimizer + max(gradient + activations, int(_MARGIN * restoring))


def resident_weights(sizes: Sizes, train: TrainConfig, mode: Mode) -> int:
    if mode is Mode.OFFLOADED:
        return sizes.weights - sizes.offloadable
    has_base_too = train.kl_penalty and not train.lora_rank
    return sizes.weights * (2 if has_base_too else 1)


def training_host(sizes: Sizes, mode: Mode, tokens: int) -> int:
    """What is moved off the card."""
    return sizes.offloadable + _block_inputs(sizes, tokens) if mode is Mode.OFFLOADED else 0


def _activations(sizes: Sizes, mode: Mode, tokens: int) -> int:
    head = _head(sizes, mode, tokens)
    throughout = _masks(sizes, tokens) + tokens * sizes.side_inputs
    if mode is Mode.KEPT:
        kept = sum(_kept(block, sizes, tokens) + _scores(block, tokens) // 2 for block in sizes.blocks)
        passing = max(max(tokens * block.passing, _scores(block, tokens)) for block in sizes.blocks)
        return throughout + kept + max(head, passing)
    visiting = mode is Mode.OFFLOADED
    block = max(_backward(block, sizes, tokens, visiting * block.weights) for block in sizes.blocks)
    return throughout + (0 if visiting else _block_inputs(sizes, tokens)) + max(head, block)


def _block_inputs(sizes: Sizes, tokens: int) -> int:
    return len(sizes.blocks) * tokens * sizes.width * sizes.number


def _head(sizes: Sizes, mode: Mode, tokens: int) -> int:
    at_once = offloading.LOGITS_AT_ONCE if mode is Mode.OFFLOADED else GPU_LOGITS_AT_ONCE
    logits = min(tokens * sizes.vocabulary, at_once)
    per_logit = _PER_LOGIT + sizes.has_soft_cap * sizes.number
    return logits * per_logit + tokens * sizes.width * (FLOAT + 3 * sizes.number)


def _backward(block: Block, sizes: Sizes, tokens: int, weights: int) -> int:
    """Scores have their gradient taken once the feed-forward layer's activations and weights have gone."""
    whole = weights + _kept(block, sizes, tokens) + tokens * block.passing
    scores = _scores(block, tokens)
    if not (scores and block.attention):
        return whole
    attending = tokens * 8 * block.attention.queries * sizes.number
    return max(whole + scores // 2, attending + weights + scores * 5 // 6, attending + scores)


def _kept(block: Block, sizes: Sizes, tokens: int) -> int:
    attention = block.attention
    if attention and (_is_masked(block, tokens) or not attention.is_fused):
        repeated_keys = 2 * (attention.queries - attention.keys) * sizes.number
        return tokens * (block.kept + repeated_keys)
    return tokens * block.kept


def _scores(block: Block, tokens: int) -> int:
    if not block.attention or block.attention.is_fused:
        return 0
    return block.attention.heads * tokens**2 * _PER_SCORE


def _masks(sizes: Sizes, tokens: int) -> int:
    return tokens**2 * sizes.number if any(_is_masked(block, tokens) for block in sizes.blocks) else 0


def _is_masked(block: Block, tokens: int) -> bool:
    return bool(block.attention and block.attention.window and block.attention.window < tokens)
