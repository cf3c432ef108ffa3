"""What a record shows a reader. Only the families can tell, so the archive is given a function for it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from liveloop_proto.v1.record_pb2 import Record


class Content(NamedTuple):
    """Each is a column. None where it does not apply."""

    prompt: str | None = None
    answer: str | None = None
    options: Sequence[str] | None = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    media: str | None = None
    observations: Any = None  # flat arrays of numbers, step after step
    actions: Any = None


ContentOf = Callable[[Record, int], Content]  # of one choice
