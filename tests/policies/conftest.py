from functools import cache

import pytest
import torch

from liveloop_policies.families import make_sampler
from liveloop_policies.weights import Weights
from tests.policies.helpers import language_config
from tests.tiny_models import build_tiny_model, plain_model

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda architecture: build_tiny_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def folder(folder_of):
    return folder_of("llama")


@pytest.fixture(scope="session")
def reference(folder):
    return plain_model(folder)


@pytest.fixture
def start_sampler(folder):
    """Starts samplers that hold version 0, and closes them after the test."""
    started = []

    def start(model=folder, **options):
        started.append(sampler := make_sampler(language_config(model, **options)))
        sampler.load(Weights(), [])
        return sampler

    yield start
    for sampler in started:
        sampler.close()


@pytest.fixture
def sampler(start_sampler):
    return start_sampler()
