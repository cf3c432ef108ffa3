"""Where a guide's `liveloop` commands run: on threads of the test, or as a reader's processes."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

from liveloop import Client, LiveloopError
from liveloop_cli import daemons, startup
from liveloop_cli.main import _parser, main
from liveloop_cli.rehearse import command as rehearse
from liveloop_cli.sandbox import Sandbox
from liveloop_cli.sharing import is_listening
from liveloop_core.redis.connection import connect
from tests.guides.reader import ROOT, free_ports
from tests.processes import LIVELOOP, run
from tests.redis_server import prepare_redis
from tests.waiting import wait_for

_START_SECONDS = 240


class Machine:
    """Every command is a process, and `up` runs its own Redis."""

    def __init__(self):
        self.ports = free_ports()
        self.url = f"http://127.0.0.1:{self.ports[8000]}"
        self._daemons = ExitStack()
        self._redis = ExitStack()
        self._checks = []  # each fails if its daemon has ended
        self._awaits_trainer = False

    def liveloop(self, words):
        name, *rest = words
        if name not in ("up", "serve", "train"):
            self._command(words)
            return
        if name == "up":
            self.stop_daemons()  # the guides say to press Ctrl-C first
        if name != "train":  # a flag of the guide's comes later, and so wins
            rest = [f"--port={self.ports[8000]}", f"--grpc-port={self.ports[50051]}", *rest]
        self._start([name, *rest])
        self._awaits_trainer |= name != "serve"

    def start_redis(self, words):
        # Without the flag, a backup would wait 5 s for further replicas.
        self._spawn(["redis-server", *words, "--repl-diskless-sync-delay", "0"], self._redis)
        self.wait(lambda: is_listening("127.0.0.1", self.ports[6379]), "Redis")

    def wait_until_started(self):
        if self._awaits_trainer:
            self.wait(self._has_trainer, "the server and the trainer")
        self._awaits_trainer = False

    def wait(self, condition, what):
        def holds():
            for check in self._checks:
                check()
            return condition()

        return wait_for(holds, what, _START_SECONDS)

    def stop_daemons(self):
        self._checks.clear()
        self._daemons.close()

    def close(self):
        with self._redis:
            self.stop_daemons()

    def _has_trainer(self):
        try:
            with Client(self.url) as client:
                return all(own["replicas"] and own["trainer_running"] for own in client.policies())
        except LiveloopError:
            return False

    def _command(self, words):
        done = run(*words)
        assert done.returncode == 0, done.stderr
        print(done.stdout, end="")

    def _start(self, words):
        if words[0] == "up":
            Path(".liveloop").mkdir(mode=0o700, exist_ok=True)
            if not Path(".liveloop/redis").exists():
                prepare_redis(Path(".liveloop/redis").absolute())
        self._spawn([*LIVELOOP, *words], self._daemons)
        if words[0] == "serve":
            self._wait_for_port(_parser().parse_args(words).port)

    def _wait_for_port(self, port):
        self.wait(lambda: is_listening("127.0.0.1", port), "a server")

    def _spawn(self, command, stack):
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.terminate)

        def check():
            assert process.poll() is None, f"{command} has ended"

        self._checks.append(check)


class _Stop(threading.Event):
    """Only the main thread may handle signals."""

    def defer(self):
        pass


class InProcess(Machine):
    """The same functions behind each command, with `up` as `serve` and `train` on the tests' Redis."""

    def __init__(self, redis_url, monkeypatch):
        super().__init__()
        self._redis_url = redis_url
        self._patch = monkeypatch
        # These tune the collector for a whole process, which is slow in one that holds all the tests.
        monkeypatch.setattr(daemons, "_loading", lambda: None)
        monkeypatch.setattr(daemons, "_loaded", lambda stop: None)
        monkeypatch.setattr(rehearse, "running", self._sandbox)

    def _command(self, words):
        assert main(words) == 0, words

    def _start(self, words):
        arguments = _parser().parse_args(words)
        if arguments.command == "up":
            arguments.redis = self._redis_url
        if arguments.command != "train":
            self._on_thread(daemons.serve, arguments)
            self._wait_for_port(arguments.port)  # two threads cannot load models at once
        if arguments.command != "serve":
            self._on_thread(daemons.train, arguments)

    def _on_thread(self, daemon, arguments):
        stop = _Stop()
        self._patch.setattr(startup, "Stop", lambda: stop)
        running = self._daemons.enter_context(ThreadPoolExecutor(1)).submit(daemon, arguments)
        self._daemons.callback(running.result)
        self._daemons.callback(stop.set)

        def check():
            assert not running.done(), running.result()

        self._checks.append(check)

    @contextmanager
    def _sandbox(self, place, config):
        place.write_text(config)
        log = place.with_name("up.log")
        log.touch()
        self.liveloop(["up", str(place), f"--dir={place.parent}"])
        self.wait_until_started()
        try:
            yield Sandbox(self.url, f"grpc://127.0.0.1:{self.ports[50051]}", "unused", log)
        finally:
            self.stop_daemons()
            with connect(self._redis_url) as client:
                client.flushall()


@contextmanager
def at_work(machine, folder):
    """In an empty folder that has the repository's examples. The environment is restored afterwards."""
    (folder / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    on_termination = signal.getsignal(signal.SIGTERM)  # which `rehearse` takes over
    try:
        with chdir(folder), patch.dict(os.environ, LIVELOOP_URL=machine.url, PATH=path), closing(machine):
            yield machine
    finally:
        signal.signal(signal.SIGTERM, on_termination)


def link_redis_programs(folder):
    """Under the names that the guide types, whether this machine has Redis or Valkey."""
    server = Path(prepare_redis(folder / "unused").command[0])
    (folder / "redis-server").symlink_to(server)
    (folder / "redis-cli").symlink_to(server.with_name(server.name.replace("server", "cli")))
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
