import pytest

from tests.diffusion.pipelines import build


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    return {kind: build(kind, root / kind) for kind in ("flux", "wan")}
