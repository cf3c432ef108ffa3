import pytest

from tests.control.arena import BOX


@pytest.fixture
def serve(start_server):
    def start(**settings):
        spaces = {"observation_space": BOX, "action_space": {"type": "discrete", "n": 2}}
        defaults = {"kind": "control", "hidden_size": 8} | ({} if "env" in settings else spaces)
        given = {key: value for key, value in (defaults | settings).items() if value is not None}
        server = start_server(grpc=True, **given)
        server.policy.sampler.noise.manual_seed(0)
        return server

    return start
