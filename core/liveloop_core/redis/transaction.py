"""Guarded, fenced, atomic writes: the decisions stay in Python, and Redis only checks and applies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from liveloop_core.redis.commands import Argument
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.keys import Keys

Guard = tuple[str, str, bytes]  # a hash, a field, and the value that it must have; empty for none

_NO_FENCE: Guard = ("", "", b"")
_ARGUMENTS_PER_COMMAND = 1024  # Lua unpacks no more than 8,000
_KEYS_PER_READ = 256  # Redis serves no one else while a script runs

# ARGV: the fence, and then for each change its numbers of guards and commands, and those.
# allow-oom: a full Redis refuses new records, and it is these writes that make room again.
_APPLY = """#!lua flags=allow-oom
if ARGV[1] ~= '' then
  local holder
  if ARGV[2] == '' then holder = redis.call('GET', ARGV[1])
  else holder = redis.call('HGET', ARGV[1], ARGV[2]) end
  if (holder or '') ~= ARGV[3] then return false end
end
local at, applied = 4, {}
while at <= #ARGV do
  local guards, commands, holds = tonumber(ARGV[at]), tonumber(ARGV[at + 1]), true
  at = at + 2
  for _ = 1, guards do
    holds = holds and (redis.call('HGET', ARGV[at], ARGV[at + 1]) or '') == ARGV[at + 2]
    at = at + 3
  end
  for _ = 1, commands do
    local last = at + tonumber(ARGV[at])
    if holds then redis.call(unpack(ARGV, at + 1, last)) end
    at = last + 1
  end
  applied[#applied + 1] = holds and 1 or 0
end
return applied
"""
# ARGV: how many keys, those keys, a command, and what follows the key in it.
_READ_EACH = """#!lua flags=no-writes
local count, replies = tonumber(ARGV[1]), {}
for at = 1, count do
  replies[at] = redis.call(ARGV[count + 2], ARGV[at + 1], unpack(ARGV, count + 3))
end
return replies
"""


@dataclass
class Change:
    """Commands that are applied together, and only if every expectation holds."""

    guards: list[Guard] = field(default_factory=list)
    commands: list[tuple[Argument, ...]] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not self.commands

    def expect(self, key: str, name: str, value: bytes | None) -> None:
        self.guards.append((key, name, value or b""))

    def expect_all(self, guards: Iterable[Guard]) -> None:
        self.guards += guards

    def add(self, *command: Argument) -> None:
        self.commands.append(command)

    def include(self, other: "Change") -> None:
        """Its commands are then applied with these, and its expectations bind both."""
        self.guards += other.guards
        self.commands += other.commands

    def add_many(self, command: str, key: str, arguments: Sequence[Argument]) -> None:
        """For any number of members, or of pairs."""
        for start in range(0, len(arguments), _ARGUMENTS_PER_COMMAND):
            self.add(command, key, *arguments[start : start + _ARGUMENTS_PER_COMMAND])


def apply(client: Redis, keys: Keys, changes: list[Change]) -> list[bool]:
    """Apply the changes in one atomic step, and say which of them held. `Lease.apply` fences them too."""
    return apply_fenced(client, keys, changes, _NO_FENCE)


def apply_fenced(client: Redis, keys: Keys, changes: list[Change], fence: Guard) -> list[bool]:
    """Raises LeaseLost, having written nothing, unless the fence holds. With no field it names a string."""
    arguments: list[Argument] = [*fence]
    for change in changes:
        arguments += [len(change.guards), len(change.commands)]
        for guard in change.guards:
            arguments += guard
        for command in change.commands:
            arguments += [len(command), *command]
    applied = _run(client, keys, _APPLY, arguments)
    if applied is None:
        raise LeaseLost
    return [bool(flag) for flag in applied]


def read_each(client: Redis, keys: Keys, command: str, names: Sequence[str], *rest: Argument) -> list[Any]:
    """The raw replies to one command for many of an instance's keys, at a fraction of a pipeline's cost."""
    replies = []
    for start in range(0, len(names), _KEYS_PER_READ):
        some = names[start : start + _KEYS_PER_READ]
        replies += _run(client, keys, _READ_EACH, [len(some), *some, command, *rest])
    return replies


def read_hashes(client: Redis, keys: Keys, names: Sequence[str]) -> list[dict[bytes, bytes]]:
    replies = read_each(client, keys, "HGETALL", names)
    return [dict(zip(flat[::2], flat[1::2], strict=True)) for flat in replies]


def _run(client: Redis, keys: Keys, script: str, arguments: list[Argument]) -> Any:
    # While a Cluster moves the slot, it refuses a script that names a missing key. Without one that is always
    # missing, it would start this script and stop it half-way, at the first key that had moved.
    return client.eval(script, 2, keys.lease, keys.prefix + "absent", *arguments)
