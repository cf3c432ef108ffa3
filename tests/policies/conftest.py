import pytest

from liveloop_policies.weights import Weights
from tests.policies.helpers import language_config
from tests.samplers import make_sampler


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
