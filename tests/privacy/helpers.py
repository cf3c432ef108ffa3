"""The admin functions beside a join that is driven by hand, and a search of all that is kept."""

import gzip
import io
from concurrent.futures import Future
from contextlib import suppress
from types import SimpleNamespace

import pyarrow.parquet as pq

from liveloop_core.log.ledger import Ledger
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.version_pb2 import Base
from liveloop_server.privacy.deleting import delete
from tests.core.helpers import POLICY

_READERS = {
    b"string": lambda client, key: client.get(key),
    b"hash": lambda client, key: client.hgetall(key),
    b"zset": lambda client, key: client.zrange(key, 0, -1),
    b"set": lambda client, key: client.smembers(key),
    b"list": lambda client, key: client.lrange(key, 0, -1),
    b"stream": lambda client, key: client.xrange(key),
    b"none": lambda client, key: None,
}


def places_of(client, folder, *secrets):
    """The keys and files that hold any of these, in their names or their contents."""
    contents = {key.decode(): [key, _READERS[client.type(key)](client, key)] for key in client.scan_iter()}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        data = path.read_bytes()
        contents[str(path)] = [str(path).encode(), _unpacked(path, data)]
    wanted = [secret.encode() if isinstance(secret, str) else secret for secret in secrets]
    return sorted(
        name for name, own in contents.items() if any(s in part for part in _parts(own) for s in wanted)
    )


def files_with(folder, *secrets):
    """The files whose bytes hold any of these."""
    wanted = [secret.encode() if isinstance(secret, str) else secret for secret in secrets]
    found = []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        with suppress(FileNotFoundError):  # a running daemon's
            data = _unpacked(path, path.read_bytes())
            if any(secret in data for secret in wanted):
                found.append(path)
    return found


def _unpacked(path, data):
    """With what compression hides."""
    if data.startswith(b"PAR1"):
        rows = pq.ParquetFile(io.BytesIO(data)).read().to_pylist()
        cells = (cell for row in rows for cell in row.values())
        return data + b"".join(cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells)
    return gzip.decompress(data) if path.suffix == ".gz" else data


def _parts(value):
    if isinstance(value, bytes):
        yield value
    elif value:
        for part in value.items() if isinstance(value, dict) else value:
            yield from _parts(part)


class Admin:
    """What a replica has of a policy, but for its model."""

    def __init__(self, join, store):
        self.name, self.config, self.client, self.stages = POLICY, join.config, join.client, {}
        self.registry, self.ledger = Registry(join.client, store, POLICY), Ledger(join.client, POLICY)
        self.registry.open(Base(), [])
        (flushed := Future()).set_result([])
        self.service = SimpleNamespace(
            outbox=SimpleNamespace(send=lambda _: flushed, edit_spool=lambda *_: None)
        )

    def delete(self, user=None, episode_id=None):
        return delete(self.service, self, user, episode_id)


def books(join):
    found = join.ledger.books()
    counts = {"waiting": found.waiting, "ready": found.counts["ready"], "trained": found.counts["trained"]}
    return {name: count for name, count in (counts | found.dropped).items() if count}
