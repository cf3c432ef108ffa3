import pytest

from tests.trainer.running import Loop
from tests.trainer.serving import Serving


@pytest.fixture
def serving(folder):
    with Serving(folder) as serving:
        yield serving


@pytest.fixture
def loop(redis, store, folder, serving):
    return Loop(redis, store, folder, serving)
