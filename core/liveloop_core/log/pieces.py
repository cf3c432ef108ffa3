"""The parts of steps that are too large for a row, or vary in size: a picture's planes, and candidates.

A row names its pieces by their digests, in its column `pieces`. So rows keep one size, and a frame that
several rows hold is stored once.
"""

import hashlib
from collections.abc import Iterable
from math import prod

from liveloop_proto.v1.record_pb2 import ControlInput, Piece, Record

PIECES = "pieces"
NAME_BYTES = 16


def name_of(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=NAME_BYTES).digest()


def has_pieces(record: Record) -> bool:
    return bool(record.control.pieces)


def named_by(described: ControlInput, rows: bytes) -> list[bytes]:
    """Each name once, in order. A row that was deleted names none."""
    size = 0
    start = end = 0
    for column in described.columns:
        width = int(column.dtype[2:]) * prod(column.shape)
        if column.name == PIECES:
            start = size
            end = size + width
        size += width
    if start == end:
        return []
    places = (row + at for row in range(0, len(rows), size) for at in range(start, end, NAME_BYTES))
    names = dict.fromkeys(rows[at : at + NAME_BYTES] for at in places)
    names.pop(bytes(NAME_BYTES), None)
    return list(names)


def needed(pieces: Iterable[Piece], described: ControlInput, rows: bytes) -> list[Piece]:
    """Those of the pieces that these rows name."""
    names = set(named_by(described, rows))
    return [piece for piece in pieces if piece.name in names]
