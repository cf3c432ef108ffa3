"""One round of each family on an installed liveloop: serve, reward, and be served by a new version.

scripts/test-install runs a copy of this where there is neither the checkout nor any test requirement.
"""

import base64
import os
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from tiny_models import build_tiny_model
from waiting import wait_for

import liveloop
from liveloop import Client, LiveloopError
from liveloop.image_rewards import redness
from liveloop_cli.demos import toy_pipelines
from liveloop_cli.embedded_redis import free_port

BATCH = 8
PROMPT = "a plain wall"
CONFIG = f"""
[policies.language]
kind = "language"
model = "llama"
train.batch_size = {BATCH}

[policies.control]
kind = "control"
env = "CartPole-v1"
train.batch_size = {BATCH}

[policies.flux]
kind = "diffusion"
model = "flux"
size = "16x16"
steps = 4
arguments.max_sequence_length = 8

[policies.wan]
kind = "diffusion"
model = "wan"
size = "16x16"
frames = 5
steps = 4
arguments.max_sequence_length = 8

[policies.workflow]
kind = "workflow"
stages = ["flux", "wan"]
train.batch_size = {BATCH}
"""


def chat(client):
    """Like `act` and `film`, it rewards a batch of answers, and returns the version that gave them."""
    answer = client.chat("language", [{"role": "user", "content": "hello"}], n=BATCH, max_tokens=4, seed=0)
    client.rewards([{"id": answer.id, "index": at, "value": at % 2} for at in range(BATCH)])
    return answer.policy_version


def act(client):
    steps = client.act("control", [{"observation": [at / 100, 0, 0, 0]} for at in range(BATCH)]).steps
    client.rewards([{"id": step.id, "value": at % 2} for at, step in enumerate(steps)])
    return steps[0].policy_version


def film(client):
    job = client.video(client.create_video("workflow", PROMPT, n=BATCH, seed=0).id, wait=True)
    assert job.status == "completed", job.error
    for at in range(BATCH):
        clip = base64.b64encode(client.video_content(job.id, index=at))
        client.reward(job.id, redness({"media": clip, "media_type": "video/mp4"}), index=at)
    return min(job.stage_versions.values())


def build_models():
    torch.manual_seed(0)
    build_tiny_model(Path("llama"))
    words = toy_pipelines.tokenizer(PROMPT.split())
    toy_pipelines.flux(words).save_pretrained("flux")
    toy_pipelines.wan(words).save_pretrained("wan")


def is_ready(client, up):
    assert up.poll() is None, "`liveloop up` has ended, for the reason above"
    with suppress(LiveloopError):
        return all(policy["replicas"] and policy["trainer_running"] for policy in client.policies())
    return False


def serves_a_trained_version(client, policy):
    status = client.status(policy)
    stages = status.get("stages") or {}
    return all(each["version"] > 0 for each in [status, *stages.values()])


def run_round(client, policy, ask_and_reward):
    assert ask_and_reward(client) == 0
    try:
        wait_for(partial(serves_a_trained_version, client, policy), f"a new version of {policy}", 180)
    finally:
        print(f"{policy}: {client.status(policy)['diagnosis']}", flush=True)
    assert ask_and_reward(client) > 0


def main():
    assert Path(liveloop.__file__).is_relative_to(sys.prefix), "this is not the installed package"
    build_models()
    Path("liveloop.toml").write_text(CONFIG, encoding="utf-8")
    port = free_port()
    grpc_port = free_port()
    command = [Path(sys.executable).with_name("liveloop"), "up", "liveloop.toml"]
    # A developer's own Redis, store and keys stay out of it.
    for name in [name for name in os.environ if name.startswith("LIVELOOP_")]:
        del os.environ[name]
    with (
        subprocess.Popen([*command, f"--port={port}", f"--grpc-port={grpc_port}"]) as up,
        Client(f"http://127.0.0.1:{port}") as rest,
        Client(f"grpc://127.0.0.1:{grpc_port}") as grpc,
    ):
        try:
            wait_for(partial(is_ready, grpc, up), "the server and the trainer", 300)
            run_round(rest, "language", chat)
            run_round(grpc, "control", act)
            run_round(rest, "workflow", film)
        finally:
            up.terminate()
    print("Each family was served by a version that it had trained.")


if __name__ == "__main__":
    main()
