"""Cutting what a chat repeats of its conversation into blocks, and making the record whole again. No I/O.

As in a prefix cache, a block is named by a digest of itself and all before it. So turns that begin alike name
the same blocks, whether or not they were linked, and the name of the last block vouches for all the bytes.

A large piece of a step, such as a frame's plane, is a chain of one block, which has any size and no parent.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from google.protobuf.wrappers_pb2 import BytesValue

from liveloop_proto.v1.record_pb2 import Chain, LanguageInput, Piece, Record

NAME_BYTES = 16
BLOCK_BYTES = 480  # with its parent's name and a count, it just fits one of Redis's 512-byte allocations
NO_PARENT = bytes(NAME_BYTES)

_LEAST_PIECE = 256  # bytes. A smaller one stays in its record

Blocks = Mapping[bytes, bytes]  # by name: its parent's name, and then its bytes


class BrokenChain(ValueError):
    """A block is missing or damaged."""


class Split(NamedTuple):
    record: Record  # a copy with `shared`, or the very record if it has nothing to share
    blocks: dict[bytes, bytes]


def split(record: Record) -> Split:
    """Only later turns, extra samples and an episode's steps repeat another record."""
    if record.control.pieces and (record.control.episode_ids or record.context.episode_id):
        return _split_steps(record)
    if not (record.turn.follows or record.assignment.arm == "extra") or record.HasField("shared"):
        return Split(record, {})
    try:
        parts = _parts(record)
    except zlib.error:  # a damaged item must not stop a spool
        return Split(record, {})
    blocks: dict[bytes, bytes] = {}
    chains = {part: _cut(data, _root(record, part), blocks) for part, data in parts.items() if data}
    if not blocks:
        return Split(record, {})
    rest = Record()
    rest.CopyFrom(record)
    for part, chain in chains.items():
        getattr(rest.shared, part).CopyFrom(chain)
    rest.language.ClearField("prompt_token_ids")
    rest.language.ClearField("conversation")
    rest.ClearField("transcript")
    return Split(rest, blocks)


def joined(record: Record, blocks: Blocks) -> Record:
    """As it was before `split`. Raises BrokenChain."""
    if not record.HasField("shared"):
        return record
    if record.shared.pieces:
        return _joined_steps(record, blocks)
    parts = {
        field.name: _read(chain, _root(record, field.name), blocks)
        for field, chain in record.shared.ListFields()
    }
    whole = Record()
    whole.CopyFrom(record)
    whole.ClearField("shared")
    # Packed numbers and bytes look the same on the wire, and both of these fields are number 1.
    whole.language.MergeFromString(BytesValue(value=parts.get("prompt")).SerializeToString())
    if "conversation" in parts:
        whole.language.conversation = zlib.compress(parts["conversation"], 1)
    whole.transcript = parts.get("transcript", b"").decode()
    return whole


def tips(record: Record) -> list[bytes]:
    shared = record.shared
    return shared.pieces[:] or [chain.tip for _, chain in shared.ListFields() if chain.tip]


def ancestry(tip: bytes, blocks: Blocks) -> Iterator[bytes]:
    """The names from a tip back to the first block, or to the first gap."""
    name = tip
    for _ in range(len(blocks)):  # damage could make a circle
        if name not in blocks:
            return
        yield name
        name = blocks[name][:NAME_BYTES]


def name_of(block: bytes) -> bytes:
    return hashlib.blake2b(block, digest_size=NAME_BYTES).digest()


def _split_steps(record: Record) -> Split:
    pieces = record.control.pieces
    blocks = {own.name: NO_PARENT + own.data for own in pieces if len(own.data) >= _LEAST_PIECE}
    if not blocks or record.HasField("shared"):
        return Split(record, {})
    rest = Record()
    rest.CopyFrom(record)
    rest.shared.pieces.extend(blocks)
    rest.control.ClearField("pieces")
    rest.control.pieces.extend(own for own in pieces if own.name not in blocks)
    return Split(rest, blocks)


def _joined_steps(record: Record, blocks: Blocks) -> Record:
    whole = Record()
    whole.CopyFrom(record)
    whole.ClearField("shared")
    for name in record.shared.pieces:
        block = blocks.get(name, b"")
        if name_of(block) != name:
            raise BrokenChain("a picture or the candidates of one of its steps are missing or damaged")
        whole.control.pieces.append(Piece(name=name, data=block[NAME_BYTES:]))
    return whole


def _parts(record: Record) -> dict[str, bytes]:
    request = record.language
    packed = LanguageInput(prompt_token_ids=request.prompt_token_ids).SerializeToString()
    return {
        "prompt": BytesValue.FromString(packed).value,
        "conversation": zlib.decompress(request.conversation) if request.conversation else b"",
        "transcript": record.transcript.encode(),
    }


def _root(record: Record, part: str) -> bytes:
    """What the first block names as its parent. With the user in it, two users never share a block."""
    return name_of(json.dumps([part, record.context.user, record.context.user_alias]).encode())


def _cut(data: bytes, root: bytes, blocks: dict[bytes, bytes]) -> Chain:
    end = len(data) - len(data) % BLOCK_BYTES
    name = root
    for start in range(0, end, BLOCK_BYTES):
        block = name + data[start : start + BLOCK_BYTES]
        name = name_of(block)
        blocks[name] = block
    return Chain(tip=name if end else b"", rest=data[end:])


def _read(chain: Chain, root: bytes, blocks: Blocks) -> bytes:
    pieces = [chain.rest]
    name = chain.tip or root
    while name != root:
        block = blocks.get(name, b"")
        if name_of(block) != name:
            raise BrokenChain("a block of its conversation is missing or damaged")
        pieces.append(block[NAME_BYTES:])
        name = block[:NAME_BYTES]
    return b"".join(reversed(pieces))
