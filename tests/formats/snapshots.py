"""A snapshot is all that a deployment had stored at one moment, and what it had told its clients.

Its archive holds `redis.json`, `store/`, `spool.sqlite`, `notes.json` and any base model. Redis's keys are
kept as their contents, since dumps differ from one version of Redis to the next.
"""

import json
import tarfile
from pathlib import Path
from unittest.mock import patch

from pydantic import BaseModel

from liveloop_core.config import parse_config
from liveloop_core.versions.store import Store
from liveloop_proto.v1 import archive_pb2, ledger_pb2, record_pb2, version_pb2
from tests.serving import POLICY, Server

STORED = Path(__file__).parent / "stored"
MESSAGES = {  # by the key that holds them
    "records": record_pb2.RecordBatch,
    "rewards": ledger_pb2.Reward,
    "ready": ledger_pb2.ReadyGroup,
    "unarchived": archive_pb2.ArchiveChange,
    "unit": ledger_pb2.Header,
    "open": ledger_pb2.OpenEpisode,
    "outcomes": ledger_pb2.StepOutcomes,
    "returns": ledger_pb2.EpisodeReturns,
    "extras": record_pb2.ExtrasJob,
    "checkpoint": ledger_pb2.UpdateCheckpoint,
    "silence": ledger_pb2.Silence,
    "release": version_pb2.Release,
    "versions": version_pb2.Manifest,
}
DAMAGED = b"\xff"  # a reward that was put there to be set aside

# No config may wait for over a year, and a snapshot must outlive that. So this duration is stretched.
FOR_GOOD = "365d"
_YEAR, _YEARS = 365 * 86400, 50
_BRIEF_MS = 60_000


def names(*scenes):
    """Such as `1/control`. With no scenes, of all."""
    found = (path.relative_to(STORED).as_posix().removesuffix(".tar.xz") for path in STORED.glob("*/*.xz"))
    return sorted(name for name in found if not scenes or name.partition("/")[2] in scenes)


def serve(policies, redis_url, spool="spool.sqlite"):
    """From the snapshot's folder, which must be the working directory."""
    others = {name: table for name, table in policies.items() if name != POLICY}
    with patch("tests.serving.parse_config", lambda tables: _stretched(parse_config(tables))):
        return Server("model", redis_url, Store("store"), Path(spool), others=others, **policies[POLICY])


def _stretched(config):
    fields = vars(config) if isinstance(config, BaseModel) else config
    for name, value in fields.items():
        if isinstance(value, BaseModel | dict):
            _stretched(value)
        elif value == _YEAR:
            fields[name] = value * _YEARS
    return config


def pack(folder, archive):
    """Raises FileExistsError, since a snapshot is never written again."""
    with tarfile.open(archive, "x:xz") as tar:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as file:
                tar.addfile(member, file)


def contents(name):
    with tarfile.open(STORED / f"{name}.tar.xz") as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def kind_of(key):
    return key.split(":")[3]


def messages_in(keys):
    """Each with the kind of its key."""
    for key, stored in keys.items():
        if (kind := kind_of(key)) in MESSAGES:
            value = stored["value"]
            if kind == "release":
                value = value["state"]  # its other fields are no messages
            elif stored["type"] == "stream":
                value = [next(iter(fields.values())) for fields in value[0].values()]
            texts = (
                value.values() if isinstance(value, dict) else [value] if isinstance(value, str) else value
            )
            yield from ((kind, data) for text in texts if (data := text.encode("latin-1")) != DAMAGED)


def dump_keys(client):
    """As JSON, in which each byte is the character of that number."""
    keys = {}
    for key in sorted(client.keys()):
        kind = client.type(key).decode()
        keys[key] = {"type": kind, "lasts_ms": client.pttl(key), "value": _READERS[kind](client, key)}
    return json.dumps(_convert(keys, bytes, lambda data: data.decode("latin-1")), indent=1)


def load_keys(client, keys, brief=False):
    """Nothing will expire. Unless `brief`, what lasts for seconds, such as a lease, has done so already."""
    pipeline = client.pipeline()
    for key, stored in keys.items():
        if not brief and 0 <= stored["lasts_ms"] < _BRIEF_MS:
            continue
        value = _convert(stored["value"], str, lambda text: text.encode("latin-1"))
        match stored["type"]:
            case "string":
                pipeline.set(key, value)
            case "hash":
                pipeline.hset(key, mapping=value)
            case "list":
                pipeline.rpush(key, *value)
            case "set":
                pipeline.sadd(key, *value)
            case "zset":
                pipeline.zadd(key, value)
            case "stream":
                _load_stream(pipeline, key, *value)
    pipeline.execute()


def _dump_stream(client, key):
    info, groups = client.xinfo_stream(key), []
    for group in client.xinfo_groups(key):
        pending = client.xpending_range(key, group["name"], "-", "+", 1000)
        unfinished = {entry["message_id"]: entry["consumer"] for entry in pending}
        groups.append([group["name"], group["last-delivered-id"], group["entries-read"], unfinished])
    counts = [info[name] for name in ("last-generated-id", "entries-added", "max-deleted-entry-id")]
    return [dict(client.xrange(key)), counts, groups]


def _load_stream(pipeline, key, entries, counts, groups):
    pipeline.xgroup_create(key, "empty", 0, mkstream=True).xgroup_destroy(key, "empty")
    for entry, fields in entries.items():
        pipeline.xadd(key, fields, entry)
    last, added, deleted = counts
    pipeline.execute_command("XSETID", key, last, "ENTRIESADDED", added, "MAXDELETEDID", deleted)
    for name, delivered, read, unfinished in groups:
        pipeline.xgroup_create(key, name, delivered, entries_read=read)
        for entry, consumer in unfinished.items():
            pipeline.xclaim(key, name, consumer, 0, [entry], force=True, justid=True)


_READERS = {
    "string": lambda client, key: client.get(key),
    "hash": lambda client, key: client.hgetall(key),
    "list": lambda client, key: client.lrange(key, 0, -1),
    "set": lambda client, key: sorted(client.smembers(key)),
    "zset": lambda client, key: dict(client.zrange(key, 0, -1, withscores=True)),
    "stream": _dump_stream,
}


def _convert(tree, kind, convert):
    if isinstance(tree, dict):
        return dict(_convert(list(map(list, tree.items())), kind, convert))
    if isinstance(tree, list):
        return [_convert(part, kind, convert) for part in tree]
    return convert(tree) if isinstance(tree, kind) else tree
