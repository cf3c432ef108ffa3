"""The work for one request: its choices through each stage in turn, and then its record."""

import hashlib
import json
import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from PIL import Image

from liveloop_core.log.ids import InferenceId
from liveloop_core.versions.expiring import ExpiringFiles
from liveloop_policies.diffusion import finishing
from liveloop_policies.diffusion.abilities import Plan
from liveloop_policies.diffusion.media import MP4, PNG, Frames, as_image, encode_mp4, encode_png
from liveloop_policies.diffusion.sampler import DiffusionSampler, Run
from liveloop_policies.diffusion.tensors import spill
from liveloop_policies.diffusion.uploads import Uploads
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import DiffusionInput, Output, Record
from liveloop_proto.v1.tensor_pb2 import Blob

logger = logging.getLogger(__name__)

# With one seed, stages would start from the same noise, and be credited with each other's luck.
_STAGE_SEED_STRIDE = 1_000_000


class Cancelled(Exception):
    pass


@dataclass(frozen=True)
class Stage:
    """One model's part in a request. Its weights are the same from the first step to the last."""

    name: str
    sampler: DiffusionSampler
    weights: Weights
    plan: Plan
    explores: bool  # it can be trained on, in either way


@dataclass(frozen=True)
class Order:
    id: InferenceId
    version: int
    stages: list[Stage]
    prompt: str
    seed: int
    image: Uploads | None
    fps: int | None  # None for a picture
    is_extra: bool = False


class Making:
    def __init__(self, order: Order, samples: ExpiringFiles, videos: ExpiringFiles) -> None:
        self.order, self._samples, self._videos = order, samples, videos
        self.has_begun = self.is_delivered = False
        self.blobs: list[Blob] = []  # of the finished files, where they are stored
        self._outputs: list[list[Output]] = [[] for _ in order.stages]  # by stage and choice
        self._steps_done, self._is_cancelled, self._has_warned = 0, threading.Event(), False

    @property
    def progress(self) -> float:
        return self._steps_done / (self.order.id.choices * sum(s.plan.steps for s in self.order.stages))

    def cancel(self) -> None:
        """`run` raises Cancelled after the step that is under way."""
        self._is_cancelled.set()

    def run(self) -> list[bytes]:
        """Blocks. Returns each choice's file, or none for videos, which are in the store."""
        self.has_begun = True
        order = self.order
        images: Sequence[Image.Image | Uploads | None] = [order.image] * order.id.choices
        last = len(order.stages) - 1
        for at in range(last):
            images = [as_image(frames[0]).convert("RGB") for frames in self._run_stage(at, images)]
        files = []
        for frames in self._run_stage(last, images):
            if order.fps:
                self.blobs.append(self._videos.put(encode_mp4(frames, order.fps)))
                continue
            files.append(encode_png(frames))
            if order.id.captured:
                self.blobs.append(self._keep(files[-1]))
        return files

    def record(self, is_workflow: bool) -> Record:
        """Unless it was delivered, it holds no steps."""
        order = self.order
        stages = [self._stage_record(at, stage) for at, stage in enumerate(order.stages)]
        record = Record(workflow={"stages": stages}) if is_workflow else stages[0]
        for choice in range(order.id.choices):
            if is_workflow:
                parts = [stage.outputs[choice] for stage in stages]
                whole = self._finished(Output(logprobs=[p for own in parts for p in own.logprobs]))
                whole.deterministic = all(own.deterministic for own in parts)
                record.outputs.append(whole)
            if self.is_delivered and self.blobs:
                record.outputs[choice].diffusion.media.CopyFrom(self.blobs[choice])
                record.outputs[choice].diffusion.media_type = MP4 if order.fps else PNG
        return record

    def _run_stage(self, at: int, images: Sequence[Image.Image | Uploads | None]) -> Iterator[Frames]:
        """Each choice's frames, from its image. They come as they are made, since videos are large."""
        self._require_wanted()
        order = self.order
        stage = order.stages[at]
        runs = []
        for choice, image in enumerate(images):
            seed = _seed_of(order, choice, at)
            noise_seed = digest(order.seed, choice, at, order.is_extra) if stage.explores else None
            runs.append(
                Run(stage.plan, stage.weights, seed, noise_seed, image, order.is_extra, self._count_step)
            )
        for frames, output in stage.sampler.generate_all(runs):
            for step in output.diffusion.steps:
                spill(step, self._keep)
            if output.diffusion.HasField("finished"):
                finishing.spill(output.diffusion.finished, self._keep)
            self._outputs[at].append(output)
            yield frames
            self._require_wanted()

    def _keep(self, data: bytes) -> Blob:
        """A store that fails costs the training, and not the answer."""
        try:
            return self._samples.put(data)
        except OSError as error:
            if not self._has_warned:
                logger.warning("%s cannot be trained on, as the store fails: %s", self.order.id, error)
            self._has_warned = True
            return Blob(path="lost", size=len(data))

    def _count_step(self) -> None:
        self._steps_done += 1
        self._require_wanted()

    def _require_wanted(self) -> None:
        if self._is_cancelled.is_set():
            raise Cancelled

    def _stage_record(self, at: int, stage: Stage) -> Record:
        settings = {name: value for name, value in stage.plan.arguments.items() if name != "prompt"}
        settings["seed"] = self.order.seed + at * _STAGE_SEED_STRIDE
        rule = stage.sampler.rule
        if stage.explores and rule:
            settings |= {"rule": rule.name, "noise": rule.noise}
        made = self._outputs[at] if self.is_delivered else [Output()] * self.order.id.choices
        return Record(
            instance=stage.name,
            stage=at,
            version=stage.weights.version,
            dtype=stage.sampler.dtype,
            diffusion=DiffusionInput(prompt=self.order.prompt, settings=json.dumps(settings)),
            outputs=map(self._finished, made),
        )

    def _finished(self, output: Output) -> Output:
        output.delivered = max(1, len(output.logprobs)) * self.is_delivered
        output.deterministic = not (output.logprobs or output.diffusion.HasField("finished"))
        output.finish_reason = "stop" if self.is_delivered else "cancelled"
        return output


def _seed_of(order: Order, choice: int, at: int) -> int:
    """Of the noise that a choice starts from, in the stage at that place."""
    if not order.is_extra:
        return (_first_seed(order, at) + choice) % 2**64
    stage = order.stages[at]
    if stage.explores and stage.sampler.learns_from_finished:
        # Only this noise sets it apart from its group. The next seeds may well be the caller's next.
        return digest(order.seed, choice, at, "extra")
    # Nobody sees an extra sample, so it starts from the first choice's noise and is easier to compare.
    return _first_seed(order, at)


def _first_seed(order: Order, at: int) -> int:
    return (order.seed + at * _STAGE_SEED_STRIDE) % 2**64


def paint(order: Order, is_over: threading.Event) -> Frames:
    """The stock pipelines' frames, which are not stored. A step runs only when no request wants the model."""

    def require_wanted() -> None:
        if is_over.is_set():
            raise Cancelled

    image: Image.Image | Uploads | None = order.image
    for at, stage in enumerate(order.stages):
        seed = _first_seed(order, at)
        run = Run(stage.plan, stage.weights, seed, image=image, can_wait=True, on_step=require_wanted)
        frames = stage.sampler.generate(run)[0]
        image = as_image(frames[0]).convert("RGB")
    return frames


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())
