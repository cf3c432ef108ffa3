from functools import cache

import pytest

from tests.api.models import build_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    @cache
    def build(template="hermes", special=True):
        return build_chat_model(tmp_path_factory.mktemp(template), template, special)

    return build


@pytest.fixture
def server(start_server, chat_model):
    """Of a model that may think, and writes calls as Hermes and Qwen do."""
    return start_server(model=chat_model("thinking"), cache_tokens=8192)
