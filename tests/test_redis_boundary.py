"""Only core spells a Redis command or key.

import-linter keeps the modules that form them from the other packages. These tests close what an import
cannot show: a client, a lease and a `Change` are passed around outside core, and must stay unopened there.
"""

import ast
import re
from pathlib import Path

import pytest

from liveloop_core.redis import commands
from liveloop_core.redis.keys import Keys

ROOT = Path(__file__).parent.parent
PACKAGES = ["cli", "policies", "server", "trainer"]

PROTOCOLS = (commands.Redis, commands.Pipeline)
COMMANDS = {name for protocol in PROTOCOLS for name in vars(protocol) if not name.startswith("_")}
COMMANDS -= {"delete"}  # liveloop's own client has it too; Redis's would need a key, which is noticed
# Other things have these too, so they count only on what is named like a Redis client.
COMMON_WORDS = {"eval", "execute", "exists", "get", "info", "pipeline", "time", "wait"}
KEY_NAMES = {name for name in dir(Keys("any")) if not name.startswith("_")}
CHANGE_PARTS = {"add", "add_many", "commands", "expect", "guards"}
WRITERS_AND_READERS = {"apply", "apply_fenced", "read_each", "read_hashes"}


def spells_redis(node):
    match node:
        case ast.Attribute(value=owner, attr=name):
            owner_name = ast.unparse(owner).lower()
            return (
                name in COMMANDS - COMMON_WORDS
                or (name in COMMON_WORDS and re.search(r"(client|redis)$", owner_name))
                or (name in KEY_NAMES and re.search(r"keys(\(.*\))?$", owner_name))
                or (name in CHANGE_PARTS and re.search(r"change(\(\))?$", owner_name))
            )
        case ast.Call(func=ast.Name(id="Change")):
            return node.args or node.keywords
        case ast.Call(
            func=ast.Attribute(attr="add" | "add_many"), args=[ast.Constant(value=str(word)), _, *_]
        ):
            return word.isupper()
        case ast.ImportFrom(module="liveloop_core.redis.transaction"):
            return any(alias.name in WRITERS_AND_READERS for alias in node.names)
        case ast.Constant(value=str(text)):
            return text.startswith("liveloop:v")
    return False


def raw_uses(source):
    return [
        f"{node.lineno}: {ast.unparse(node)}" for node in ast.walk(ast.parse(source)) if spells_redis(node)
    ]


@pytest.mark.parametrize("package", PACKAGES)
def test_no_command_or_key_is_spelt_outside_core(package):
    paths = sorted((ROOT / package).rglob("*.py"))
    found = [f"{path.relative_to(ROOT)}:{use}" for path in paths for use in raw_uses(path.read_text())]
    assert paths and found == [], "give it a function in liveloop_core that says what it does"


@pytest.mark.parametrize(
    "source",
    [
        "anything.hgetall(name)",
        "to_thread(policy.client.hset, name, 'cancel', 1)",
        "self._client.get(name)",
        "policy.client.pipeline()",
        "lease.keys.counts",
        "self._keys.inference(name)",
        "change.expect(name, 'state', None)",
        "pending.add('HSET', name, 'state', 1)",
        "Change(commands=[command])",
        "from liveloop_core.redis.transaction import Change, apply",
        "f'liveloop:v1:{name}:counts'",
    ],
)
def test_each_way_to_spell_one_is_noticed(source):
    assert raw_uses(source)


def test_passing_them_on_is_allowed():
    assert not raw_uses("change = Change(); enter(change, lease.client, lease.keys); lease.apply(change)")
