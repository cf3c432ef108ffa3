import pytest

from tests.rpc.stubs import Stubs


@pytest.fixture
def start_rpc(start_server):
    started = []

    def start(**settings):
        server = start_server(grpc=True, **settings)
        started.append(Stubs(server.grpc_address))
        return server, started[-1]

    yield start
    for stubs in started:
        stubs.channel.close()
