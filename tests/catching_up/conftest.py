import pytest

from tests.catching_up.models import build_other_model
from tests.catching_up.site import TRAIN, Site


@pytest.fixture(scope="session")
def other_folder(tmp_path_factory):
    return build_other_model(tmp_path_factory.mktemp("other"))


@pytest.fixture
def start_site(start_server, capsys, tmp_path):
    sites = []

    def start(train=None, **settings):
        sites.append(Site(start_server(train=TRAIN | (train or {}), **settings), capsys, tmp_path))
        return sites[-1]

    yield start
    for site in sites:
        site.client.close()


@pytest.fixture
def site(start_site):
    return start_site()
