"""Logged actions a second from one replica, to callers that each keep a gRPC stream of batched steps.

    python benchmarks/act_throughput.py [--callers 4] [--batch 256] [--seconds 10] [--network mlp]

The replica and Redis are processes of their own, and no trainer runs. The count is the one in the books.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import numpy as np
import psutil
from grpc import aio

from liveloop import Client, LiveloopError
from liveloop_cli.embedded_redis import EmbeddedRedis, free_port
from liveloop_proto.v1.inference_pb2 import ActRequest
from liveloop_proto.v1.inference_pb2_grpc import InferenceStub
from liveloop_proto.v1.tensor_pb2 import Tensor

POLICY, EPISODE_LENGTH = "pole", 200


async def call(address, caller, batch, deadline):
    """Plays `batch` episodes side by side, and returns how many actions it got."""
    noise, actions, states = np.random.default_rng(caller), 0, []
    async with aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stream = InferenceStub(channel).Act()
        for turn in count():
            if time.monotonic() > deadline:
                break
            episode, step = divmod(turn, EPISODE_LENGTH + 1)
            if not step:
                episode_ids = [f"{deadline}-{caller}-{episode}-{env}" for env in range(batch)]
            request = ActRequest(policy=POLICY, count=batch, episode_ids=episode_ids, states=states)
            columns = {"observation": noise.normal(size=(batch, 4)), "step": step, "reward": step > 0}
            for name, values in (columns | {"truncated": step == EPISODE_LENGTH}).items():
                array = np.full((batch, *np.shape(values)[1:]), values, np.float32)
                request.tensors.add(
                    name=name, tensor=Tensor(dtype="F32", shape=array.shape, data=array.tobytes())
                )
            await stream.write(request)
            reply = await stream.read()
            assert not reply.errors, reply.errors[0]
            actions, states = actions + batch - len(reply.ended), reply.states
        await stream.done_writing()
    return actions


async def load(address, callers, batch, seconds):
    deadline = time.monotonic() + seconds
    return sum(await asyncio.gather(*(call(address, caller, batch, deadline) for caller in range(callers))))


def start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.terminate)
    return psutil.Process(process.pid)


def wait_until_logged(client, steps):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(LiveloopError):
            status = client.status(POLICY)
            if status["replicas"] and status["inferences"]["logged"] == steps:
                return
        time.sleep(0.02 if steps else 0.2)
    sys.exit(f"the books never showed {steps} steps")


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--callers", type=int, default=4)
    parser.add_argument("--batch", type=int, nargs="+", default=[256], help="steps in a message")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--network", choices=["mlp", "lstm", "gru"], default="mlp")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        table = f'kind = "control"\nenv = "CartPole-v1"\nnetwork = "{arguments.network}"'
        (folder / "liveloop.toml").write_text(f"[policies.{POLICY}]\n{table}")
        embedded, port = EmbeddedRedis(folder / "redis"), free_port()
        redis = start(stack, embedded.command, cwd=embedded.folder)
        command = [sys.executable, "-m", "liveloop_cli", "serve", "liveloop.toml", f"--redis={embedded.url}"]
        server = start(stack, [*command, "--port=0", f"--grpc-port={port}"], cwd=folder)
        client, logged = stack.enter_context(Client(f"grpc://127.0.0.1:{port}")), 0
        wait_until_logged(client, 0)
        print("callers  batch  logged actions/s  server CPU µs/action  Redis CPU µs/action")
        for batch in arguments.batch:
            before, started = (cpu_seconds(server), cpu_seconds(redis)), time.monotonic()
            actions = asyncio.run(load(f"127.0.0.1:{port}", arguments.callers, batch, arguments.seconds))
            wait_until_logged(client, logged := logged + actions)
            rate = actions / (time.monotonic() - started)
            assert not client.status(POLICY)["inferences"]["dropped"]
            own, its = (
                (cpu_seconds(p) - t) / actions * 1e6 for p, t in zip((server, redis), before, strict=True)
            )
            print(f"{arguments.callers:7}  {batch:5}  {rate:16,.0f}  {own:20.1f}  {its:19.1f}")


if __name__ == "__main__":
    main()
