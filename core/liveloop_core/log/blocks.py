"""The blocks that an instance's records share, in Redis. `chains.py` says what they are.

A block counts the records and blocks that name it. A record's write brings all of its blocks, and adds those
that are not there. They are let go only once its entry has left the stream. So no record can lack a block,
in whatever order turns arrive, expire or are deleted.
"""

import logging
from collections.abc import Iterable, Iterator

from liveloop_core.log.chains import (
    BLOCK_BYTES,
    NAME_BYTES,
    Blocks,
    BrokenChain,
    Split,
    ancestry,
    joined,
    tips,
)
from liveloop_core.redis.commands import Argument
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_proto.v1.record_pb2 import Record

logger = logging.getLogger(__name__)

_COUNT_BYTES = 4  # before each block, in the hash
_BLOCKS_MEASURED = 8  # a step's pieces vary in size
_TIPS_PER_READ = 16
_SHARERS_PER_PAGE = 8
_WORK_PER_STEP = 2048  # records and blocks; Redis serves no one else while a script runs
_BYTES_PER_WORK = 2048  # of a record that is still there, which XRANGE copies whole

_COUNTING = f"""
local function count(blocks, name, stored, change)
  local holders = struct.unpack('>I4', stored) + change
  if holders == 0 then redis.call('HDEL', blocks, name)
  else redis.call('HSET', blocks, name, struct.pack('>I4', holders) .. stored:sub({_COUNT_BYTES + 1})) end
  return holders
end
local function parent_of(stored) return stored:sub({_COUNT_BYTES + 1}, {_COUNT_BYTES + NAME_BYTES}) end
"""

# For the script that appends a record, whose arguments from `first` on are what `chain_arguments` gives. The
# blocks before one that is there are there too, so a turn costs Redis only its new ones.
KEEP_BLOCKS = f"""{_COUNTING}
local function keep_blocks(blocks, sharers, entry, first)
  if #ARGV < first then return end
  local tips = {{}}
  for place = first, #ARGV do
    local chain = ARGV[place]
    local name = chain:sub(1, {NAME_BYTES})
    tips[#tips + 1] = name
    local is_piece = chain:sub({NAME_BYTES + 1}, {2 * NAME_BYTES}) == string.rep('\\0', {NAME_BYTES})
    local size = is_piece and #chain or {NAME_BYTES + BLOCK_BYTES}
    for at = {NAME_BYTES + 1}, #chain, size do
      local stored = redis.call('HGET', blocks, name)
      if stored then
        count(blocks, name, stored, 1)
        break
      end
      stored = struct.pack('>I4', 1) .. chain:sub(at, at + size - 1)
      redis.call('HSET', blocks, name, stored)
      name = parent_of(stored)
    end
  end
  redis.call('ZADD', sharers, entry:match('%d+'), entry .. ' ' .. table.concat(tips))
end
"""

# KEYS: blocks. ARGV: tips. Returns names and blocks in turn, each once.
_READ = f"""#!lua flags=no-writes
{_COUNTING}
local found, seen = {{}}, {{}}
for _, name in ipairs(ARGV) do
  while not seen[name] do
    seen[name] = true
    local stored = redis.call('HGET', KEYS[1], name)
    if not stored then break end
    found[#found + 1] = name
    found[#found + 1] = stored:sub({_COUNT_BYTES + 1})
    name = parent_of(stored)
  end
end
return found
"""

# KEYS: blocks, sharers, records. ARGV: the first time and the last. Returns where to go on, or nothing.
_RELEASE = f"""#!lua flags=allow-oom
{_COUNTING}
local from, work = ARGV[1], {_WORK_PER_STEP}
local function release(name)
  local stored = redis.call('HGET', KEYS[1], name)
  if stored then work = work - math.floor(#stored / {_BYTES_PER_WORK}) end
  while stored and count(KEYS[1], name, stored, -1) == 0 do
    name = parent_of(stored)
    stored = redis.call('HGET', KEYS[1], name)
    work = work - 1
  end
end
while work > 0 do
  local time = redis.call('ZRANGEBYSCORE', KEYS[2], from, ARGV[2], 'WITHSCORES', 'LIMIT', 0, 1)[2]
  if not time then return false end
  for _, sharer in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], time, time)) do
    local entry, tips = sharer:match('^(%S+) (.*)$')
    work = work - 1
    local logged = redis.call('XRANGE', KEYS[3], entry, entry)[1]
    if logged then
      work = work - #logged[2][2] / {_BYTES_PER_WORK}
    else
      redis.call('ZREM', KEYS[2], sharer)
      for at = 1, #tips, {NAME_BYTES} do release(tips:sub(at, at + {NAME_BYTES - 1})) end
    end
  end
  from = '(' .. time
end
return from
"""


def block_keys(keys: Keys) -> tuple[str, str]:
    """A hash of the blocks by name, and a sorted set of the entries that hold any, each with its tips."""
    return keys.conversation("blocks"), keys.conversation("sharers")


def chain_arguments(own: Split) -> list[bytes]:
    """For each chain: its tip, and then its blocks from the last to the first."""
    return [
        tip + b"".join(own.blocks[name] for name in ancestry(tip, own.blocks)) for tip in tips(own.record)
    ]


def whole_records(client: Redis, keys: Keys, records: Iterable[Record]) -> list[Record]:
    """The one way from records of the stream to their prompts, conversations and transcripts.

    One that has left the log since it was read may be left out, as is one whose blocks are damaged.
    """
    records = list(records)
    blocks = read_blocks(client, keys, records)
    whole = []
    for record in records:
        try:
            whole.append(joined(record, blocks))
        except BrokenChain as error:
            logger.warning("%s is left out: %s", record.id, error)
    return whole


def whole_pages(client: Redis, keys: Keys, records: Iterable[Record]) -> Iterator[list[Record]]:
    """A few at a time. A page of the stream is sized by its entries, and whole records can be far larger."""
    page = []
    sharers = 0
    for record in records:
        page.append(record)
        sharers += record.HasField("shared")
        if sharers == _SHARERS_PER_PAGE:
            yield whole_records(client, keys, page)
            page = []
            sharers = 0
    if page:
        yield whole_records(client, keys, page)


def read_blocks(client: Redis, keys: Keys, records: Iterable[Record]) -> Blocks:
    stored, _ = block_keys(keys)
    blocks: dict[bytes, bytes] = {}
    wanted = []
    for record in records:
        if not record.shared.pieces:
            wanted += tips(record)
        elif names := [name for name in record.shared.pieces if name not in blocks]:
            pieces = zip(names, client.hmget(stored, names), strict=True)
            blocks |= {name: block[_COUNT_BYTES:] for name, block in pieces if block}
    # From the end, since the blocks of a later turn include those of the earlier ones.
    while wanted:
        unknown = [tip for tip in wanted[-_TIPS_PER_READ:] if tip not in blocks]
        del wanted[-_TIPS_PER_READ:]
        found = client.eval(_READ, 1, stored, *unknown) if unknown else []
        blocks.update(zip(found[::2], found[1::2], strict=True))
    return blocks


def release_blocks(client: Redis, keys: Keys, first_ms: int = 0, last_ms: int | None = None) -> None:
    """Of the records that were logged in this span and have left the stream. Anyone may, at any time."""
    touched = (*block_keys(keys), keys.records)
    start: Argument | None = first_ms
    while start is not None:
        start = client.eval(_RELEASE, len(touched), *touched, start, "+inf" if last_ms is None else last_ms)


def blocks_bytes(client: Redis, keys: Keys) -> int:
    stored, _ = block_keys(keys)
    pipeline = client.pipeline(transaction=False).execute_command("HLEN", stored)
    count, drawn = pipeline.execute_command("HRANDFIELD", stored, _BLOCKS_MEASURED, "WITHVALUES").execute()
    sizes = [len(block) for block in drawn[1::2]]
    return int(count) * sum(sizes) // max(1, len(sizes))
