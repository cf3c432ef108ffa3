"""Video jobs. The replica that runs one copies its state to Redis, so that any other can answer for it."""

import asyncio
import logging
import time
from collections import OrderedDict
from contextlib import AsyncExitStack, suppress
from typing import Any

from google.protobuf.json_format import MessageToDict

from liveloop_core.errors import BadVersion, Conflict, InvalidRequest, NotFound, Unavailable
from liveloop_core.formats import FORMAT
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.jobs import SharedJobs
from liveloop_core.redis.errors import RedisError
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_server.media.making import Making
from liveloop_server.media.policy import MediaPolicy
from liveloop_server.media.requests import VideoRequest
from liveloop_server.rest.errors import explain
from liveloop_server.service import Service

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_REMEMBERED = 1024  # jobs that have ended, for while Redis is down
_SHARE_SECONDS = 0.5
_SILENT_SECONDS = 15  # after which a job's replica is taken for dead
_UNDER_WAY = ("queued", "in_progress")
_PRIVATE = ("format", "files", "seen_at")


class _Job:
    def __init__(self, policy: MediaPolicy, work: Making) -> None:
        self.policy = policy
        self.work = work
        self.id = str(work.order.id)
        self.ending: Json = {}
        self.has_ended = asyncio.Event()

    def end(self, status: str, **fields: Any) -> None:
        if not self.ending:
            self.ending = {"status": status, **fields}
            self.work.is_delivered = status == "completed"
            self.has_ended.set()

    def state(self) -> Json:
        order = self.work.order
        plan = self.work.order.stages[-1].plan
        return {
            "id": self.id,
            "object": "video",
            "model": self.policy.name,
            "policy_version": order.version,
            **self.policy.stage_versions(order),
            "status": "in_progress" if self.work.has_begun else "queued",
            "progress": min(99, int(100 * self.work.progress)),
            "created_at": order.id.created_ms // 1000,
            "completed_at": None,
            "expires_at": None,
            "size": plan.size and "{}x{}".format(*plan.size),
            "frames": plan.frames,
            "seconds": f"{plan.frames / (order.fps or 1):g}",
            "n": order.id.choices,
            "error": None,
            "format": FORMAT,
            "seen_at": time.time(),
        } | self.ending


class VideoJobs:
    """Used only on the event loop."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._running: dict[str, tuple[_Job, asyncio.Task[None]]] = {}
        self._ended: OrderedDict[str, Json] = OrderedDict()
        self._unshared: set[str] = set()  # of those, the ones whose end Redis has not taken
        self._catching_up: asyncio.Task[None] | None = None

    async def start(self, request: VideoRequest) -> Json:
        policy, version = self._service.resolve_media(request.model)
        stack = AsyncExitStack()
        job = _Job(policy, await stack.enter_async_context(policy.making(request, version)))
        is_shared = asyncio.Event()
        self._running[job.id] = job, asyncio.create_task(self._run(job, stack, is_shared))
        state = job.state()
        await is_shared.wait()
        return _public(state)

    async def get(self, video_id: str) -> Json:
        return _public(await self._state(video_id))

    async def cancel(self, video_id: str) -> Json:
        """A job that has ended stays as it is."""
        if video_id in self._running:
            job, task = self._running[video_id]
            job.end("cancelled")
            await asyncio.wait([task])
        elif (await self._state(video_id))["status"] in _UNDER_WAY:
            await asyncio.to_thread(self._shared_jobs(video_id).ask_to_cancel, video_id)
            while (await self._state(video_id))["status"] in _UNDER_WAY:
                await asyncio.sleep(_SHARE_SECONDS / 4)
        return await self.get(video_id)

    async def content(self, video_id: str, index: int) -> bytes:
        state = await self._state(video_id)
        if not 0 <= index < state["n"]:
            raise InvalidRequest(f"this job has no choice {index}: n was {state['n']}", param="index")
        if state["status"] != "completed":
            raise Conflict(f"there is no video, as the job is {state['status']}", code="not_completed")
        file = state["files"][index]
        blob = Blob(path=file["path"], sha256=file["sha256"], size=int(file["size"]))
        policy = self._policy_of(video_id)
        try:
            content = await asyncio.to_thread(policy.registry.store.get, blob)
        except BadVersion:
            message = "the video has expired, or has made room for others: see capture.disk_gib"
            raise NotFound(message, code="video_expired") from None
        except OSError as error:
            raise Unavailable(f"the store fails: {error}") from None
        policy.note_fetched(video_id, index)
        return content

    async def drain(self, seconds: float) -> None:
        """Wait for the jobs under way, and fail those that take longer."""
        tasks = [task for _, task in self._running.values()]
        if tasks:
            await asyncio.wait(tasks, timeout=seconds)
        while self._running:
            job, task = next(iter(self._running.values()))
            job.end(
                "failed", error={"code": "unavailable", "message": "its replica shut down; send it again"}
            )
            await asyncio.wait([task])

    async def _run(self, job: _Job, stack: AsyncExitStack, is_shared: asyncio.Event) -> None:
        try:
            async with stack:
                made = asyncio.create_task(job.policy.run(job.work))
                made.add_done_callback(lambda _: _conclude(job, made))
                while not job.ending:
                    if await self._share(job.state()):
                        job.end("cancelled")
                    is_shared.set()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(job.has_ended.wait(), _SHARE_SECONDS)
                made.cancel()
            job.policy.note_unread([job.id])  # until it is downloaded
            self._ended[job.id] = job.state()
            if len(self._ended) > _REMEMBERED:
                self._unshared.discard(self._ended.popitem(last=False)[0])
            if await self._share(self._ended[job.id]) is None:
                self._unshared.add(job.id)
                self._catching_up = self._catching_up or asyncio.create_task(self._catch_up())
        finally:
            is_shared.set()
            del self._running[job.id]

    async def _share(self, state: Json) -> bool | None:
        """Says whether another replica was asked to cancel the job. None: Redis did not take the state."""
        video_id = state["id"]
        lifetime = max(self._policy_of(video_id).lifetime, 2 * _SILENT_SECONDS)
        with suppress(RedisError):
            if not self._service.outbox.trouble():
                return await asyncio.to_thread(self._shared_jobs(video_id).share, video_id, state, lifetime)
        return None

    async def _catch_up(self) -> None:
        """Else the other replicas would take a job that ended during an outage for failed, or unknown."""
        while self._unshared:
            video_id = next(iter(self._unshared))
            if video_id in self._ended and await self._share(self._ended[video_id]) is None:
                await asyncio.sleep(_SHARE_SECONDS)
            else:
                self._unshared.discard(video_id)
        self._catching_up = None

    async def _state(self, video_id: str) -> Json:
        if video_id in self._ended:
            return self._ended[video_id]
        if video_id in self._running:
            job = self._running[video_id][0]
            # Its end shows once it is logged, so that a reward or a look-up that follows finds the record.
            return job.state() | ({"status": "in_progress"} if job.ending else {})
        state = await asyncio.to_thread(self._shared_jobs(video_id).state, video_id)
        if state is None:
            raise _unknown()
        if state["status"] in _UNDER_WAY and time.time() - state["seen_at"] > _SILENT_SECONDS:
            error = {"code": "unavailable", "message": "its replica no longer answers; send it again"}
            return state | {"status": "failed", "error": error}
        return state

    def _shared_jobs(self, video_id: str) -> SharedJobs:
        policy = self._policy_of(video_id)
        return SharedJobs(policy.client, policy.name)

    def _policy_of(self, video_id: str) -> MediaPolicy:
        parsed = InferenceId.parse(video_id)
        policy = self._service.policies.get(parsed.policy if parsed else "")
        if not isinstance(policy, MediaPolicy):
            raise _unknown()
        return policy


def _conclude(job: _Job, made: asyncio.Future[list[bytes]]) -> None:
    if made.cancelled():
        job.end("cancelled")
    elif not isinstance(error := made.exception(), Exception):
        now = int(time.time())
        files = list(map(MessageToDict, job.work.blobs))
        expires_at = now + int(job.policy.lifetime)
        job.end("completed", progress=100, completed_at=now, expires_at=expires_at, files=files)
    elif not job.ending:
        logger.error("the video %s failed", job.id, exc_info=error)
        cause = explain(Unavailable(f"the store fails: {error}") if isinstance(error, OSError) else error)[1]
        job.end("failed", error={name: cause["error"][name] for name in ("code", "message")})


def _public(state: Json) -> Json:
    return {name: value for name, value in state.items() if name not in _PRIVATE}


def _unknown() -> NotFound:
    return NotFound("no such video: it was never asked for, or has expired", param="id")
