"""The later turns of a long conversation share their blocks, so that it is stored about once.

A chain is cut into runs of a fixed number of blocks. Full runs are chunks, which files share, and the tail
stays in the row's own file. Whenever a file is written it gets what its rows need, and nothing else. So a row
cannot lose a block, and a row that goes takes with it all that only it had.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from liveloop_core.archive.chunks import BLOCKS_PER_CHUNK, Run
from liveloop_core.archive.columns import Table
from liveloop_core.archive.contents import Content, ContentOf
from liveloop_core.archive.examples import Example
from liveloop_core.log.chains import Blocks, BrokenChain, ancestry, joined, name_of, split

logger = logging.getLogger(__name__)

BLOCKS = pa.field("blocks", pa.list_(pa.binary()))  # a column, whose first row holds all that are in the file
MAX_WHOLE_TOKENS = 2048  # up to here a prompt stays in the columns for people, and zstd finds what repeats

_END_CHARACTERS = 1000


class StoredRow(NamedTuple):
    example: Example
    blocks: Blocks


def stored_row(row: Example, content_of: ContentOf) -> StoredRow:
    """One that shares has only the end of its prompt as its `prompt`."""
    record, blocks = split(row.record)
    if record.shared.pieces:  # neighbouring segments have a row in common, and the frames stacked in it
        return StoredRow(replace(row, record=record), blocks)
    content = content_of(row.record, row.choice) if blocks else Content()
    if len(content.prompt_token_ids or ()) <= MAX_WHOLE_TOKENS:
        return StoredRow(row, {})
    return StoredRow(replace(row, record=record, prompt=(content.prompt or "")[-_END_CHARACTERS:]), blocks)


def whole_examples(examples: Iterable[Example], blocks: Blocks) -> Iterator[Example]:
    for example in examples:
        try:
            yield replace(example, record=joined(example.record, blocks))
        except BrokenChain as error:
            logger.error("row %d of the archive is lost: %s", example.sequence, error)


def blocks_in(table: Table) -> dict[bytes, bytes]:
    return {name_of(block): block for cell in table[BLOCKS.name].drop_null().to_pylist() for block in cell}


def runs_and_tails(table: Table, blocks: Blocks) -> tuple[list[Run], dict[bytes, bytes]]:
    """Of the chains that its rows name. A conversation's blocks stay in order, and so compress well."""
    tips = [tip for cell in table["tips"].drop_null().to_pylist() for tip in cell if tip in blocks]
    depths: dict[bytes, int] = {}  # from 1
    for tip in tips:
        new = []
        depth = 0
        for name in ancestry(tip, blocks):
            if name in depths:
                depth = depths[name]
                break
            new.append(name)
        depths.update((name, own) for own, name in enumerate(reversed(new), depth + 1))

    def ending_in(last: bytes, count: int) -> Run:
        return {name: blocks[name] for name in reversed(list(islice(ancestry(last, blocks), count)))}

    ends = [name for name, depth in depths.items() if depth % BLOCKS_PER_CHUNK == 0]
    tails: dict[bytes, bytes] = {}
    for tip in tips:
        tails |= ending_in(tip, depths[tip] % BLOCKS_PER_CHUNK)
    return [ending_in(end, BLOCKS_PER_CHUNK) for end in ends], tails


def with_blocks(table: Table, blocks: Blocks) -> Table:
    cells: list[list[bytes] | None] = [None] * len(table)
    if blocks:
        cells[0] = list(blocks.values())
    return table.append_column(BLOCKS, pa.array(cells, BLOCKS.type))
