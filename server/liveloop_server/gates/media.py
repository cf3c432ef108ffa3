"""A diffusion policy's or a workflow's answer to a row."""

import asyncio
import base64
import threading
from concurrent.futures import ThreadPoolExecutor

from liveloop_core.datasets import Prompt
from liveloop_core.graders.grading import Json
from liveloop_policies.diffusion.media import MP4, PNG, encode_mp4, encode_png
from liveloop_server.media.making import Order, paint
from liveloop_server.media.policy import MediaPolicy
from liveloop_server.media.requests import ImageRequest, VideoRequest


class Painter:
    """It takes none of the requests' workers, and no room in the store from their videos."""

    def __init__(self, policy: MediaPolicy) -> None:
        self._policy, self._worker = policy, ThreadPoolExecutor(1, f"{policy.name}-evaluation")

    async def answer(self, row: Prompt, seed: int, version: int) -> Json:
        policy, is_over = self._policy, threading.Event()
        fields = {"model": policy.name, "prompt": row.content, "seed": seed, "metadata": {"capture": False}}
        request = (VideoRequest if policy.fps else ImageRequest).check(row.options | fields)
        async with policy.making(request, version) as making:
            try:
                media = await asyncio.wrap_future(self._worker.submit(_paint, making.order, is_over))
            finally:
                is_over.set()
        made = {"media": media, "media_type": MP4 if policy.fps else PNG, "finish_reason": "stop"}
        return {"id": str(making.order.id), "prompt": request.prompt} | made


def _paint(order: Order, is_over: threading.Event) -> str:
    """The file, in base64."""
    frames = paint(order, is_over)
    return base64.b64encode(encode_mp4(frames, order.fps) if order.fps else encode_png(frames)).decode()
