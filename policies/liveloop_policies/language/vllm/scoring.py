"""The requests by which vLLM scores a job's options over one cached copy of its prompt.

`logprob_token_ids` is not used: under the V1 runner it replaces the alternatives of the whole batch.
"""

import math
from typing import Any

from liveloop_policies.language.vllm import SHARED_LENGTH


def warming_parameters() -> Any:
    """For the prompt alone, which so enters the cache without a row of logits for each of its tokens."""
    return _parameters()


def option_parameters(prompt: list[int]) -> Any:
    """For the prompt with an option after it."""
    return _parameters(
        prompt_logprobs=0, skip_reading_prefix_cache=False, extra_args={SHARED_LENGTH: len(prompt)}
    )


def option_total(output: Any, prompt: list[int], option: list[int]) -> float:
    # vLLM leaves the rows of cached tokens unwritten.
    if (output.num_cached_tokens or 0) >= len(prompt):
        raise RuntimeError("vLLM took part of an option from its cache, and so did not score it")
    listed = output.prompt_logprobs[-len(option) :]
    total: float = sum(entries[token].logprob for token, entries in zip(option, listed, strict=True))
    if not math.isfinite(total):
        raise FloatingPointError("the model gave non-finite logits")
    return total


def _parameters(**options: Any) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=1, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **options
    )
