"""One checkout's trainer, with its own Redis and store. Only its command and the stored formats are used."""

import gzip
import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch

from benchmarks.same_weights.traffic import PATIENCE_SECONDS, Json
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import connect
from liveloop_core.redis.keys import Keys
from liveloop_core.units import now_ms
from liveloop_core.versions.publishing import blobs_of
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.store import Store
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_proto.v1.version_pb2 import Manifest
from tests.distributed.rig import LOOPBACK
from tests.ports import reserved_port
from tests.processes import LIVELOOP

_POLL_SECONDS = 0.25
# A report's times and paths, and the figures of an audit that samples whatever has just arrived.
_INCIDENTAL = ("time_ms", "seconds", "details", "lineage", "parity_error", "parity_kl")
_LOCATE = "import sys, importlib.util\nfor name in sys.argv[1:]: print(importlib.util.find_spec(name).origin)"


class Side:
    def __init__(self, checkout: Path, folder: Path, redis_url: str) -> None:
        self.redis_url = redis_url
        self.store = Store(str(folder / "store"))
        self._checkout = checkout
        self._folder = folder
        self._client = connect(redis_url)
        self._log = Log(self._client)
        self._shard_digests: dict[str, str] = {}

    @contextmanager
    def training(self, config: Path, ranks: int) -> Iterator[None]:
        command = [*LIVELOOP, "train", str(config), "--redis", self.redis_url, "--store", "store"]
        if ranks > 1:
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            address = ["--master-addr=127.0.0.1", f"--master-port={reserved_port()}"]
            command = [*torchrun, *address, "--no-python", *command]
        environment = self._environment()
        with (self._folder / "trainer.log").open("w") as log:
            self._trainer = subprocess.Popen(command, cwd=self._folder, env=environment, stderr=log)
        try:
            yield
        finally:
            self._trainer.terminate()
            self._trainer.wait()

    def _environment(self) -> dict[str, str]:
        """In which Python finds the checkout's packages, and not the installed ones."""
        packages = sorted(self._checkout.glob("*/liveloop*/__init__.py"))
        if not packages:
            raise SystemExit(f"{self._checkout} is not a checkout of liveloop")
        own = {
            "PYTHONPATH": os.pathsep.join(str(package.parents[1]) for package in packages),
            "PYTHONDONTWRITEBYTECODE": "1",
            "OMP_NUM_THREADS": "1",  # the order of a sum depends on the threads that share it
        }
        environment = os.environ | LOOPBACK | own
        command = [sys.executable, "-c", _LOCATE, *(package.parent.name for package in packages)]
        found = subprocess.check_output(command, cwd=self._folder, env=environment, text=True).splitlines()
        if found != [str(package) for package in packages]:
            raise SystemExit(f"the trainer of {self._checkout} would import {', '.join(found)}")
        return environment

    def wait_until_training(self, policies: Sequence[str]) -> None:
        ledgers = [Ledger(self._client, policy) for policy in policies]
        self._wait_for(lambda: all(ledger.trainer_is_running() for ledger in ledgers), "the trainer")

    def append(self, policy: str, items: Sequence[Record | Reward]) -> None:
        """In one write, so that all have the same time and are queued in the same order on any side."""
        self._log.append([(policy, item) for item in items])

    def wait_until_joined(self, policy: str) -> None:
        """Until the trainer has filed every record and reward."""
        keys = Keys(policy)
        self._wait_for(
            lambda: self._is_read(keys.records) and self._is_read(keys.rewards), f"{policy}'s join"
        )

    def wait_until_idle(self, policy: str, batch_size: int) -> None:
        """Until all that is final has been queued, and less than a batch of it is left."""
        keys = Keys(policy)
        ledger = Ledger(self._client, policy)
        self.wait_until_joined(policy)
        self._wait_for(lambda: not self._client.zcount(keys.due, 0, now_ms()), f"{policy}'s closing")
        self._wait_for(lambda: ledger.books().counts["ready"] < batch_size, f"{policy}'s batches")

    def _is_read(self, stream: str) -> bool:
        newest = self._client.xinfo_stream(stream)["last-generated-id"]
        groups = self._client.xinfo_groups(stream)
        return any(group["last-delivered-id"] == newest and not group["pending"] for group in groups)

    def wait_for_version(self, policy: str, version: int) -> None:
        self._wait_for(lambda: self.latest(policy) >= version, f"{policy}@{version}")

    def _wait_for(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self._trainer.poll() is not None or time.monotonic() > deadline:
                log = (self._folder / "trainer.log").read_text()
                raise SystemExit(f"gave up waiting for {what}. The trainer of {self._checkout} said:\n{log}")
            time.sleep(_POLL_SECONDS)

    def latest(self, policy: str) -> int:
        return self._registry(policy).release().latest

    def manifest(self, policy: str, version: int) -> Manifest:
        return self._registry(policy).manifest(version)

    def tensors(self, policy: str, version: int) -> Json:
        """The SHA-256 of each file of a version. The same tensors always make the same safetensors file."""
        manifest = self.manifest(policy, version)
        weights = {
            name: [blob.sha256 for blob in blobs_of(part)] for name, part in manifest.components.items()
        }
        shards = [self._shard_digest(blob) for blob in manifest.optimizer_shards]
        return {"weights": weights, "optimizer": manifest.optimizer.sha256, "optimizer's shards": shards}

    def _shard_digest(self, blob: Blob) -> str:
        """Without its metadata, whose order varies. It is kept, since the file is soon collected."""
        if blob.path not in self._shard_digests:
            tensors = safetensors.torch.load(self.store.get(blob))
            self._shard_digests[blob.path] = hashlib.sha256(safetensors.torch.save(tensors)).hexdigest()
        return self._shard_digests[blob.path]

    def account(self, policy: str, version: int) -> Json:
        """What a version tells of its update."""
        report = json.loads(self.manifest(policy, version).report)
        details = safetensors.torch.load(self.store.read(report["details"])) if report["details"] else {}
        return {
            "report": _essence(report),
            "details": {
                name: str(tensor.tolist()) for name, tensor in details.items() if len(tensor)
            },  # NaN equals NaN
            "lineage": gzip.decompress(self.store.read(report["lineage"])),
        }

    def outcomes(self, policy: str, inference_ids: Sequence[str]) -> Json:
        """The counts of fates, those of these inferences, and the last report, which may be of a refusal."""
        keys = Keys(policy)
        fates = {}
        for inference_id in inference_ids:
            fields = self._client.hgetall(keys.inference(inference_id))
            fates[inference_id] = {k: v for k, v in fields.items() if k.startswith((b"fate:", b"reward:"))}
        report = json.loads(self._client.hget(keys.reports, "last_update") or "{}")
        counts = Ledger(self._client, policy).books().inferences
        return {"counts": counts, "fates": fates, "last report": _essence(report)}

    def other_fates(self, policy: str) -> list[str]:
        """Than `trained`."""
        return list(Ledger(self._client, policy).books().dropped)

    def _registry(self, policy: str) -> Registry:
        return Registry(self._client, self.store, policy)


def _essence(report: Json) -> Json:
    return {name: value for name, value in report.items() if name not in _INCIDENTAL}
