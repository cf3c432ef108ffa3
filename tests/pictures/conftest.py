from functools import cache

import pytest

from tests.pictures.models import build_seeing_model


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return cache(lambda name="idefics3": build_seeing_model(tmp_path_factory.mktemp(name), name))
