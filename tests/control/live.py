"""Control policies on real servers, with what they logged."""

import threading
from contextlib import contextmanager

import numpy as np
import torch

from liveloop import Client
from liveloop_core.config import Config
from liveloop_core.formats import decode
from liveloop_core.log.step_rows import unpack
from liveloop_core.redis.keys import Keys
from liveloop_core.versions import publishing
from liveloop_policies.control.scorer import ControlScorer
from liveloop_policies.weights import ComponentWeights, Weights, write_component
from liveloop_proto.v1.record_pb2 import RecordBatch
from liveloop_proto.v1.version_pb2 import Manifest
from liveloop_trainer.daemon import run_trainer
from tests.serving import POLICY


def client_of(server, transport="rest"):
    return Client(server.url if transport == "rest" else f"grpc://{server.grpc_address}")


def logged(server):
    """Each episode's rows, in the order that they were logged."""
    server.status()  # which waits for the outbox
    episodes = {}
    for _, fields in server.policy.client.xrange(Keys(POLICY).records):
        for record in decode(RecordBatch, fields[b"batch"]).records:
            for name, row in zip(record.control.episode_ids, unpack(record.control), strict=False):
                episodes.setdefault(name, []).append(row)
    return {name: np.array(rows) for name, rows in episodes.items()}


def publish(server):
    """Release and return weights under which the inputs and the state matter."""
    policy, scorer = server.policy, ControlScorer(server.policy.config)
    version = policy.registry.release().latest + 1
    noise = torch.Generator().manual_seed(version)

    def shaken(name, tensor):
        is_statistic = name.endswith(("count", "spread", "scale"))
        return tensor if is_statistic else tensor + 0.3 * torch.randn(tensor.shape, generator=noise)

    components = {
        part: ComponentWeights({name: shaken(name, t) for name, t in scorer.base_tensors(part).items()})
        for part in scorer.components
    }
    stored = {
        part: write_component(policy.registry.store, POLICY, version, weights, None)
        for part, weights in components.items()
    }
    manifest = Manifest(
        instance=POLICY, version=version, parent=version - 1, base=scorer.base, components=stored
    )
    publishing.publish(policy.registry, policy.replicas, policy.config, lambda *_: manifest)
    server.wait_for_version(version)
    return Weights(version, components)


@contextmanager
def training(server):
    policy, stop = server.policy, threading.Event()
    arguments = (Config(policies={POLICY: policy.config}), policy.client, policy.registry.store, stop)
    (thread := threading.Thread(target=run_trainer, args=arguments)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
