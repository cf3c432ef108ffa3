import os
from contextlib import closing

import pytest

from liveloop_trainer.trackers import feed
from tests.trackers.receivers import Collector, Receiver


@pytest.fixture(autouse=True)
def confined(monkeypatch):
    """No setting of the developer's is used, and a call beyond loopback fails the test."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_", "TENSORBOARD_", "DATABRICKS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(feed, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(feed, "CLOSE_SECONDS", 120)  # on a loaded machine, a client is slow to import
    with closing(Receiver()) as proxy:
        for name, value in {
            "http_proxy": proxy.url,
            "https_proxy": proxy.url,
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        yield
    assert proxy.requests == []


@pytest.fixture
def collector(monkeypatch):
    with closing(Collector()) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        yield collector
