"""A diffusion policy as a replica serves it. A request's path: plan, version, stages, log, extra samples."""

import asyncio
import json
import logging
import math
import secrets
import threading
import zlib
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace

from liveloop_core.config import AnyPolicy, DiffusionConfig, WorkflowConfig
from liveloop_core.errors import InvalidRequest, Overloaded, Unavailable
from liveloop_core.gates.canary.arms import FIXED, Arm
from liveloop_core.graders.grading import write_transcript
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.retention import Awaited
from liveloop_core.versions.expiring import ExpiringFiles
from liveloop_policies import watchdog
from liveloop_policies.diffusion.abilities import Abilities, Plan, Size, Wish
from liveloop_policies.diffusion.sampler import DiffusionSampler
from liveloop_policies.diffusion.uploads import MAX_ELONGATION, Uploads, is_too_long, nearest_size, size_like
from liveloop_policies.interfaces import VersionHost
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Context
from liveloop_server.exploration import explores
from liveloop_server.media.making import Cancelled, Making, Order, Stage, digest
from liveloop_server.media.requests import EditRequest, MediaRequest, VideoRequest
from liveloop_server.media.uploads import read_uploads, require_taken
from liveloop_server.naming import naming
from liveloop_server.policy import Policy, Surroundings
from liveloop_server.tracing import note_answer

logger = logging.getLogger(__name__)

REFERENCES = "references"  # in a record's settings: how many pictures came, where they are optional
MAX_UNFILLED = 4  # groups whose extra samples are being made, or are to be
_DECODERS = 2  # a small file can take half a gigabyte to decode
_SWEEP_SECONDS = 60.0


class MediaPolicy(Policy):
    """A chain of models. Alone, a diffusion policy is a chain of one."""

    config: DiffusionConfig | WorkflowConfig
    samplers: dict[str, DiffusionSampler]  # in order

    def __init__(self, name: str, config: AnyPolicy, sampler: VersionHost, around: Surroundings) -> None:
        super().__init__(name, config, sampler, around)
        own = self.config
        self.lifetime = own.capture.retention + own.rewards.window
        quota = int(own.capture.disk_gib * 2**30)
        is_awaited = Awaited(self.client, name)
        self._samples = ExpiringFiles(around.store, f"{name}/samples", self.lifetime, quota, is_awaited)
        self._videos = ExpiringFiles(around.store, f"{name}/videos", self.lifetime, quota)
        self._workers = ThreadPoolExecutor(own.max_running, name)
        self._extras_worker = ThreadPoolExecutor(1, f"{name}-extras")
        self._decoders = ThreadPoolExecutor(_DECODERS, f"{name}-uploads")
        self._unfilled: set[Making] = set()
        self._under_way, self._closing = 0, threading.Event()
        threading.Thread(target=self._keep_sweeping, daemon=True).start()

    @property
    def fps(self) -> int | None:
        """None unless it makes videos."""
        return next(reversed(self.samplers.values())).abilities.fps

    def weights_of(self, version: int) -> Mapping[str, Weights]:
        """Each stage's, in a version that is in use."""
        raise NotImplementedError

    def stage_versions(self, order: Order) -> dict[str, dict[str, int]]:
        """What a workflow's reply adds."""
        versions = {stage.name: stage.weights.version for stage in order.stages}
        return {"stage_versions": versions} if self.stages else {}

    @asynccontextmanager
    async def making(self, request: MediaRequest, fixed_version: int | None) -> AsyncIterator[Making]:
        """However the block ends, the work stops and is logged: with its steps if it `is_delivered`."""
        plans, metadata = self._plan(request), request.metadata
        is_captured = metadata.is_captured(self.name, self.config)
        frozen = self.config.frozen if isinstance(self.config, WorkflowConfig) else []
        is_sampled = is_captured and explores(self.name, metadata.episode_id, self.config.explore.share)
        with self._place():
            plans, image = await self._with_uploads(request, plans)
            async with self.versions.use(fixed_version, request.context()) as use:
                stages = [
                    Stage(name, self.samplers[name], weights, plans[name], is_sampled and name not in frozen)
                    for name, weights in self.weights_of(use.version).items()
                ]
                is_greedy = not any(stage.explores for stage in stages)
                inference_id = InferenceId(self.name, request.n, is_captured, is_greedy)
                note_answer(inference_id, use.version)
                seed = secrets.randbits(32) if request.seed is None else request.seed
                order = Order(inference_id, use.version, stages, request.prompt, seed, image, self.fps)
                work = Making(order, self._samples, self._videos)
                try:
                    with naming(self._outbox, self.config, inference_id, request.request_id):
                        yield work
                finally:
                    work.cancel()
                    if is_captured:
                        self._conclude(work, request, use.arm)
        if is_captured:
            await self._outbox.secure()

    @asynccontextmanager
    async def making_each(
        self, request: MediaRequest, versions: Sequence[int], own_id: InferenceId, exploring: Collection[str]
    ) -> AsyncIterator[list[Making]]:
        """The same work, with the same noise, for each of some versions that are held. Nothing is logged."""
        plans = self._plan(request)
        with self._place():
            plans, image = await self._with_uploads(request, plans)
            works = []
            for version in versions:
                stages = [
                    Stage(name, self.samplers[name], weights, plans[name], name in exploring)
                    for name, weights in self.weights_of(version).items()
                ]
                order = Order(own_id, version, stages, request.prompt, request.seed or 0, image, self.fps)
                works.append(Making(order, self._samples, self._videos))
            try:
                yield works
            finally:
                for work in works:
                    work.cancel()

    async def run(self, work: Making) -> list[bytes]:
        """Each choice's file. A thread that hangs cannot fail its request, so that is done here."""
        made = asyncio.wrap_future(self.start(work))
        try:
            while not made.done():
                if self.is_hung:
                    raise Unavailable(watchdog.HUNG)
                await asyncio.wait([made], timeout=watchdog.LOOK_SECONDS)
            return made.result()
        finally:
            made.cancel()

    def start(self, work: Making) -> Future[list[bytes]]:
        # The pool keeps a cancelled call until a worker is free, which must not keep its image and weights.
        waiting = [work]
        made = self._workers.submit(lambda: waiting.pop().run())
        made.add_done_callback(lambda _: waiting.clear())
        return made

    def close(self) -> None:
        self._closing.set()
        for extras in self._unfilled.copy():
            extras.cancel()
        self._decoders.shutdown(cancel_futures=True)
        self._workers.shutdown(cancel_futures=True)
        self._extras_worker.shutdown()
        super().close()

    def _plan(self, request: MediaRequest) -> dict[str, Plan]:
        abilities = [sampler.abilities for sampler in self.samplers.values()]
        if isinstance(request, VideoRequest) != bool(self.fps):
            made, route = ("videos", "videos") if self.fps else ("pictures", "images/generations")
            message = f"{self.name} makes {made}: call /v1/{route}"
            raise InvalidRequest(message, param="model", code="wrong_kind")
        if request.n > self.config.max_choices:
            raise InvalidRequest(f"n is {request.n}, but max_choices is {self.config.max_choices}", param="n")
        require_taken(self.name, abilities[0], request.files())
        for name in ("negative_prompt", "guidance_scale"):
            if getattr(request, name) is not None and not any(own.takes(name) for own in abilities):
                message = f"{name} is not supported by the pipeline of {self.name}"
                raise InvalidRequest(message, param=name, code="unsupported_parameter")
        return self._plan_stages(request.wish())

    def _plan_stages(self, wish: Wish, like: Size | None = None) -> dict[str, Plan]:
        """The size is the last stage's, which the others fit. With `like`, all have that picture's shape."""
        plans: dict[str, Plan] = {}
        later: Abilities | None = None
        size = wish.size
        for name, sampler in reversed(self.samplers.items()):
            own = sampler.abilities
            if like and (own.own_size or not later):
                size = size_like(own, like)
            elif like and size:  # nobody asked for that size, so it is no reason to refuse
                size = nearest_size(own, size, math.prod(size))
            elif later:
                size = own.own_size or size
            plans[name] = own.plan(replace(wish, size=size))
            size = plans[name].size
            if later and later.image_is_reference and size and is_too_long(size):
                message = f"one side of what {name} makes may be at most {MAX_ELONGATION} times the other"
                raise InvalidRequest(message, param="size")
            later = own
        return dict(reversed(plans.items()))

    async def _with_uploads(
        self, request: MediaRequest, plans: dict[str, Plan]
    ) -> tuple[dict[str, Plan], Uploads | None]:
        """An edit that names no size is planned again, once its picture's is known."""
        files = request.files()
        if not files.images:
            return plans, None
        first = next(iter(self.samplers))
        wish = request.wish()

        def size_for(picture: Size) -> Size | None:
            nonlocal plans
            if isinstance(request, EditRequest) and not wish.size:
                plans = self._plan_stages(wish, like=picture)
            return plans[first].size

        reading = self._decoders.submit(read_uploads, self.samplers[first].abilities, files, size_for)
        uploads = await asyncio.wrap_future(reading)
        return plans, uploads

    @contextmanager
    def _place(self) -> Iterator[None]:
        if self._under_way >= self.config.max_running + self.config.max_queue:
            raise Overloaded(f"the queue of {self.name} is full; retry soon")
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1

    def _conclude(self, work: Making, request: MediaRequest, arm: Arm) -> None:
        order, context, size = (
            work.order,
            request.context(),
            self.config.rewards.group_size,
        )
        is_lone = request.n < size and not (context.episode_id or context.group_id) and arm.name != FIXED
        if is_lone and work.is_delivered and not order.id.greedy and len(self._unfilled) < MAX_UNFILLED:
            context.group_id, context.group_size = str(order.id), size
            more = replace(order, id=InferenceId(self.name, size - request.n), is_extra=True)
            self._unfilled.add(extras := Making(more, self._samples, self._videos))
            self._log(work, request, context, arm)
            self._extras_worker.submit(self._fill_group, extras, request, context)
        else:
            self._log(work, request, context, arm)

    def _fill_group(self, extras: Making, request: MediaRequest, context: Context) -> None:
        """Extras that are not made are logged all the same, so that their group does not wait for them."""
        try:
            with suppress(Cancelled):
                extras.run()
                extras.is_delivered = True
        except Exception as error:
            logger.warning("%s gets no extra samples: %r", context.group_id, error)
        # With their own number as the size, extras that come after the group has closed are a full one.
        context.group_size = extras.order.id.choices
        self._log(extras, request, context, Arm("extra", extras.order.version))
        self._unfilled.discard(extras)

    def _log(self, work: Making, request: MediaRequest, context: Context, arm: Arm) -> None:
        order, record = work.order, work.record(is_workflow=bool(self.stages))
        record.instance, record.version = self.name, order.version
        for own in (record, *record.workflow.stages):
            own.id, own.created_ms, own.policy = str(order.id), order.id.created_ms, self.name
            own.context.CopyFrom(context)
            own.assignment.CopyFrom(arm.assignment(self.config.explore.share))
        files = request.files()
        if request.seed is not None and not order.is_extra:
            checksum = 0
            for file in (*files.images, files.mask or b""):
                checksum = zlib.crc32(file, checksum)
            record.noise_id = digest(request.seed, request.wish(), checksum)
        if files.images and not order.stages[0].sampler.abilities.needs_image:
            # The pictures are not kept, and without them a comparison would ask for something else.
            asked_of_first = (record.workflow.stages or [record])[0].diffusion
            settings = json.loads(asked_of_first.settings) | {REFERENCES: len(files.images)}
            asked_of_first.settings = json.dumps(settings)
        if self.config.rewards.graders:
            asked = {"prompt": request.prompt, "metadata": request.metadata.model_extra or {}}
            record.transcript = write_transcript(asked, [{}] * order.id.choices)
        self._outbox.send([(self.name, record)])

    def _keep_sweeping(self) -> None:
        while True:
            for files in (self._samples, self._videos):
                try:
                    files.sweep()
                except OSError as error:
                    logger.warning("expired files of %s stay for now: %s", self.name, error)
            if self._closing.wait(min(_SWEEP_SECONDS, max(0.5, self.lifetime / 4))):
                return


class DiffusionPolicy(MediaPolicy):
    config: DiffusionConfig
    sampler: DiffusionSampler

    def __init__(
        self, name: str, config: DiffusionConfig, sampler: VersionHost, around: Surroundings
    ) -> None:
        super().__init__(name, config, sampler, around)
        self.samplers = {name: self.sampler}

    def weights_of(self, version: int) -> Mapping[str, Weights]:
        return {self.name: self.sampler.held(version)}
