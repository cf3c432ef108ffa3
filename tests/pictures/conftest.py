from functools import cache

import pytest

from tests.catching_up.site import TRAIN, Site
from tests.pictures.models import build_seeing_model


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return cache(lambda name="idefics3": build_seeing_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def start_site(start_server, seeing, capsys, tmp_path):
    sites = []

    def start(train=None, **settings):
        server = start_server(model=seeing(), train=TRAIN | (train or {}), **settings)
        sites.append(Site(server, capsys, tmp_path))
        return sites[-1]

    yield start
    for site in sites:
        site.client.close()
