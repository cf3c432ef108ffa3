"""What a config may not ask of vLLM. It imports nothing slow, since `check` runs it too."""

from fnmatch import fnmatchcase

from liveloop_core.config import LanguageConfig
from liveloop_core.errors import ConfigError

_RESERVED = {
    "the trainer must load the same model: use the policy's `model`, `revision` and `dtype`": (
        "model model_weights model_class_overrides *revision dtype lora_dtype tokenizer tokenizer_mode "
        "skip_tokenizer_init tokens_only hf_config_path hf_overrides config_format load_format runner "
        "convert trust_remote_code disable_sliding_window"
    ),
    "the logged log-probabilities would not be those of the distribution sampled from": (
        "logprobs_mode max_logprobs logits_processors *generation_config return_sampling_mask spec_* "
        "speculative_config watermark_config diffusion_config enable_trace_replay structured_outputs_config "
        "reasoning_* masked_token_ids"
    ),
    "liveloop swaps and checks the weights itself": (
        "enable_lora default_mm_loras scheduler_cls worker_extension_cls weight_transfer_config "
        "kv_sharing_fast_prefill"
    ),
    "a cache outside the engine would outlive its weights": "kv_transfer_config kv_offloading_*",
    "a replica is one engine on one machine: start more replicas": (
        "data_parallel_* nnodes node_rank master_* enable_elastic_ep"
    ),
    "use the policy's `max_queue`": "max_num_queued_*",
}


def require_allowed(config: LanguageConfig) -> None:
    for name in config.vllm:
        for reason, patterns in _RESERVED.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                raise ConfigError(f"vllm.{name} cannot be set: {reason}")
    if config.vllm.get("distributed_executor_backend", "mp") not in ("mp", "uni"):
        raise ConfigError("vllm.distributed_executor_backend must be mp or uni: a replica is on one machine")
    if config.max_context and "max_model_len" in config.vllm:
        raise ConfigError("vllm.max_model_len and max_context are the same setting: give one of them")
    for name in config.vllm:
        if config.cache_tokens and name in ("gpu_memory_utilization", "kv_cache_memory_bytes"):
            raise ConfigError(f"vllm.{name} and cache_tokens both size the cache: give one of them")
        if "lora" in name and not config.train.lora_rank:
            raise ConfigError(f"vllm.{name} has no effect on full weights: remove it, or set train.lora_rank")
    if config.engine == "vllm" and config.device == "mps":
        raise ConfigError('vLLM does not run on device = "mps": use engine = "transformers"')
