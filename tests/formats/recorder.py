"""A real server, trainer and Redis, held still at a chosen moment so that a snapshot can be taken."""

import json
import shutil
import socket
import sys
import threading
import time
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from liveloop_core.redis.connection import connect
from liveloop_core.redis.keys import Keys
from liveloop_core.versions.store import Store
from liveloop_trainer.join.joiner import Joiner
from liveloop_trainer.journal import StoredJournal
from tests.formats import snapshots
from tests.formats.traffic import status, training
from tests.redis_server import RedisServer
from tests.serving import POLICY, ok
from tests.waiting import wait_for

_FLEETING = ("replicas", "trainer_running", "diagnosis", "verdict")
_QUIET_SECONDS = 3  # for what runs by the clock: tidying, and an experiment's next look


class Recorder:
    def __init__(self, stack, redis, kept):
        self.stack, self.redis, self._kept = stack, redis, kept
        self.client = stack.enter_context(connect(redis.url))
        self.notes = {}  # what clients hold
        self._released = threading.Event()

    def start(self, policies):
        self.notes["policies"] = policies
        self.server = server = snapshots.serve(policies, self.redis.url)
        self.stack.callback(server.close)
        return server

    def train(self):
        stop = self.stack.enter_context(training(self.server))
        for ending in (self._released.set, stop.set):
            self.stack.callback(ending)

    def patch(self, *arguments):
        self.stack.enter_context(patch(*arguments))

    @contextmanager
    def until_a_checkpoint(self):
        """The update that the block brings about goes no further."""
        save = StoredJournal.save

        def save_and_hang(*arguments):
            save(*arguments)
            self._released.wait()

        self.stack.enter_context(patch.object(StoredJournal, "save", save_and_hang))
        yield
        wait_for(lambda: self.client.exists(Keys(POLICY).checkpoint), "a checkpoint")

    @contextmanager
    def until_the_join_has_read(self):
        """It never acknowledges what the block sends, and reads nothing after that."""
        file, has_read = Joiner._file, threading.Event()

        def hang(joiner, page):
            if page.record_entries:
                has_read.set()
                self._released.wait()
            return file(joiner, page)

        self.stack.enter_context(patch.object(Joiner, "_file", hang))
        yield
        wait_for(has_read.is_set, "the join")

    @contextmanager
    def until_a_file_is_staged(self):
        """The archive's file that the block brings about is not moved into place."""
        is_staged = threading.Event()

        def hang(*_):
            is_staged.set()
            self._released.wait()

        self.stack.enter_context(patch.object(Store, "move", hang))
        yield
        wait_for(is_staged.is_set, "the archive")

    def keep(self, ids, streams=("events",), without=()):
        """Redis, the store, and the admin API's replies. Then Redis goes down, and the spool fills."""
        time.sleep(_QUIET_SECONDS)
        told, before = self._told(ids, streams), None
        while told != before:  # an audit may come at any time
            keys = snapshots.dump_keys(self.client)
            told, before = self._told(ids, streams), told
        self.redis.kill()
        self.notes["told"] = told
        shutil.copytree(".", self._kept, ignore=shutil.ignore_patterns("__pycache__", "spool.*", *without))
        (self._kept / "redis.json").write_text(keys)

    def _told(self, ids, streams):
        server, told = self.server, {}
        for name in server.service.policies:
            path = f"/admin/policies/{name}"
            told[path] = {key: value for key, value in status(server, name).items() if key not in _FLEETING}
            told |= dict.fromkeys(f"{path}/{part}" for part in ("versions", *streams))
        told |= dict.fromkeys(f"/admin/inferences/{own}" for own in ids)
        return {path: reply or ok(server.http.get(path)) for path, reply in told.items()}

    def finish(self, archive):
        self.server.service.outbox.send([]).result()
        shutil.copy("spool.sqlite", self._kept)
        (self._kept / "notes.json").write_text(json.dumps(self.notes, indent=1))
        for path in filter(Path.is_file, self._kept.rglob("*")):
            for place in (str(self._kept.parent), sys.prefix, str(Path(__file__).parents[2])):
                assert place.encode() not in path.read_bytes(), f"{path.name} names {place}"
        snapshots.pack(self._kept, archive)


@contextmanager
def recording(archive):
    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory()))
        for name in ("redis", "live"):
            (root / name).mkdir()
        stack.enter_context(chdir(root / "live"))
        stack.enter_context(patch.object(socket, "gethostname", lambda: "host"))
        yield (recorder := Recorder(stack, stack.enter_context(RedisServer(root / "redis")), root / "kept"))
        recorder.finish(archive)
