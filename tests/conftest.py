import gc
import os
import random
import signal
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from liveloop_core.redis.connection import connect
from liveloop_core.versions.store import Store
from liveloop_policies.language import option_rollout, transformers_engine
from tests.policies.helpers import start_scorer
from tests.redis_server import RedisServer
from tests.serving import Server
from tests.tiny_models import build_tiny_model, plain_model

# At the default of 700, the collector goes through what imports and models make many times over.
gc.set_threshold(20_000)
# Tiny models gain nothing from threads, and several processes share the cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import onnxruntime themselves
for name in [name for name in os.environ if name.startswith(("LIVELOOP_", "OTEL_"))]:
    del os.environ[name]
# A shell's background job ignores Ctrl-C, and so would the commands that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that take minutes")


def pytest_collection_finish():
    """What the imports made stays, so the collector need not go through it again and again."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("long"):
        pytest.skip("needs --long")


@pytest.fixture(autouse=True)
def fixed_noise(monkeypatch):
    """What is drawn without a seed, such as an answer, differs from draw to draw but not from run to run."""
    draws = count()

    def noise(seed):
        return random.Random(f"unseeded {next(draws)}" if seed is None else seed)

    for module in (transformers_engine, option_rollout):
        monkeypatch.setattr(module, "random", SimpleNamespace(Random=noise))
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda architecture: build_tiny_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def folder(folder_of):
    """A tiny Llama."""
    return folder_of("llama")


@pytest.fixture(scope="session")
def reference(folder):
    return plain_model(folder)


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis(shared_redis):
    """A client of an empty Redis."""
    with connect(shared_redis.url) as client:
        client.flushall()
        yield client


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture
def start_server(folder, redis, shared_redis, store, tmp_path):
    started = []

    def start(redis_url=shared_redis.url, model=folder, **settings):
        started.append(Server(model, redis_url, store, tmp_path / "spool.sqlite", **settings))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture(scope="session")
def probing_scorer(folder):
    """For `tests.serving.publish`."""
    return start_scorer(folder)
