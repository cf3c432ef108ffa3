"""A guide followed on vLLM, and what it has learned served by plain `vllm serve`, as another guide says."""

import json
import shlex
from pathlib import Path

import httpx
import pytest
import torch

from benchmarks.peers.servers import listening
from liveloop import Client
from liveloop_policies.language.vllm.arguments import prepare_environment
from tests.engines.driving import NEEDS_VLLM, SIZES
from tests.guides.following import FEWER_ROUNDS, SMOL, UNLOGGED, build_model, follow_feedback
from tests.guides.machines import Machine, at_work
from tests.guides.reader import Reader, blocks_of
from tests.serving import HELLO, ok

pytestmark = [*NEEDS_VLLM, pytest.mark.long, pytest.mark.timeout(900)]

ON_VLLM = {'kind = "language"': 'kind = "language"\nengine = "vllm"\ndevice = "cpu"\ncache_tokens = 8192'}
FIRST_TOKEN = {"max_tokens": 1, "temperature": 1, "logprobs": True, "top_logprobs": 5}


def by_plain_vllm(model):
    (line,) = (block.text for block in blocks_of("from-vllm") if block.text.startswith("vllm serve"))
    command = shlex.split(line.replace("Qwen/Qwen3-8B", str(model)).replace("./", f"{Path.cwd()}/"))
    command += [
        "--host=127.0.0.1",
        "--dtype=float32",
        "--enforce-eager",
        f"--kv-cache-memory-bytes={1 << 26}",
    ]
    # On a CPU, vLLM dies if the output head can be adapted.
    targets = json.loads(Path("adapter/adapter_config.json").read_text(encoding="utf-8"))["target_modules"]
    command += ["--lora-target-modules", *sorted({name.rpartition(".")[2] for name in targets})]
    prepare_environment(torch.device("cpu"))
    with listening(command) as server:
        body = {"model": "assistant", "messages": HELLO, **FIRST_TOKEN}
        reply = ok(httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120, trust_env=False))
    return max(own["logprob"] for own in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"])


def test_the_feedback_guide_learns_and_plain_vllm_serves_the_export(tmp_path, tmp_path_factory):
    model = build_model(tmp_path_factory.mktemp("model"), **SIZES)
    with at_work(Machine(), tmp_path) as machine, Client(machine.url) as client:
        follow_feedback(Reader("feedback", machine, {SMOL: model} | ON_VLLM | FEWER_ROUNDS), client)
        machine.liveloop(["export", "assistant", "2", "adapter"])
        base, learned = (
            max(client.chat(name, HELLO, **FIRST_TOKEN, **UNLOGGED).choices[0].logprobs[0].top.values())
            for name in ("assistant@0", "assistant@2")
        )
        machine.stop_daemons()
        assert abs(by_plain_vllm(model) - learned) < abs(base - learned) / 10
