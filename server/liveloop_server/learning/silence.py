"""Where a file's ratings have only one side, its unrated rows are the other, as in traffic."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from liveloop_core.errors import InvalidRequest
from liveloop_core.imports.tables import Cells
from liveloop_core.log import sides
from liveloop_core.log.ids import number_of
from liveloop_proto.v1.ledger_pb2 import Rating
from liveloop_server.learning.formats import Format, Taught


def silent_rows(
    kind: Format, ratings: Sequence[float], unrated: dict[str, Cells]
) -> Iterator[tuple[str, Taught]]:
    """Some of the unrated rows, with their places. None unless the ratings are one-sided."""
    reward = sides.silence_reward([Rating(value=rating) for rating in ratings])
    column = kind.reward_column
    if reward is None or column is None or not sides.is_often_silent(len(ratings), len(unrated)):
        return

    def usable() -> Iterator[tuple[str, Taught]]:
        # By what they hold, so that the file's order does not decide which are taken.
        for place in sorted(unrated, key=lambda place: number_of(repr(unrated[place]))):
            with suppress(ValueError, InvalidRequest):  # a row with no feedback does not spoil the file
                yield from ((place, taught) for taught in kind.read(unrated[place] | {column: reward}))

    for place, taught in islice(usable(), sides.SILENT_PER_RATED * len(ratings)):
        yield place, Taught([replace(own, is_silent=True, is_rated=False) for own in taught.examples])
