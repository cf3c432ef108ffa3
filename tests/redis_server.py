"""A real Redis that a test may kill and start again."""

import subprocess
from contextlib import suppress

from redis import RedisError

from liveloop_cli.embedded_redis import EmbeddedRedis
from liveloop_core.connection import connect
from tests.waiting import wait_for


class RedisServer:
    def __init__(self, folder):
        self._embedded = EmbeddedRedis(folder)
        self.url = self._embedded.url

    def start(self):
        self.process = subprocess.Popen(self._embedded.command, cwd=self._embedded.folder)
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
