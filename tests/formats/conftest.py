import json
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from liveloop_core.versions.registry import Registry
from liveloop_core.versions.store import Store
from tests.diffusion.conftest import pipeline_of  # noqa: F401
from tests.formats import snapshots
from tests.serving import POLICY

EARLIER_PPO = {"discount": 0.98, "gae_lambda": 0.9, "batch_size": 2048, "passes": 6, "minibatches": 8}
EARLIER_PPO |= {"target_kl": 0.02}


class Restored:
    """A snapshot, unpacked in the working directory."""

    def __init__(self, name, client, url, stack):
        with tarfile.open(snapshots.STORED / f"{name}.tar.xz") as tar:
            tar.extractall(filter="data")
        self.keys, self.notes = (
            json.loads(Path(f"{file}.json").read_text(encoding="utf-8")) for file in ("redis", "notes")
        )
        self.client, self._url, self._stack = client, url, stack

    def with_earlier_defaults(self, policy=POLICY):
        """An update under way goes on only under the settings that it began with."""
        table = self.notes["policies"][policy]
        table["train"] = EARLIER_PPO | table["train"]
        return self

    def load(self, brief=False):
        snapshots.load_keys(self.client, self.keys, brief)
        return self

    def registry(self, policy):
        return Registry(self.client, Store("store"), policy)

    def serve(self, spool="empty.sqlite"):
        server = snapshots.serve(self.notes["policies"], self._url, spool)
        self._stack.callback(server.close)
        return server


@pytest.fixture
def restore(redis, shared_redis, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield lambda name: Restored(name, redis, shared_redis.url, stack)
