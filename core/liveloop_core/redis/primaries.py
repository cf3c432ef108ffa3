"""Which server is the primary of each slot now, as Sentinels or a Cluster's nodes tell it."""

import threading
import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from liveloop_core.redis.url import Address, RedisUrl

_LOOK_SECONDS = 1.0  # how often to ask, since a deposed primary may go on taking writes
_ASK_SECONDS = 1.0


class Shard(NamedTuple):
    slots: range
    address: Address


class Primaries(ABC):
    """While nobody can be asked, the last answer stands."""

    def __init__(self, url: RedisUrl) -> None:
        self.url = url
        self._informants = list(url.seeds)  # in the order of asking
        self._asking: dict[Address, Any] = {}
        self._serving: list[tuple[Shard, Any]] = []
        self._looking = threading.Lock()
        self._looked_at = 0.0
        self._is_in_doubt = True
        self._trouble = ""

    @abstractmethod
    def slot_of(self, key: str) -> int: ...

    @abstractmethod
    def _ask(self, informant: Any, host: str) -> tuple[list[Shard], list[Address]]:
        """The shards, and who else could be asked."""

    def of(self, slot: int) -> Any:
        for shard, client in self._current():
            if slot in shard.slots:
                return client
        raise redis.ConnectionError(f"no node of the Cluster serves slot {slot}")

    def all(self) -> dict[Address, Any]:
        return {shard.address: client for shard, client in self._current()}

    def doubt(self) -> None:
        """Have the next command ask first."""
        self._is_in_doubt = True

    def close(self) -> None:
        with self._looking:
            for client in (*self._asking.values(), *(client for _, client in self._serving)):
                client.connection_pool.disconnect()

    def _current(self) -> list[tuple[Shard, Any]]:
        now = time.monotonic()
        if self._is_in_doubt:
            with self._looking:
                if self._looked_at < now:  # or another thread has asked meanwhile
                    self._informants.append(self._informants.pop(0))  # the first may be the one that is wrong
                    self._look()
        elif now - self._looked_at > _LOOK_SECONDS and self._looking.acquire(blocking=False):
            threading.Thread(target=self._look_and_release, name="primaries", daemon=True).start()
        if not self._serving:
            raise redis.ConnectionError(f"no primary was found: {self._trouble}")
        return self._serving

    def _look_and_release(self) -> None:
        try:
            self._look()
        finally:
            self._looking.release()

    def _look(self) -> None:
        failures = []
        for host, port in list(self._informants):
            try:
                shards, others = self._ask(self._informant((host, port)), host)
            except redis.RedisError as error:
                failures.append(f"{host}:{port}: {error}")
                self._informants.append(self._informants.pop(0))
            else:
                self._adopt(shards, others)
                break
        self._trouble = "; ".join(failures)
        self._looked_at = time.monotonic()
        self._is_in_doubt = not self._serving

    def _informant(self, address: Address) -> Any:
        if address not in self._asking:
            own = {"socket_timeout": _ASK_SECONDS, "socket_connect_timeout": _ASK_SECONDS, "db": 0}
            pool = self.url.pool(address, **own, **self.url.sentinel_login)
            self._asking[address] = redis.Redis.from_pool(pool)
        return self._asking[address]

    def _adopt(self, shards: list[Shard], others: list[Address]) -> None:
        clients = {shard.address: client for shard, client in self._serving}
        for address in {shard.address for shard in shards} - clients.keys():
            # Not `from_pool`: a command or a subscription may still use the pool once the client is let go.
            clients[address] = redis.Redis(connection_pool=self.url.pool(address))
        self._serving = [(shard, clients[shard.address]) for shard in shards]
        known = [*self.url.seeds, *others]
        self._informants = [
            address for address in dict.fromkeys(self._informants + known) if address in known
        ]
        self._asking = {address: client for address, client in self._asking.items() if address in known}


class SentinelPrimaries(Primaries):
    def slot_of(self, key: str) -> int:
        return 0

    def _ask(self, informant: Any, host: str) -> tuple[list[Shard], list[Address]]:
        state = informant.sentinel_masters().get(self.url.service)
        if not state:
            raise redis.ConnectionError(f"it knows no primary named {self.url.service!r}")
        if state["is_sdown"]:
            raise redis.ConnectionError("it takes the primary for dead")
        return [Shard(range(REDIS_CLUSTER_HASH_SLOTS), (state["ip"], state["port"]))], []


class ClusterPrimaries(Primaries):
    def slot_of(self, key: str) -> int:
        return key_slot(key.encode())

    def _ask(self, informant: Any, host: str) -> tuple[list[Shard], list[Address]]:
        shards = []
        nodes = []
        for first, last, *members in informant.execute_command("CLUSTER", "SLOTS"):
            # A node without a name is at the host that was asked.
            addresses = [(name.decode() if name else host, port) for name, port, *_ in members]
            shards.append(Shard(range(first, last + 1), addresses[0]))
            nodes += addresses
        if not shards:
            raise redis.ConnectionError("it knows of no slots")
        return shards, nodes
