"""A vLLM plugin under which the official wheel, which has only CUDA kernels, runs on a CPU.

The scheduler, the sampler, the prefix cache, adapter slots and weight loading are vLLM's own. The few
kernels that they call for a decoder are written here in PyTorch.
"""

import os
from functools import wraps

import torch


def install():
    """vLLM calls this in each of its processes."""
    from vllm.platforms import current_platform

    if not current_platform.is_cpu() or hasattr(torch.ops._C, "greedy_argmax"):
        return
    from vllm import _custom_ops
    from vllm.engine.arg_utils import EngineArgs
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.utils import cpu_triton_utils

    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # the worker shares the engine's process
    torch._dynamo.config.disable = True  # the sampler would spend half a minute in a C++ compiler
    EngineArgs.create_engine_config = _without_compilation(EngineArgs.create_engine_config)
    cpu_triton_utils._compute_slot_mapping_kernel_impl = find_slots
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = store_in_cache
    _custom_ops.cpu_attention_with_kv_cache = attend
    for module in (lora_ops, punica_cpu):  # vLLM's own copy a whole adapter for each token
        module.bgmv_shrink, module.bgmv_expand_slice = lora_down, lora_up
    TritonExperts.apply = mix_experts
    native = torch.ops._C
    native.init_cpu_memory_env = lambda _: None
    native.greedy_argmax = lambda logits: torch.argmax(logits, dim=1)
    native.fused_gumbel_argmax = draw
    native.silu_and_mul = gated_silu


def _without_compilation(create):
    @wraps(create)
    def create_eagerly(arguments, *rest, **options):
        arguments.enforce_eager = True
        arguments.compilation_config.custom_ops = ["none"]
        return create(arguments, *rest, **options)

    return create_eagerly


def find_slots(count, _room, starts, positions, blocks, _stride, slots, block_size, *_, **__):
    """Where in the cache each new token goes. vLLM 0.32 passes `slots` before `block_size`."""
    rows = torch.bucketize(torch.arange(count), starts[1:], right=True)
    places = positions[:count]
    slots[:count] = blocks[rows, places // block_size] * block_size + places % block_size


def store_in_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    """A cache has the axes block, head, place in the block, feature."""
    (real,) = torch.where(slots >= 0)
    block_size = key_cache.size(2)
    where = (slots[real] // block_size, slots[real] % block_size)
    key_cache.transpose(1, 2)[where] = keys[real]
    value_cache.transpose(1, 2)[where] = values[real]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    window = options["sliding_window"]
    has_extras = options["softcap"] or any(options[name] is not None for name in ("alibi_slopes", "s_aux"))
    if has_extras or not options["causal"]:
        raise NotImplementedError("the rig has only plain causal attention")
    block_size, bounds = key_cache.size(2), query_start_loc.tolist()
    for blocks, length, start, end in zip(block_table, seq_lens.tolist(), bounds, bounds[1:], strict=False):
        used = blocks[: (length + block_size - 1) // block_size]
        keys, values = (
            cache.index_select(0, used)
            .movedim(1, 0)
            .reshape(1, cache.size(1), -1, cache.size(3))[:, :, :length]
            for cache in (key_cache, value_cache)
        )
        distances = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (distances >= 0) & (distances < (window if window and window > 0 else length))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query[None, start:end].movedim(2, 1), keys, values, visible, scale=scale, enable_gqa=True
        )
        output[start:end] = mixed[0].movedim(0, 1)


def draw(logits, seeds):
    """The winner of a race between exponential clocks, one for each token, is a sample."""
    clocks = [
        torch.empty(logits.size(1)).exponential_(generator=torch.Generator().manual_seed(seed))
        for seed in seeds.tolist()
    ]
    return torch.argmax(logits - torch.stack(clocks).clamp(min=1e-20).log(), dim=1)


def gated_silu(output, both):
    width = output.size(-1)
    output.copy_(torch.nn.functional.silu(both[..., :width]) * both[..., width:])


def mix_experts(_, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **__):
    if activation.value != "silu":
        raise NotImplementedError("the rig's experts have only a gated SiLU")
    gate, up = torch.einsum("tkoi,ti->tko", w1[topk_ids], hidden_states).chunk(2, dim=-1)
    each = torch.einsum("tkoi,tki->tko", w2[topk_ids], torch.nn.functional.silu(gate) * up)
    output.copy_((each * topk_weights[..., None]).sum(1))


def lora_down(inputs, slots, output, slot_of_row, scaling=1.0):
    output[:, : slots.size(-2)] = scaling * _by_slot(inputs.to(output.dtype), slots, slot_of_row)


def lora_up(inputs, slots, output, slot_of_row, offset, width, add_inputs=True):
    part, change = output[:, offset : offset + width], _by_slot(inputs.to(output.dtype), slots, slot_of_row)
    part.copy_(part + change if add_inputs else change)


def _by_slot(inputs, slots, slot_of_row):
    """A row with no adapter has the slot -1, and so gets the last, as it does from vLLM's CPU kernels."""
    results = inputs.new_empty(len(inputs), slots.size(-2))
    for slot in set(slot_of_row.tolist()):
        rows = slot_of_row == slot
        results[rows] = inputs[rows] @ slots[slot].flatten(end_dim=-2).T.to(inputs.dtype)
    return results
