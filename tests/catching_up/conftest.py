import pytest

from tests.catching_up.models import build_other_model


@pytest.fixture(scope="session")
def other_folder(tmp_path_factory):
    return build_other_model(tmp_path_factory.mktemp("other"))
