import asyncio
import inspect

import pytest

from liveloop import AsyncClient, Client


class Blocking:
    """An AsyncClient behind the calls of a Client."""

    def __init__(self, runner, client):
        self._runner, self._client = runner, client

    def __getattr__(self, name):
        async def call(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return [delta async for delta in result] if inspect.isasyncgen(result) else await result

        return lambda *arguments, **options: self._runner.run(call(*arguments, **options))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    with asyncio.Runner() as runner:
        clients = []

        def make(url, **options):
            is_sync = request.param == "sync"
            clients.append(
                Client(url, **options) if is_sync else Blocking(runner, AsyncClient(url, **options))
            )
            return clients[-1]

        yield make
        for client in clients:
            client.close() if request.param == "sync" else client.aclose()


@pytest.fixture(params=["http", "grpc"])
def scheme(request):
    return request.param


@pytest.fixture
def start_server(start_server, scheme):
    """A server's `address` is its URL for the transport under test."""

    def start(**settings):
        server = start_server(grpc=scheme == "grpc", **settings)
        server.address = f"grpc://{server.grpc_address}" if scheme == "grpc" else server.url
        return server

    return start
