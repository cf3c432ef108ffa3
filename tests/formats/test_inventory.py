"""Whatever the code can store is in a snapshot and on the page. docs/formats.md says how to add to both."""

import json
import re
from functools import cache
from pathlib import Path

from liveloop_core.redis.keys import Keys
from liveloop_proto.v1 import archive_pb2, ledger_pb2, record_pb2, version_pb2
from tests.formats.snapshots import MESSAGES, STORED, contents, kind_of, messages_in, names

ROOT = Path(__file__).parents[2]
# Source that makes the name of a key, or of something in a policy's part of the store.
OWN_KEY = re.compile(r'liveloop:v|\.prefix \+ "(?!absent")|\.prefix\}')
OWN_FOLDER = re.compile(r'f"\{[\w.]*(?:instance|policy|name)\}/([\w.-]+|\{kind\})')


@cache
def snapshots():
    return list(map(contents, names()))


def stored_keys():
    return [json.loads(files["redis.json"]) for files in snapshots()]


def sources():
    packages = ("cli", "core", "policies", "server", "trainer")
    return {path: path.read_text() for package in packages for path in (ROOT / package).rglob("*.py")}


def documented(heading):
    """What is quoted in the first column of a section's table."""
    section = (ROOT / "docs/formats.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\|([^|]+)\|", section, re.MULTILINE)
    return re.findall(r"`([^`]+)`", " ".join(cells))


def test_every_redis_key_is_in_a_snapshot_and_on_the_page():
    keys = Keys("policy")
    members = [getattr(keys, name) for name in dir(keys) if not name.startswith("_") and name != "prefix"]
    made = {kind_of(member("0") if callable(member) else member) for member in members}
    assert made == {name.partition(":")[0] for name in documented("Redis")}
    assert made == {kind_of(key) for own in stored_keys() for key in own}
    assert [path.name for path, text in sources().items() if OWN_KEY.search(text)] == ["keys.py"]


def test_every_folder_of_the_store_is_in_a_snapshot_and_on_the_page():
    made = set()
    for text in sources().values():
        if "{kind}" in (found := set(OWN_FOLDER.findall(text))):
            found |= set(re.findall(r"\w+", re.search(r"for kind in \((.*?)\)", text)[1]))
        made |= found - {"{kind}"}
    assert made == {path.split("/")[1] for path in documented("The store")}
    assert made == {
        path.split("/")[2] for files in snapshots() for path in files if path.startswith("store/")
    }


def test_every_message_with_a_format_is_in_a_snapshot():
    modules = (archive_pb2, ledger_pb2, record_pb2, version_pb2)
    described = [own for module in modules for own in module.DESCRIPTOR.message_types_by_name.values()]
    found = {MESSAGES[key].__name__ for keys in stored_keys() for key, _ in messages_in(keys)}
    found.add("ArchivedExample")  # in each ArchiveChange, and in the files that test_readers.py opens
    assert found == {own.name for own in described if "format" in own.fields_by_name}


def test_the_snapshots_are_small_and_name_no_machine():
    assert sum(path.stat().st_size for path in STORED.glob("*/*")) < 1 << 20
    for files in snapshots():
        for name, data in files.items():
            assert not re.search(rb"/(tmp|home|Users|usr|var)/|127\.0\.0\.1", data), name
    replicas = [own for keys in stored_keys() for key, own in keys.items() if kind_of(key) == "replicas"]
    assert {name.partition("-")[0] for own in replicas for name in own["value"]} == {"host"}
