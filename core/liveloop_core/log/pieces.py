"""The parts of steps that are too large for a row, or vary in size: a picture's planes, and candidates.

A row names its pieces by their digests, in its column `pieces`. So rows keep one size, and a frame that
several rows hold is stored once.
"""

from collections.abc import Iterable
from math import prod

from liveloop_core.log import chains
from liveloop_core.log.chains import NAME_BYTES, NO_PARENT
from liveloop_proto.v1.record_pb2 import ControlInput, Piece

PIECES = "pieces"
OFFER_PIECES = 2  # the last of a row with candidates


def name_of(data: bytes) -> bytes:
    """That of the block which holds it where records share it."""
    return chains.name_of(NO_PARENT + data)


def named_by(described: ControlInput, rows: bytes) -> list[bytes]:
    """In order, and with repeats. A row that was deleted names none."""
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
    names = (rows[at : at + NAME_BYTES] for at in places)
    return [name for name in names if name != NO_PARENT]


def needed(pieces: Iterable[Piece], described: ControlInput, rows: bytes) -> list[Piece]:
    """Those of the pieces that these rows name."""
    names = set(named_by(described, rows))
    return [piece for piece in pieces if piece.name in names]


def planes_of(packed: ControlInput, row: bytes) -> list[bytes]:
    """Of the pictures of one of its rows."""
    names = named_by(packed, row)
    if all(column.name != "candidates" for column in packed.columns):
        del names[-OFFER_PIECES:]
    if not names:  # a record of many rows has thousands of pieces
        return []
    wanted = set(names)
    known = {piece.name: piece.data for piece in packed.pieces if piece.name in wanted}
    return [known[name] for name in names if name in known]
