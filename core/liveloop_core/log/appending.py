"""The one atomic write that logs a record, links it to its conversation and keeps its blocks."""

from liveloop_core.formats import encode
from liveloop_core.log.blocks import KEEP_BLOCKS, block_keys, chain_arguments
from liveloop_core.log.chains import split
from liveloop_core.log.links import LINK, turn_argument
from liveloop_core.log.steps import count_inferences
from liveloop_core.redis.commands import Argument, Pipeline
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_proto.v1.record_pb2 import Record, RecordBatch

# KEYS: records, counts, inference, blocks, sharers. ARGV: batch, choices, their lengths, turn, chains.
_APPEND = f"""#!lua
{LINK}
{KEEP_BLOCKS}
if redis.call('HEXISTS', KEYS[3], 'entry') == 1 then return 0 end
local entry = redis.call('XADD', KEYS[1], '*', 'batch', ARGV[1])
redis.call('HSET', KEYS[3], 'entry', entry)
if ARGV[3] ~= '' then redis.call('HSET', KEYS[3], 'characters', ARGV[3]) end
keep_blocks(KEYS[4], KEYS[5], entry, 5)
redis.call('HINCRBY', KEYS[2], 'logged', ARGV[2])
link(KEYS[3], KEYS[2], ARGV[4])
return 1
"""


class RecordAppender:
    def __init__(self, client: Redis) -> None:
        self._script = client.register_script(_APPEND)

    def __call__(self, keys: Keys, record: Record, pipeline: Pipeline) -> None:
        """Adds one command, whose reply is a number. A record that is in the log already changes nothing."""
        own = split(record)
        touched = [keys.records, keys.counts, keys.inference(record.id), *block_keys(keys)]
        lengths = [output.characters for output in record.outputs]
        arguments: list[Argument] = [
            encode(RecordBatch(records=[own.record]), is_sharing=bool(own.blocks)),
            count_inferences(record),
            " ".join(map(str, lengths)) if any(lengths) else "",
            turn_argument(keys, record),
            *chain_arguments(own),
        ]
        self._script(touched, arguments, pipeline)
