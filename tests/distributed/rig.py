"""Real ranks on loopback. The test's own process is rank 0, and the others run this file."""

import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count

import pytest
import torch

from liveloop_core.config import parse_config
from liveloop_core.versions.store import Store
from liveloop_policies.placement import blocks_of
from liveloop_trainer.distributed.checkpoint import sharded_learner
from liveloop_trainer.distributed.part import Part
from liveloop_trainer.distributed.ranks import joined
from liveloop_trainer.distributed.sharding import local_part
from tests.ports import reserved_port

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


def environments(ranks):
    """What torchrun would give each rank."""
    common = {"TORCHELASTIC_RUN_ID": "test", "MASTER_PORT": str(reserved_port()), "WORLD_SIZE": str(ranks)}
    return [LOOPBACK | common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]


class Probed(Part):
    """What a test may ask of a rank, besides its work."""

    def score(self, *arguments):
        """Logits come in parts, and in more on one rank than on another."""
        if network := getattr(self.scorer, "_network", None):
            network.logits_at_once = 24 * network.head.vocabulary
        return super().score(*arguments)

    def held(self):
        """Numbers of the model that are here, and in all."""
        parameters = [each for name, each in self._model().named_parameters() if "lora" not in name]
        return sum(local_part(each).numel() for each in parameters), sum(each.numel() for each in parameters)

    def watch(self, memory=None, where="forward", spared=0):
        """Count tokens. But for the first few, a pass of over `memory` fails in the last block."""
        self.passes, seen, block = [], count(), blocks_of(self._model())[-1]

        def check(tokens):
            if memory is not None and tokens > memory and next(seen) >= spared:
                raise torch.OutOfMemoryError("out of memory")

        def look(_, __, output):
            self.passes.append(tokens := output.shape[1])
            if where == "forward":
                check(tokens)
            elif output.requires_grad:
                output.register_hook(lambda _: check(tokens))

        self._hook = block.self_attn.o_proj.register_forward_hook(look)

    def unwatch(self):
        self._hook.remove()
        return self.passes

    def copies(self):
        return len(self._kept)

    def _model(self):
        return self.scorer._network.model


@contextmanager
def _joined(policies, folder):
    with joined(parse_config({"policies": policies}), Store(folder), threading.Event()) as ranks:
        for part in ranks.parts.values():
            part.__class__ = Probed
        yield ranks


class Job:
    def __init__(self, ranks, policies, store):
        self.ranks, self.store, self.config = ranks, store, parse_config({"policies": policies})
        self.learner = cache(lambda name: sharded_learner(ranks, name))


@contextmanager
def start_job(policies, folder, ranks=2):
    own, *others = environments(ranks)
    command = [sys.executable, "-m", __name__, json.dumps(policies), str(folder)]
    with ExitStack() as stack:
        followers = [stack.enter_context(subprocess.Popen(command, env=os.environ | each)) for each in others]
        for follower in followers:
            stack.callback(follower.kill)
        with ExitStack() as leading:
            with pytest.MonkeyPatch.context() as patch:
                for name, value in own.items():
                    patch.setenv(name, value)
                leader = leading.enter_context(_joined(policies, str(folder)))
            leading.enter_context(leader.leading())
            yield Job(leader, policies, Store(str(folder)))
        assert [follower.wait(60) for follower in followers] == [0] * len(followers)


if __name__ == "__main__":
    with _joined(json.loads(sys.argv[1]), sys.argv[2]) as ranks:
        ranks.follow(lambda: None)
