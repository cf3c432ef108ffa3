"""The `liveloop` command as users run it: in processes of its own."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from itertools import count

import psutil

from tests.ports import reserved_port
from tests.redis_server import prepare_redis
from tests.serving import POLICY, Api
from tests.waiting import wait_for

LIVELOOP = [sys.executable, "-m", "liveloop_cli"]


def run(*arguments, cwd=None, **environment):
    command = [*LIVELOOP, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", cwd=cwd, env=os.environ | environment, timeout=240
    )


def write_config(path, model, **settings):
    """With no `model`, `settings` gives the kind."""
    lines = [f"[policies.{POLICY}]"]
    lines += ['kind = "language"', f"model = {json.dumps(str(model))}"] if model else []
    for name, value in settings.items():
        pairs = (
            {f"{name}.{key}": item for key, item in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
        lines += [f"{key} = {json.dumps(item)}" for key, item in pairs.items()]
    path.write_text("\n".join(lines), "utf-8")
    return path


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Up(Api):
    """`liveloop up` with its state in `folder`. It may be stopped and started again."""

    def __init__(self, folder, model, **settings):
        self.folder, self.port, self._seeds = folder, reserved_port(), count()
        self.grpc_port = reserved_port()
        (folder / ".liveloop").mkdir(mode=0o700, exist_ok=True)
        prepare_redis(folder / ".liveloop" / "redis")
        self.config = write_config(folder / "liveloop.toml", model, **settings)
        super().__init__(f"http://127.0.0.1:{self.port}")

    def post_chat(self, **fields):
        """Seeded, since `fixed_noise` does not reach into another process."""
        return super().post_chat(**{"seed": next(self._seeds)} | fields)

    def start(self):
        command = [*LIVELOOP, "up", str(self.config), f"--port={self.port}", f"--grpc-port={self.grpc_port}"]
        self.process = subprocess.Popen(command, cwd=self.folder)
        self.wait_until_whole()

    def wait_until_whole(self):
        def is_whole():
            assert self.process.poll() is None, "`up` has ended"
            reply = self.is_ready() and self.http.get(f"/admin/policies/{POLICY}").json()
            return reply and reply.get("trainer_running")

        wait_for(is_whole, "the server and the trainer", 180)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, name):
        """`serve`, `train` or `redis`."""
        for child in filter(is_running, self.children()):
            is_redis = child.name() in ("valkey-server", "redis-server")
            if is_redis if name == "redis" else name in child.cmdline():
                return child
        return None

    def stop(self):
        self.process.terminate()
        return self.process.wait(120)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self.close()
