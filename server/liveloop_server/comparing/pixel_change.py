"""How much a logged picture or video has changed: both versions make it again, from its own seed."""

import asyncio
import threading

import numpy as np

from liveloop_core.log.ids import InferenceId
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.admin import Json
from liveloop_server.comparing.media import fields_of, had_references, request_for
from liveloop_server.media.making import Order, paint
from liveloop_server.media.policy import MediaPolicy

_SHOWN_CHARACTERS = 300


class PixelChange:
    name = "pixels"
    most = 6
    seconds = 60.0

    def __init__(self, policy: MediaPolicy) -> None:
        self._policy = policy

    def subject(self, record: Record) -> object | None:
        """The image that a request starts from is not kept."""
        if next(iter(self._policy.samplers.values())).abilities.needs_image or had_references(record):
            return None
        fields = fields_of(self._policy, record)
        subject: object = fields["prompt"] or fields["seed"]
        return subject

    async def of(self, record: Record, versions: tuple[int, int]) -> Json:
        request = request_for(self._policy, fields_of(self._policy, record))
        unlogged = InferenceId(self._policy.name, captured=False)
        is_over = threading.Event()
        async with self._policy.making_each(request, versions, unlogged, exploring=()) as (first, second):
            try:
                change = await asyncio.to_thread(_distance, first.order, second.order, is_over)
            finally:
                is_over.set()
        return {"prompt": request.prompt[:_SHOWN_CHARACTERS], "answer": None, "change": change, "gain": None}


def _distance(first: Order, second: Order, is_over: threading.Event) -> float:
    """The mean absolute difference of their pixels, from 0 to 1."""
    gaps = paint(first, is_over).astype(np.int16) - paint(second, is_over)
    return float(np.abs(gaps).mean()) / 255
