"""Whose a policy's folder in the store is.

A deployment is a random id, which its Redis holds and the folder names. A Redis that lacks the id has either
lost its data or belongs to a second deployment. The two are told apart by whether the owner still runs: each
of its processes keeps rewriting a file in the folder, and gives the id back to a Redis that has lost it.

An owner that has merely stopped looks lost too. So `up` notes where it keeps its Redis, for a second `up` to
look, and whoever does take a folder over leaves the weights that it finds there alone for a time.
"""

import json
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from liveloop_core.errors import ConfigError, LiveloopError, NotOwner
from liveloop_core.formats import FORMAT, require_known
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import RedisError
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.store import Store

logger = logging.getLogger(__name__)

BEAT_SECONDS = 3.0
_SILENT_BEATS = 5  # after which a process is taken for dead
_LOOKS_PER_BEAT = 10
_LONG_DEAD_MS = 600_000  # more than clocks differ by, so a beat this old needs no watching
_DEPLOYMENT = "deployment"  # the id's field in the `release` hash
_SPARED_MS = 30 * 86_400_000  # in which the last owner may come back for its weights


class _Foreign(NotOwner):
    """It is known to be another's, and not merely in doubt."""


@contextmanager
def owning(client: Redis, store: Store, instances: Collection[str]) -> Iterator[None]:
    """Meanwhile the store changes their folders only while those are this deployment's.

    Raises ConfigError if one is another's. While Redis or the store is down, that is found out later.
    """

    def fence_the_rest(path: str) -> None:
        folder = path.partition("/")[0]
        if folder not in instances:
            Ownership(client, store, folder).require_unopposed()

    ownerships = [Ownership(client, store, instance) for instance in instances]
    with ExitStack() as stack:
        for ownership in ownerships:
            stack.callback(ownership.stop)
        with ThreadPoolExecutor(len(ownerships)) as pool:  # each may have to wait for a silence
            list(pool.map(Ownership.start, ownerships))
        store.fences.append(fence_the_rest)
        stack.callback(store.fences.remove, fence_the_rest)
        yield


def spared_until_ms(store: Store, instance: str) -> int:
    """Weights that were written up to this time may be the last owner's, and are not collected."""
    taken_ms: int = _read(store, f"{instance}/owner/deployment.json").get("taken_ms", 0)
    return taken_ms if now_ms() - taken_ms < _SPARED_MS else 0


def note_redis_folder(store: Store, instance: str, folder: Path) -> None:
    """Where on this machine the owner's Redis keeps its data."""
    _write(store, f"{instance}/owner/redis.json", {"folder": str(folder), "store": _place_of(store)})


def require_no_other_redis_folder(store: Store, instance: str, folder: Path) -> None:
    """Raises ConfigError if the owner's Redis is another on this machine, and so is not lost."""
    noted = _read(store, f"{instance}/owner/redis.json")
    if noted.get("store") != _place_of(store):  # a copy of a store is free for anyone
        return
    theirs = Path(noted["folder"])
    if theirs.resolve() != folder.resolve() and os.path.isdir(theirs):
        raise ConfigError(
            f"{instance} in the store {store.name} belongs to another deployment, whose Redis is in "
            f"{theirs}: give this one a --store of its own, or remove {instance}/owner to take it over"
        )


def _place_of(store: Store) -> str:
    return store.name.rstrip("/") if "://" in store.name else os.path.realpath(store.name)


class Ownership:
    """One process's part in it."""

    def __init__(self, client: Redis, store: Store, instance: str) -> None:
        self._client = client
        self._store = store
        self._instance = instance
        self._keys = Keys(instance)
        self._folder = f"{instance}/owner"
        self._deployment = ""  # once the folder has been seen to be this deployment's
        self._process = secrets.token_hex(8)
        self._confirmed_at = -math.inf
        self._refusal = ""
        self._taking = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="ownership", daemon=True)

    def start(self) -> None:
        try:
            self._claim()
            self._beat()
            self._remove_old_beats()
        except _Foreign as error:
            raise ConfigError(str(error)) from None
        except (RedisError, OSError):
            pass  # serving outlives both, and the fence holds meanwhile
        self._store.fences.append(self._fence)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(BEAT_SECONDS)
            self._store.fences.remove(self._fence)

    def require_unopposed(self) -> None:
        """For a policy that this process does not run, and so never claims. Raises NotOwner."""
        owner = self._owner()
        if owner and owner != self._in_redis():
            raise NotOwner(f"{self._instance} in the store {self._store.name} belongs to another deployment")

    def _fence(self, path: str) -> None:
        if path.partition("/")[0] != self._instance or path.startswith(self._folder):
            return
        if self._refusal:
            raise NotOwner(self._refusal)
        if time.monotonic() - self._confirmed_at > 2 * BEAT_SECONDS:  # as after a freeze or an outage
            try:
                self._claim()
            except RedisError:
                raise NotOwner(f"whose {self._instance} is cannot be told while Redis is down") from None

    def _keep_beating(self) -> None:
        reported = ""
        while not self._stop.wait(BEAT_SECONDS):
            with suppress(RedisError, OSError, LiveloopError):  # whoever needs the store reports those
                self._claim()
                self._beat()
            if self._refusal and self._refusal != reported:
                logger.error("%s", self._refusal)
            reported = self._refusal
        with suppress(OSError):  # so that a restore need not wait for a silence
            self._store.delete(self._beat_path())

    def _claim(self) -> None:
        began = time.monotonic()
        deployment = self._known_id()
        if not deployment or self._owner() != deployment:
            with self._taking:
                try:
                    deployment = self._take()
                except _Foreign as error:
                    self._refusal = str(error)
                    raise
        self._deployment = deployment
        self._confirmed_at = began
        self._refusal = ""

    def _known_id(self) -> str:
        """Empty if Redis has none, and this process has never seen one."""
        if not self._deployment:
            return self._in_redis()
        with suppress(RedisError):
            return self._in_redis() or self._offer(self._deployment)
        return self._deployment

    def _take(self) -> str:
        """Returns this deployment's id."""
        owner = self._owner()
        if owner and owner != self._known_id():
            self._require_abandoned(owner)
        # A new id, and not the owner's, so that the owner is noticed if it comes back.
        deployment = self._known_id() or self._offer(secrets.token_hex(8))
        if owner == deployment:
            return deployment
        if owner:
            logger.warning("the store's %s was another Redis's, and is taken over", self._instance)
        fields: dict[str, Any] = {"id": deployment}
        if owner or self._is_restoring():
            fields["taken_ms"] = now_ms()
        self._deployment = deployment
        try:
            self._beat()  # first, or the new owner would look dead for a moment
            _write(self._store, f"{self._folder}/deployment.json", fields)
        except OSError:
            if owner:  # else go on: a full store has to be collected before it can name an owner
                raise
        return deployment

    def _is_restoring(self) -> bool:
        """Whether the folder has versions that Redis knows nothing of."""
        is_known = self._client.hexists(self._keys.release, "state")
        return not is_known and self._store.exists(f"{self._instance}/release.json")

    def _require_abandoned(self, owner: str) -> None:
        """Returns early if Redis gets the owner's id, as from a process that has outlived its data."""
        place = f"{self._instance} in the store {self._store.name}"
        if self._refusal and not self._deployment:
            raise _Foreign(self._refusal)  # a second deployment must not pounce when the owner restarts
        is_running = self._is_running(owner)
        if self._known_id() == owner:
            return
        if is_running:
            raise _Foreign(
                f"{place} belongs to another deployment, which is running with another Redis: give this one "
                "a --store of its own, or if its Redis was lost, stop every server and trainer of the old one"
            )
        if self._known_id() and Registry(self._client, self._store, self._instance).is_behind_store():
            raise _Foreign(
                f"{place} was taken over by another deployment, which has trained on: give this one an empty "
                f"Redis to go on from there, or remove {self._folder} from the store to overrule that"
            )

    def _is_running(self, owner: str) -> bool:
        """By watching for a change, which needs no agreement between clocks."""
        first = self._beats(owner)
        if all(time_ms < now_ms() - _LONG_DEAD_MS for time_ms in first.values()):
            return False
        for _ in range(_SILENT_BEATS * _LOOKS_PER_BEAT):
            if self._stop.wait(BEAT_SECONDS / _LOOKS_PER_BEAT) or self._known_id() == owner:
                return True
            beats = self._beats(owner)
            if not beats:
                return False
            if not beats.items() <= first.items():
                return True
        return False

    def _in_redis(self) -> str:
        return (self._client.hget(self._keys.release, _DEPLOYMENT) or b"").decode()

    def _offer(self, deployment: str) -> str:
        """Returns the id that Redis then has, since another process may have been first."""
        offer = Change(commands=[("HSETNX", self._keys.release, _DEPLOYMENT, deployment)])
        apply(self._client, self._keys, [offer])
        return self._in_redis()

    def _owner(self) -> str:
        """Empty if the folder names none."""
        return str(_read(self._store, f"{self._folder}/deployment.json").get("id", ""))

    def _beat(self) -> None:
        _write(self._store, self._beat_path(), {"time_ms": now_ms()}, durably=False)

    def _beat_path(self) -> str:
        return f"{self._folder}/{self._deployment}-{self._process}.beat"

    def _beats(self, deployment: str) -> dict[str, int]:
        """The time of each process's last, by its path."""
        names = self._store.names(self._folder)
        paths = [f"{self._folder}/{name}" for name in names if name.startswith(deployment)]
        return {path: _read(self._store, path).get("time_ms", 0) for path in paths if path.endswith(".beat")}

    def _remove_old_beats(self) -> None:
        """Killed processes leave theirs behind."""
        for path, time_ms in self._beats("").items():
            if time_ms < now_ms() - _LONG_DEAD_MS:
                self._store.delete(path)


def _read(store: Store, path: str) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(store.read(path))
    except (FileNotFoundError, ValueError):  # a power cut can leave a beat empty
        return {}
    require_known(path, stored["format"])
    return stored


def _write(store: Store, path: str, fields: dict[str, Any], durably: bool = True) -> None:
    store.write(path, json.dumps({"format": FORMAT, **fields}).encode(), durably=durably)
