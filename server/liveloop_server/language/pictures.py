"""A policy's way with the pictures of its requests: fetching, decoding, and keeping them for the trainer."""

import asyncio
import io
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from typing import NamedTuple

from PIL import Image

from liveloop_core.config import LanguageConfig
from liveloop_core.errors import InvalidRequest, Overloaded
from liveloop_core.log.retention import Awaited
from liveloop_core.privacy.pictures import picture_suffix, pictures_folder
from liveloop_core.redis.connection import Redis
from liveloop_core.versions.expiring import ExpiringFiles
from liveloop_core.versions.store import Store
from liveloop_policies.diffusion.media import decode_upload
from liveloop_policies.language.sight import Seen, Sight
from liveloop_policies.language.stored_pictures import read_pictures
from liveloop_policies.language.vision import Pictures
from liveloop_proto.v1.record_pb2 import Context, LanguageInput
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_server.language.picture_urls import Hosts, PictureUrl, read_data_url

logger = logging.getLogger(__name__)

FORMATS = ("PNG", "JPEG", "WebP", "GIF")
MAX_SIDE = 2048  # a larger picture is scaled down to it
LOW_DETAIL_SIDE = 512
# Of one request.
MAX_PICTURES = 16
MAX_PIXELS = 20_000_000  # once they are scaled down
MAX_FETCHED_BYTES = 20 << 20
FETCH_SECONDS = 10.0
# Of one policy.
MAX_HELD_BYTES = 2 << 30  # the tensors and files of requests that are under way
MAX_STORED_BYTES = 20 << 30  # beyond it, the oldest go
_MAX_UNWRITTEN_BYTES = 256 << 20
_FETCHERS = 16  # requests, each until it is decoded
_DECODERS = 2  # a small file can take half a gigabyte to decode
_WRITERS = 4
_WRITE_SECONDS = 2.0  # that the end of a reply waits for a slow store
_SWEEP_SECONDS = 60.0


class Taken(NamedTuple):
    seen: Seen | None
    uploads: list[bytes]  # a PNG of each, if they were asked for


class RequestPictures:
    """On the server's event loop."""

    def __init__(self, name: str, config: LanguageConfig, sight: Sight, store: Store, client: Redis) -> None:
        self._name = name
        self._sight = sight
        self._store = store
        self._hosts = Hosts(config.image_hosts)
        self._lifetime = config.capture.retention + config.rewards.window
        self._files = ExpiringFiles(
            store, pictures_folder(name), self._lifetime, MAX_STORED_BYTES, Awaited(client, name)
        )
        self._fetchers = asyncio.Semaphore(_FETCHERS)
        self._decoders = ThreadPoolExecutor(_DECODERS, f"{name}-pictures")
        self._writers = ThreadPoolExecutor(_WRITERS, f"{name}-picture-files")
        self._places = config.max_running + config.max_queue  # that are free
        self._held_bytes = 0
        self._unwritten: dict[Future[None], int] = {}  # with their bytes
        self._is_failing = False
        self._closing = threading.Event()
        if sight.has_tower:  # even if it takes no pictures now, it may have before
            threading.Thread(target=self._keep_sweeping, daemon=True).start()

    @asynccontextmanager
    async def taken(self, urls: Sequence[PictureUrl], with_files: bool) -> AsyncIterator[Taken]:
        """They count towards the policy's memory until the block ends."""
        if not urls:
            yield Taken(None, [])
            return
        self._require_acceptable(urls)
        self._places -= 1
        size = 0
        try:
            # A slow host must not hold up those that need no host.
            async with nullcontext() if all(url.is_data for url in urls) else self._fetchers:
                fetched = await self._fetch(urls)
                taken = await asyncio.wrap_future(
                    self._decoders.submit(self._read, urls, fetched, with_files)
                )
                del fetched
            assert taken.seen
            size = taken.seen.size + sum(map(len, taken.uploads))
            self._held_bytes += size
            if self._held_bytes > max(size, MAX_HELD_BYTES):
                raise self._overloaded()
            yield taken
        finally:
            self._places += 1
            self._held_bytes -= size

    def keep(
        self, uploads: Sequence[bytes], context: Context
    ) -> tuple[list[Blob], Callable[[], Awaitable[None]]]:
        """Their names, and a short wait for them to be written. A failing store costs only the training."""
        files = []
        writes = []
        for upload in uploads:
            file, write = self._files.reserve(upload, picture_suffix(context))
            files.append(file)
            self._unwritten = {own: size for own, size in self._unwritten.items() if not own.done()}
            if sum(self._unwritten.values()) > _MAX_UNWRITTEN_BYTES:
                self._note_failure("it is too slow")
                continue
            writes.append(self._writers.submit(self._write, write))
            self._unwritten[writes[-1]] = len(upload)

        async def written() -> None:
            if writes:  # a reward may follow the reply at once, and the trainer must then find them
                await asyncio.wait(map(asyncio.wrap_future, writes), timeout=_WRITE_SECONDS)

        return files, written

    async def recall(self, request: LanguageInput) -> Pictures | None:
        """Those of a record. Raises ValueError or OSError."""
        if not request.pictures:
            return None
        seen = await asyncio.to_thread(read_pictures, self._sight, self._store, request)
        return seen.within(request.prompt_token_ids)

    def close(self) -> None:
        self._closing.set()
        self._decoders.shutdown(cancel_futures=True)
        self._writers.shutdown(wait=False, cancel_futures=True)

    def _require_acceptable(self, urls: Sequence[PictureUrl]) -> None:
        """All that can be told before anything is fetched."""
        self._sight.require_able()
        if len(urls) > MAX_PICTURES:
            message = f"the request has {len(urls)} pictures, and may have {MAX_PICTURES}"
            raise InvalidRequest(message, param="messages")
        for url in urls:
            if not url.is_data:
                self._hosts.require_allowed(url)
        if self._places <= 0 or self._held_bytes >= MAX_HELD_BYTES:
            raise self._overloaded()

    def _overloaded(self) -> Overloaded:
        return Overloaded(f"{self._name} has too many pictures under way; retry soon")

    async def _fetch(self, urls: Sequence[PictureUrl]) -> dict[str, bytes]:
        fetched: dict[str, bytes] = {}
        room = MAX_FETCHED_BYTES
        deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        for url in urls:
            if url.is_data or url.url in fetched:
                continue
            try:
                async with asyncio.timeout_at(deadline):
                    fetched[url.url] = await self._hosts.fetch(url, room)
            except TimeoutError:
                raise url.refusal(f"was not fetched within the request's {FETCH_SECONDS:g} s") from None
            room -= len(fetched[url.url])
            if room < 0:
                raise url.refusal(f"brings the fetched pictures past {MAX_FETCHED_BYTES >> 20} MiB")
        return fetched

    def _read(self, urls: Sequence[PictureUrl], fetched: dict[str, bytes], with_files: bool) -> Taken:
        images = []
        for url in urls:
            image = decode_upload(read_data_url(url) if url.is_data else fetched[url.url], url.param, FORMATS)
            side = LOW_DETAIL_SIDE if url.detail == "low" else MAX_SIDE
            image.thumbnail((side, side), Image.Resampling.LANCZOS)
            images.append(image)
            if sum(own.width * own.height for own in images) > MAX_PIXELS:
                raise url.refusal(f'brings the pictures past {MAX_PIXELS} pixels: set its detail to "low"')
        return Taken(self._sight.look(images), list(map(_as_png, images)) if with_files else [])

    def _write(self, write: Callable[[], None]) -> None:
        try:
            write()
            self._is_failing = False
        except OSError as error:
            self._note_failure(str(error))

    def _note_failure(self, reason: str) -> None:
        if not self._is_failing:
            logger.warning("pictures of %s cannot be trained on, as the store fails: %s", self._name, reason)
        self._is_failing = True

    def _keep_sweeping(self) -> None:
        while True:
            try:
                self._files.sweep()
            except OSError as error:
                logger.warning("expired pictures of %s stay for now: %s", self._name, error)
            if self._closing.wait(min(_SWEEP_SECONDS, max(0.5, self._lifetime / 4))):
                return


def _as_png(image: Image.Image) -> bytes:
    """Lossless, so that the trainer has the same pixels. It has no tags, such as where a photo was taken."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3, icc_profile=None)
    return file.getvalue()
