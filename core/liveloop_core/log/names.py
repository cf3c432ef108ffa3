"""The names that callers give their requests, and the rewards that go by them.

A name is kept as its digest, in a hash that expires with the window. `use:<began_us>` is the id of a request
that had the name. `reward:<received_us>` is a reward that no request has claimed yet. Both sides write and
then read in one step, so whichever comes second finds the other, on any replica.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from liveloop_core.formats import encode
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.slots import MAX_FIELDS, has_content
from liveloop_core.redis.commands import Argument
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys, scan_keys
from liveloop_core.redis.streams import Fields, salvage
from liveloop_core.redis.transaction import read_hashes
from liveloop_core.tracing.rewards import trace_claims
from liveloop_proto.v1.ledger_pb2 import Reward

MAX_USES = 8  # the latest are remembered
GRACE_MS = 120_000  # for which a name outlasts its window, so that spools can be replayed
_HEAD_START_US = 2_000_000  # by which a reward may come before its request, as on another connection

_USE = "use:"
_REWARD = "reward:"

# KEYS: name, counts. ARGV: field, value, lifetime. A reward is an orphan until it is claimed.
_ENTER = f"""#!lua
local is_reward = string.find(ARGV[1], '^{_REWARD}')
if not is_reward or redis.call('HLEN', KEYS[1]) < {MAX_FIELDS} then
  if redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) == 1 and is_reward then
    redis.call('HINCRBY', KEYS[2], 'rewards:orphan', 1)
  end
end
if not is_reward or redis.call('PTTL', KEYS[1]) < 0 then redis.call('PEXPIRE', KEYS[1], ARGV[3]) end
"""

# KEYS: name, counts. ARGV: fields.
_REMOVE = f"""#!lua flags=allow-oom
for _, field in ipairs(ARGV) do
  if redis.call('HDEL', KEYS[1], field) == 1 and string.find(field, '^{_REWARD}') then
    redis.call('HINCRBY', KEYS[2], 'rewards:orphan', -1)
  end
end
"""


def name_digest(request_id: str) -> str:
    return hashlib.blake2b(request_id.encode(), digest_size=16).hexdigest()


def name_of(item: Reward) -> str:
    """The digest of the name that it goes by, or that it gives to its inference. Else empty."""
    return item.request_name or item.gives_name


@dataclass
class Claims:
    """Rewards that have found their requests."""

    found: list[tuple[Reward, InferenceId]] = field(default_factory=list)
    unclaimed: set[tuple[str, int]] = field(default_factory=set)  # by digest and time; these are kept
    spent: dict[str, list[Argument]] = field(default_factory=dict)  # by digest: fields to remove


class RequestNames:
    def __init__(self, client: Redis) -> None:
        self._client = client
        self._enter = client.register_script(_ENTER)
        self._remove = client.register_script(_REMOVE)

    def enter(self, keys: Keys, items: Sequence[Reward]) -> Claims:
        """Each gives a name or goes by one. Append what was found, and then `release` it."""
        pipeline = self._client.pipeline()
        for item in items:
            own: list[Argument] = [f"{_USE}{item.received_us}", item.inference_id]
            if item.request_name:
                own = [f"{_REWARD}{item.received_us}", encode(item)]
            lifetime_ms = item.window_ms + min(item.window_ms, GRACE_MS)
            self._enter([keys.request_name(name_of(item)), keys.counts], [*own, lifetime_ms], pipeline)
        # Read only once all are in, since a spool may hold a retry right after its first try.
        digests = list(dict.fromkeys(map(name_of, items)))
        for digest in digests:
            pipeline.hgetall(keys.request_name(digest))
        claims = Claims()
        for digest, fields in zip(digests, pipeline.execute()[len(items) :], strict=True):
            _claim(digest, fields, claims)
        return claims

    def release(self, keys: Keys, claims: Claims) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for digest, fields in claims.spent.items():
            self._remove([keys.request_name(digest), keys.counts], fields, pipeline)
        pipeline.execute()
        trace_claims(claims.found)


def erase_unclaimed(client: Redis, keys: Keys) -> None:
    """Only a record says whose words they are, so any deletion takes all that hold text."""
    for page in scan_keys(client, keys):
        names = [key for key in page if key.startswith(keys.request_name(""))]
        for key, fields in zip(names, read_hashes(client, keys, names), strict=True):
            for received_us, data in _timed(fields, _REWARD):
                if any(map(has_content, salvage(Reward, data).slots)):
                    client.hdel(key, f"{_REWARD}{received_us}")


def _claim(digest: str, fields: Fields, claims: Claims) -> None:
    uses = sorted(_timed(fields, _USE))
    spent: list[Argument] = [f"{_USE}{began_us}" for began_us, _ in uses[:-MAX_USES]]
    for received_us, data in sorted(_timed(fields, _REWARD)):
        inference = _meant(uses, received_us)
        if inference:
            claims.found.append((salvage(Reward, data), inference))
            spent.append(f"{_REWARD}{received_us}")
        else:
            claims.unclaimed.add((digest, received_us))
    if spent:
        claims.spent[digest] = spent


def _meant(uses: list[tuple[int, bytes]], received_us: int) -> InferenceId | None:
    """The last request to have begun before the reward came. Else the first, if that began just after."""
    begun = [own for began_us, own in uses if began_us <= received_us]
    overtaken = [own for began_us, own in uses[:1] if began_us <= received_us + _HEAD_START_US]
    candidates = begun or overtaken
    return InferenceId.parse(candidates[-1].decode()) if candidates else None


def _timed(fields: Fields, kind: str) -> Iterator[tuple[int, bytes]]:
    prefix = kind.encode()
    for name, value in fields.items():
        if name.startswith(prefix):
            yield int(name.removeprefix(prefix)), value
