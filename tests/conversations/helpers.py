"""The records of conversations as a server sends them to the log, for tests that need no model."""

import json
import random
import zlib
from pathlib import Path

from liveloop_core.archive.examples import Example
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.log.blocks import block_keys
from liveloop_core.log.chains import name_of
from liveloop_proto.v1.record_pb2 import Turn
from tests.core.helpers import KEYS, POLICY, record

BLOCKS, SHARERS = block_keys(KEYS)


def turns(count, seed=0, tokens=60, after=None, **context):
    """Each with a prompt, messages and a transcript that repeat the last one's. `after` is branched from."""
    chance = random.Random(seed)
    prompt = list(after.language.prompt_token_ids) if after else []
    said = json.loads(after.transcript)["messages"] if after else []
    follows = after.turn.ends[0] if after else b""
    made = []
    for _ in range(count):
        prompt += chance.choices(range(50_000), k=tokens)
        said.append(chance.randbytes(tokens).hex() + "é")
        own = record(**context)
        own.language.prompt_token_ids.extend([*prompt, 1, 2])  # an ending that the next turn rewrites
        own.transcript = json.dumps({"messages": said}, ensure_ascii=False)
        own.language.conversation = zlib.compress(own.transcript.encode(), 1)
        end = name_of(own.transcript.encode())
        own.turn.CopyFrom(Turn(follows=follows, ends=[end], remembered_ms=3_600_000))
        follows = end
        made.append(own)
    return made


def newest_words(turn):
    """Pieces of what only this turn and later ones hold. One at least lies within a block."""
    text = json.loads(turn.transcript)["messages"][-1]
    return [text[:32], text[40:72]]


def rated(records):
    return [Example(record=own, reward=1.0) for own in records]


def archived(store):
    return [row.record for row in ArchiveReader(store, POLICY).scan()]


def parquet_files(store):
    return sorted(Path(store.name, POLICY).glob("archive/*.parquet"))


def chunk_files(store):
    return sorted(Path(store.name, POLICY).glob("archive-chunks/*/*"))


def stored_bytes(store):
    return sum(path.stat().st_size for path in parquet_files(store) + chunk_files(store))
