"""Replicas that the tests of one module share, with a Redis of their own."""

from contextlib import ExitStack, closing, contextmanager

import pytest

from liveloop_core.redis.connection import connect
from liveloop_core.versions.store import Store
from tests.redis_server import RedisServer
from tests.serving import Server

CONTEXT = 4096


class Site:
    def __init__(self, folder, model, stack):
        self.folder = folder
        self.redis = stack.enter_context(RedisServer(folder / "redis"))
        self.client = stack.enter_context(connect(self.redis.url))
        self.replicas = []
        self._model = model
        self._stack = stack

    def start(self, **settings):
        spool = self.folder / f"spool{len(self.replicas)}.sqlite"
        store = Store(str(self.folder / "store"))
        server = Server(
            self._model, self.redis.url, store, spool, max_context=CONTEXT, cache_tokens=8192, **settings
        )
        self.replicas.append(self._stack.enter_context(closing(server)))
        return server

    def unscript(self):
        """The models answer for themselves again."""
        for server in self.replicas:
            vars(server.policy.sampler._engine).pop("submit", None)


@contextmanager
def running_site(folder, model):
    with ExitStack() as stack:
        yield Site(folder, model, stack)


@pytest.fixture(name="site", scope="module")
def site_of_one(tmp_path_factory, chat_model):
    with running_site(tmp_path_factory.mktemp("site"), chat_model("thinking")) as site:
        site.start()
        yield site


@pytest.fixture(name="server")
def its_replica(site):
    site.unscript()
    return site.replicas[0]
