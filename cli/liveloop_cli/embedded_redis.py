"""A real Redis or Valkey for one machine: found or installed, and set up to lose nothing."""

import asyncio
import logging
import os
import re
import secrets
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from liveloop_core.errors import ConfigError

logger = logging.getLogger(__name__)

_SETTINGS = """\
bind 127.0.0.1
port {port}
requirepass {password}
appendonly yes
appendfsync always
save ""
maxmemory {memory}
maxmemory-policy noeviction
loglevel warning
logfile redis.log
"""


class EmbeddedRedis:
    """Run `command` in `folder`, where its data stays."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        settings = folder.resolve() / "redis.conf"
        port, password = _address(settings)
        self.url = f"redis://:{password}@127.0.0.1:{port}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4
        settings.write_text(_SETTINGS.format(port=port, password=password, memory=memory), "utf-8")
        self.command = [str(find_server()), str(settings)]

    def remove_leftovers(self) -> None:
        """While it is down. A rewrite that was cut short leaves a copy that no deletion would reach."""
        for path in self.folder.glob("temp-*"):
            path.unlink(missing_ok=True)


def _address(settings: Path) -> tuple[int, str]:
    """The last run's, if its port is free, so that other processes that use this Redis find it again."""
    with suppress(OSError):
        if last := re.search(r"^port (\d+)\nrequirepass (\w+)$", settings.read_text("utf-8"), re.MULTILINE):
            return free_port(int(last[1])), last[2]
    return free_port(), secrets.token_hex(16)


def free_port(wanted: int = 0) -> int:
    with socket.create_server(("127.0.0.1", wanted)) as listener:
        return int(listener.getsockname()[1])


def find_server() -> Path:
    if found := shutil.which("valkey-server") or shutil.which("redis-server"):
        return Path(found)
    return from_conda_forge("valkey-server", "valkey", "put redis-server on PATH, or give --redis URL")


def from_conda_forge(program: str, folder: str, remedy: str, package: str = "") -> Path:
    """A program from `package`, or the one of its name, installed into `folder` of the user's cache once."""
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "liveloop" / folder
    if not (path := prefix / "bin" / program).exists():
        try:
            _install(package or program, prefix)
        except Exception as error:  # rattler's errors have no common base
            if not path.exists():
                raise ConfigError(f"cannot install {program} ({error}): {remedy}") from None
    return path


def _install(package: str, prefix: Path) -> None:
    import rattler

    async def install(folder: Path) -> None:
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [package], virtual_packages=system)
        await rattler.install(records, folder, show_progress=False)

    logger.info("no %s on PATH: installing it from conda-forge into %s", package, prefix)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    # Moved into place whole, so that an interrupted or simultaneous install leaves nothing half made.
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        asyncio.run(install(Path(scratch) / prefix.name))
        (Path(scratch) / prefix.name).rename(prefix)
