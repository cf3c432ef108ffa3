"""One contract for both engines. vLLM is slow to start, so tests share engines where they can."""

from functools import cache

import pytest

from tests.engines.driving import ENGINES, SIZES, start_sampler
from tests.policies.helpers import start_scorer
from tests.tiny_models import build_tiny_model, plain_model


@pytest.fixture(scope="session", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @cache
    def build(architecture):
        folder = build_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **SIZES)
        # Stock vLLM would take these as its defaults.
        settings = folder / "generation_config.json"
        spoilers = '{"do_sample": true, "temperature": 0.3, "top_k": 2, "repetition_penalty": 1.7,'
        settings.write_text(settings.read_text().replace("{", spoilers, 1))
        return folder

    return build


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("llama")


@pytest.fixture(scope="session")
def base(model):
    return plain_model(model)


@pytest.fixture(scope="session")
def scorer(model):
    return start_scorer(model, train={"lora_rank": 4})


@pytest.fixture(scope="session")
def shared_sampler(engine, model):
    with start_sampler(model, engine, max_running=16, max_queue=48, train={"lora_rank": 4}) as sampler:
        yield sampler


@pytest.fixture
def sampler(shared_sampler):
    """Of LoRA versions, holding only the base model."""
    yield shared_sampler
    for version in range(1, 10):
        shared_sampler.unload(version)
