"""Real Redis servers on loopback: alone, under Sentinels or as a Cluster, with passwords and TLS if wanted.

with SentinelFleet(folder) as fleet:
    client = connect(fleet.url(wait_replicas=1))
    dead = fleet.fail_over("policy")
    dead.start()  # and it joins as a replica
"""

import signal
import subprocess
from contextlib import suppress
from functools import partial
from itertools import product
from urllib.parse import quote, urlencode

import redis
import trustme
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from liveloop_cli.embedded_redis import find_server, from_conda_forge
from liveloop_core.redis.keys import Keys
from tests.ports import reserved_port
from tests.waiting import wait_for

PROGRAMS = {
    "valkey": find_server,  # or whichever is on PATH
    "redis-7.0": partial(from_conda_forge, "redis-server", "redis-7.0", "retry", "redis-server 7.0.*"),
    "redis-8": partial(from_conda_forge, "redis-server", "redis-8", "retry", "redis-server 8.*"),
}
USER, PASSWORD = "liveloop", "s3cret/@?#%,"
USER_RULES = "~liveloop:* &liveloop:* +@all -@dangerous +info +config|get"  # as docs/storage.md gives them
ADMIN_PASSWORD, SENTINEL_PASSWORD = "s3cret-of-admin", "s3cret-of-sentinels"
SERVICE = "main"

_DATA_SETTINGS = [
    f"requirepass {ADMIN_PASSWORD}",
    f"masterauth {ADMIN_PASSWORD}",
    f'user {USER} on ">{PASSWORD}" {USER_RULES}',
    "appendonly yes",
    "appendfsync no",  # a busy disk can stall a sync, and a killed process loses nothing without
    'save ""',
    "maxmemory 1gb",
    "repl-diskless-sync-delay 0",
]


class Node:
    """One process. `admin` is a client that may do anything."""

    def __init__(self, fleet, name, settings, is_sentinel=False):
        self.port, self.folder, self.process = reserved_port(), fleet.folder / name, None
        self.is_frozen = False
        self.folder.mkdir(parents=True)
        listening = ["port 0", f"tls-port {self.port}"] if fleet.tls else [f"port {self.port}"]
        self.settings = ["bind 127.0.0.1", "logfile log", *listening, *fleet.tls_settings, *settings]
        self._command = [fleet.program, self.folder / "conf", *(["--sentinel"] if is_sentinel else [])]
        password = SENTINEL_PASSWORD if is_sentinel else ADMIN_PASSWORD
        options = {
            "protocol": 2,
            "socket_timeout": 5,
            "retry": Retry(NoBackoff(), 0),
            "decode_responses": True,
        }
        self.admin = redis.Redis(
            "127.0.0.1", self.port, 0, password, ssl=fleet.tls, **fleet.tls_files, **options
        )

    def launch(self):
        if not self.process:  # later the file holds what the server has learnt
            (self.folder / "conf").write_text("\n".join(self.settings) + "\n")
        self.process = subprocess.Popen(self._command, cwd=self.folder)

    def start(self):
        self.launch()
        self.wait_until_up()

    def wait_until_up(self):
        def answers():
            assert self.process.poll() is None, f"Redis has ended: see {self.folder}"
            return self.ask("PING")

        wait_for(answers, "Redis to answer")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.admin.connection_pool.disconnect()
        self.is_frozen = False

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        self.is_frozen = True

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
        self.is_frozen = False

    @property
    def is_running(self):
        return self.process.poll() is None and not self.is_frozen

    def ask(self, *command):
        """None if it does not answer."""
        with suppress(redis.RedisError):
            return self.admin.execute_command(*command) if self.is_running else None
        return None

    def follows(self, primary):
        info = self.ask("INFO", "replication") or {}
        return info.get("master_port") == primary.port and info["master_link_status"] == "up"


class Standalone:
    """`nodes` hold the data. With `tls`, clients must show a certificate too."""

    _suffix, _path = "", ""

    def __init__(self, folder, program="valkey", tls=False):
        self.folder, self.program, self.tls = folder, PROGRAMS[program](), tls
        self.tls_files, self.tls_settings, self.sentinels = {}, [], []
        folder.mkdir(parents=True, exist_ok=True)
        if tls:
            self._issue_certificates()
        self.nodes = self._make_nodes()

    def url(self, **options):
        hosts = ",".join(f"127.0.0.1:{node.port}" for node in self.sentinels or self.nodes)
        login = {"sentinel_password": SENTINEL_PASSWORD} if self.sentinels else {}
        scheme, query = "rediss" if self.tls else "redis", urlencode(self.tls_files | login | options)
        return f"{scheme}{self._suffix}://{USER}:{quote(PASSWORD, safe='')}@{hosts}{self._path}?{query}"

    def primary(self, instance):
        """The node that holds the instance, or None while there is none."""
        return self.nodes[0]

    def replicas(self, instance):
        primary = self.primary(instance)
        return [node for node in self.nodes if primary and node.follows(primary)]

    def fail_over(self, instance):
        """Kill the instance's primary, wait for the next, and return the dead one."""
        wait_for(lambda: self.replicas(instance), "a replica")
        (dead := wait_for(lambda: self.primary(instance), "a primary")).kill()
        wait_for(lambda: self.primary(instance) not in (None, dead), "a new primary", 120)
        return dead

    def _make_nodes(self):
        return [Node(self, "node", _DATA_SETTINGS)]

    def _join(self):
        pass

    def _issue_certificates(self):
        authority, (trusted, own) = trustme.CA(), (str(self.folder / name) for name in ("ca.pem", "own.pem"))
        authority.cert_pem.write_to_path(trusted)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
        self.tls_files = {"ssl_ca_certs": trusted, "ssl_certfile": own}
        self.tls_settings = [f"tls-ca-cert-file {trusted}", f"tls-cert-file {own}", f"tls-key-file {own}"]
        self.tls_settings += ["tls-replication yes", "tls-cluster yes"]

    def __enter__(self):
        try:
            _start_all(self.nodes)
            self._join()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in (*self.sentinels, *self.nodes):
            node.kill()


class SentinelFleet(Standalone):
    _suffix, _path = "+sentinel", f"/{SERVICE}"

    def __init__(self, folder, replicas=2, sentinels=3, down_after_ms=1000, **options):
        self._replicas, self._sentinels, self._down_after_ms = replicas, sentinels, down_after_ms
        super().__init__(folder, **options)

    def primary(self, instance=None):
        asked = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE)
        ports = {int(answer[1]) for sentinel in self.sentinels if (answer := sentinel.ask(*asked))}
        return next((node for node in self.nodes if {node.port} == ports), None)

    def _make_nodes(self):
        first = Node(self, "node-0", _DATA_SETTINGS)
        following = [*_DATA_SETTINGS, f"replicaof 127.0.0.1 {first.port}"]
        settings = [
            f"requirepass {SENTINEL_PASSWORD}",
            f"sentinel monitor {SERVICE} 127.0.0.1 {first.port} {self._sentinels // 2 + 1}",
            f"sentinel auth-pass {SERVICE} {ADMIN_PASSWORD}",
            f"sentinel down-after-milliseconds {SERVICE} {self._down_after_ms}",
            f"sentinel failover-timeout {SERVICE} 4000",
        ]
        self.sentinels = [Node(self, f"sentinel-{n}", settings, True) for n in range(self._sentinels)]
        # Told of each other, since finding out takes seconds.
        for sentinel, other in product(self.sentinels, repeat=2):
            known = f"known-sentinel {SERVICE} 127.0.0.1 {other.port}"
            sentinel.settings.append(f"sentinel {'myid' if other is sentinel else known} {other.port:040}")
        return [first, *(Node(self, f"node-{n + 1}", following) for n in range(self._replicas))]

    def _join(self):
        first, *replicas = self.nodes
        _wait_for_copies(first, replicas)
        _start_all(self.sentinels)
        for sentinel in self.sentinels:
            wait_for(partial(self._could_promote_any, sentinel), "a Sentinel to know the replicas")

    def _could_promote_any(self, sentinel):
        states = [replica.get("master-link-status") for replica in sentinel.admin.sentinel_slaves(SERVICE)]
        return states == ["ok"] * self._replicas


class ClusterFleet(Standalone):
    """Three primaries, which are the first nodes, with `replicas` for each."""

    _suffix = "+cluster"

    def __init__(self, folder, replicas=1, down_after_ms=1500, **options):
        self._size, self._down_after_ms = 3 * (1 + replicas), down_after_ms
        super().__init__(folder, **options)

    def primary(self, instance):
        slot, ports = slot_of(instance), set()
        for node in self.nodes:
            if node.is_running:
                shards = node.ask("CLUSTER", "SLOTS") if self._is_whole(node) else []
                ports.add(
                    next((at[1] for first, last, at, *_ in shards or [] if first <= slot <= last), None)
                )
        return next((node for node in self.nodes if {node.port} == ports), None)

    def _make_nodes(self):
        self._buses = [reserved_port() for _ in range(self._size)]
        settings = [*_DATA_SETTINGS, "cluster-enabled yes", f"cluster-node-timeout {self._down_after_ms}"]
        settings += ["cluster-replica-validity-factor 0", "cluster-allow-replica-migration no"]
        return [
            Node(self, f"node-{n}", [*settings, f"cluster-port {bus}"]) for n, bus in enumerate(self._buses)
        ]

    def _join(self):
        primaries, bounds = self.nodes[:3], [REDIS_CLUSTER_HASH_SLOTS * n // 3 for n in range(4)]
        for n, node in enumerate(self.nodes):
            node.admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
        for n, node in enumerate(primaries):
            node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", bounds[n], bounds[n + 1] - 1)
        for n, (node, bus) in enumerate(zip(self.nodes, self._buses, strict=True)):
            for other in self.nodes[:n]:
                other.admin.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        for n, node in enumerate(self.nodes[3:]):
            leader = primaries[n % 3].ask("CLUSTER", "MYID")
            wait_for(partial(node.ask, "CLUSTER", "REPLICATE", leader), "a replica to meet its primary")
        wait_for(lambda: all(map(self._is_whole, self.nodes)), "the Cluster to form")
        for n, node in enumerate(primaries):
            _wait_for_copies(node, self.nodes[n + 3 :: 3])
        for node in self.nodes:
            wait_for(partial(self._knows_the_replicas, node), "the nodes to know the replicas")

    def _is_whole(self, node):
        return "cluster_state:ok" in (node.ask("CLUSTER", "INFO") or "")

    def _knows_the_replicas(self, node):
        return node.ask("CLUSTER", "NODES").count("slave") == self._size - 3


def slot_of(instance):
    return key_slot(Keys(instance).prefix.encode())


def _start_all(nodes):
    for node in nodes:
        node.launch()
    for node in nodes:
        node.wait_until_up()


def _wait_for_copies(primary, replicas):
    """A replica that is linked gets no writes until it has acknowledged its first copy."""

    def are_copied():
        pipeline = primary.admin.pipeline(transaction=False).execute_command("FUNCTION", "FLUSH")  # a write
        return pipeline.wait(len(replicas), 100).execute()[1] == len(replicas)

    wait_for(are_copied, "the replicas to follow")
