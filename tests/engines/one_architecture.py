"""Prints, as JSON, how vLLM's own class for a model takes an adapter: python -m … FOLDER ARCHITECTURE RUNS

It is a program of its own since vLLM's multimodal classes import torchvision, which has no build that goes
with the rig's torch. They never call it for text, so a stand-in serves, in this process alone.
"""

import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

from liveloop_policies.language.checkpoint import COMPONENT, Checkpoint
from liveloop_policies.language.vllm.arguments import engine_arguments, prepare_environment
from liveloop_policies.language.vllm.versions import Versions
from tests.engines.driving import SIZES, settings_for
from tests.policies.helpers import language_config, merged, prompt, random_weights, start_scorer
from tests.tiny_models import build_tiny_model, plain_model, reference_logprobs

_TORCHVISION = ["", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"]
# What real configs have beside transformers' own fields, and sizes that vLLM's kernels take.
_YARN = {"factor": 2.0, "original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
_EXTRAS = {
    "lfm2": {"conv_dim": 64, "block_dim": 64},
    "gemma4": {"global_head_dim": 64},
    "gpt_oss": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **_YARN}},
    # vLLM builds experts with no gate only on a GPU.
    "nemotron_h": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "mlp", "attention"]},
}


def main(folder, architecture, runs):
    build_tiny_model(folder, architecture, **SIZES | _EXTRAS.get(architecture, {}))
    config = language_config(folder, **settings_for("vllm", cache_tokens=None))
    checkpoint = Checkpoint(config)
    weights = random_weights(start_scorer(folder), 1)
    tokens = prompt(24)
    expected = {
        "base": reference_logprobs(plain_model(folder), tokens[:1], tokens[1:]),
        "trainer": reference_logprobs(merged(folder, weights), tokens[:1], tokens[1:]),
    }

    prepare_environment(checkpoint.device)
    import vllm
    from vllm.model_executor.models import registry

    for name in _TORCHVISION:
        sys.modules[f"torchvision{name}"] = MagicMock(__spec__=ModuleSpec(f"torchvision{name}", None))
    registry._run_in_subprocess = lambda function: function()
    arguments = engine_arguments(checkpoint, config) | {"kv_cache_memory_bytes": 64 << 20}
    engine = vllm.LLM(**arguments | {"distributed_executor_backend": "uni"})
    versions = Versions(checkpoint, arguments["max_lora_rank"])
    adapter = versions.write_adapter(weights.components[COMPONENT])
    engine.llm_engine.add_lora(adapter)
    (unbound,) = engine.collective_rpc("liveloop_unbound", args=(adapter.lora_int_id,))
    result = {"unbound": unbound, **expected}
    if runs:
        settings = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        (output,) = engine.generate(
            {"prompt_token_ids": tokens}, settings, lora_request=adapter, use_tqdm=False
        )
        listed = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
        result["vllm"] = [entries[token].logprob for token, entries in listed]
    versions.close()
    print(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "True")
