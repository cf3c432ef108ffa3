"""What a step costs in Redis and in the archive, beside its frame or its candidates.

A real server and Redis take the steps of four robots, and the real join cuts them into segments. The frames
are noise, which nothing can compress. The trainer is left out, so that each place can be measured when full.
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from liveloop import Client
from liveloop_core.archive.archive import Archive
from liveloop_core.archive.examples import Example
from liveloop_core.archive.unbatched import segment_example
from liveloop_core.formats import decode
from liveloop_core.log.blocks import block_keys
from liveloop_core.log.records import readable_records
from liveloop_core.log.step_rows import as_record
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.versions.store import Store
from liveloop_policies.contents import Contents
from liveloop_proto.v1.ledger_pb2 import ReadyGroup
from liveloop_trainer.steps.joiner import StepJoiner
from tests.redis_server import RedisServer
from tests.serving import POLICY, Server

ROBOTS = 4
STEPS = 200  # of each
IMPRESSIONS = 256
OFFERED = 10
FEATURES = 16
CAMERAS = {"64x64x3": (1, (64, 64, 3)), "4 of 84x84": (4, (84, 84)), "3 of 96x96x3": (3, (96, 96, 3))}
KEYS = Keys(POLICY)

Figures = dict[str, Any]


@contextmanager
def serving(**settings: Any) -> Iterator[tuple[Any, Client, Lease]]:
    with TemporaryDirectory() as name, RedisServer(Path(name)) as redis:
        folder = Path(name)
        store = Store(str(folder / "store"))
        server = Server("", redis.url, store, folder / "spool", grpc=True, kind="control", **settings)
        with closing(server), Client(f"grpc://{server.grpc_address}") as client:
            lease = Lease(server.policy.client, POLICY)
            lease.client.set(KEYS.lease, lease.token)
            yield server, client, lease


def memory(lease: Lease, *keys: str) -> int:
    pipeline = lease.client.pipeline(transaction=False)
    for key in keys:
        pipeline.execute_command("MEMORY", "USAGE", key, "SAMPLES", 0)
    return sum(size or 0 for size in pipeline.execute())


def archived_bytes(server: Any, lease: Lease, examples: list[Example]) -> int:
    store = server.policy.registry.store
    Archive(lease, store, server.policy.config.archive, Contents()).add(examples)
    return int(store.size_of_folder(f"{POLICY}/archive"))


def camera(name: str) -> Figures:
    stacked, shape = CAMERAS[name]
    frames = np.random.default_rng(0).integers(256, size=(ROBOTS, STEPS + stacked, *shape), dtype=np.uint8)
    space = {"type": "picture", "shape": [stacked, *shape] if stacked > 1 else list(shape)}
    with serving(observation_space=space, action_space={"type": "discrete", "n": 4}) as (
        server,
        client,
        lease,
    ):
        config = server.policy.config
        joiner = StepJoiner(lease, config, config.segmentation, lambda _: None)
        for step in range(STEPS + 1):
            for robot in range(ROBOTS):
                picture = frames[robot, step : step + stacked].reshape(space["shape"])
                asked = {"episode_id": f"robot {robot}", "step": step, "observation": picture}
                client.act(POLICY, [asked | {"reward": min(step, 1)}])
        server.status()  # which waits for the outbox
        length = config.segmentation.length
        while lease.client.xlen(KEYS.ready) < ROBOTS * (STEPS // length) or _is_behind(lease):
            joiner.step()
        groups = [decode(ReadyGroup, fields[b"group"]) for _, fields in lease.client.xrange(KEYS.ready)]
        examples = [segment_example(as_record(group.segment)) for group in groups]
        ready = sum(group.segment.steps for group in groups)
        held = [
            key
            for robot in range(ROBOTS)
            for key in (KEYS.pieces(f"robot {robot}"), KEYS.shelf(f"robot {robot}"))
        ]
        return {
            "camera": name,
            "frame": frames[0, 0].size,
            "observation": stacked * frames[0, 0].size,
            "log": memory(lease, KEYS.records, *block_keys(KEYS)) // (ROBOTS * (STEPS + 1)),
            "open episode": memory(lease, KEYS.open, *held) // (ROBOTS * (STEPS + 1) - ready),
            "ready": memory(lease, KEYS.ready) // ready,
            "archive": archived_bytes(server, lease, examples) // ready,
        }


def _is_behind(lease: Lease) -> bool:
    return any(group["lag"] or group["pending"] for group in lease.client.xinfo_groups(KEYS.records))


def shelf(most: int) -> Figures:
    noise = np.random.default_rng(0)
    candidates = {"features": FEATURES, "max": most}
    with serving(observation_space={"type": "box", "shape": [8]}, candidates=candidates) as (
        server,
        client,
        lease,
    ):
        began = time.process_time()
        for _ in range(IMPRESSIONS):
            step = {"observation": noise.normal(size=8), "candidates": noise.normal(size=(OFFERED, FEATURES))}
            client.act(POLICY, [step])
        server.status()
        seconds = time.process_time() - began
        entries = lease.client.xrange(KEYS.records)
        records = [record for _, fields in entries for record in readable_records(fields[b"batch"])]
        examples = [Example(record=record, reward=0.0) for record in records]
        return {
            "max": most,
            "candidates": OFFERED * FEATURES * 4,
            "log": memory(lease, KEYS.records) // IMPRESSIONS,
            "archive": archived_bytes(server, lease, examples) // IMPRESSIONS,
            "CPU ms": round(1000 * seconds / IMPRESSIONS, 2),  # of the client and the server
        }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for each in CAMERAS:
        print(json.dumps(camera(each)), flush=True)
    for limit in (16, 1024):
        print(json.dumps(shelf(limit)), flush=True)
