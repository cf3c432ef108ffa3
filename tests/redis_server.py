"""A real Redis that a test may kill and start again."""

import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

from redis import RedisError

from liveloop_cli.embedded_redis import EmbeddedRedis
from liveloop_core.redis.connection import connect
from tests.ports import reserved_port
from tests.waiting import wait_for


def prepare_redis(folder):
    """Settles the port that any Redis in this folder will use, and reserves it."""
    embedded = EmbeddedRedis(folder)
    reserved_port(urlsplit(embedded.url).port)
    return embedded


class RedisServer:
    def __init__(self, folder):
        self._embedded = prepare_redis(folder)
        self.url = self._embedded.url

    def start(self):
        # A busy disk can stall a sync past the clients' time-out, and a killed process loses nothing without.
        command = [*self._embedded.command, "--appendfsync", "no"]
        command += ["--hz", "100"]  # how often it looks whether a rewrite, which a deletion awaits, has ended
        self.process = subprocess.Popen(command, cwd=self._embedded.folder)
        wait_for(self._answers, "Redis to answer")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(RedisError), connect(self.url) as client:
            return client.ping()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
