from functools import cache

import pytest
import torch

from benchmarks.memory_plan.models import save_config
from liveloop_policies import families
from liveloop_policies.memory import start
from liveloop_policies.memory.cards import imagined_machine
from tests.diffusion.conftest import pipeline_of, rig  # noqa: F401


@pytest.fixture(scope="session")
def config_folder(tmp_path_factory):
    """Of a published model, with nothing but its config.json."""
    return cache(lambda name: str(save_config(name, tmp_path_factory.mktemp("configs"))))


@pytest.fixture
def install_cards(monkeypatch):
    """As far as a plan can tell, this machine then has them."""

    def install(gib, count=1):
        monkeypatch.setattr(start, "this_machine", lambda: imagined_machine(gib, count))
        for module in (start, families):
            monkeypatch.setattr(
                module, "choose_device", lambda name: torch.device(name.replace("auto", "cuda"))
            )

    return install
