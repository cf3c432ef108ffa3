"""The trial of a diffusion policy, and one request through a workflow."""

import io
import math
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from liveloop import Client
from liveloop_cli.doctor.trial import PICTURES, ROUNDS, SHOWN_FIGURES, Examined, TrialFailed, require_swapped
from liveloop_cli.rehearse.pace import Pace
from liveloop_cli.sandbox import Sandbox
from liveloop_core.config import DiffusionConfig, WorkflowConfig
from liveloop_policies.diffusion.memory.sizes import read_sizes
from liveloop_policies.memory.plan import Plan

_PROMPT = "a lighthouse at dusk"
_STEPS = 4  # more would only take longer
_SIDE_MULTIPLE = 64  # which every pipeline takes


@dataclass(frozen=True)
class MediaTrial:
    steps: int
    seconds_to_make: float  # one picture or video
    largest: dict[str, Any] = field(default_factory=dict)  # what one request asked for beyond the defaults
    seconds_to_update: float | None = None
    version: int | None = None
    figures: dict[str, float] = field(default_factory=dict)

    def describe(self) -> str:
        made = f"{self.seconds_to_make:.2f} s a request of {self.steps} steps"
        if self.version is None:
            return f"ran through its stages, in {made}"
        largest = "".join(f", with {name} up to {value}" for name, value in self.largest.items())
        figures = "".join(f", {name} {value:.1e}" for name, value in self.figures.items())
        update = f"{self.seconds_to_update:.1f} s an update"
        return f"swapped to version {self.version}{largest}: {made}, {update}{figures}"


class MediaTrials:
    def __init__(self, policies: Mapping[str, Examined], plan: Plan | None) -> None:
        """It reads the pipelines' configs, so that a refusal need not wait for the daemons."""
        self._pipelines = {name: own for name, own in policies.items() if isinstance(own, DiffusionConfig)}
        self._workflows = {name: own for name, own in policies.items() if isinstance(own, WorkflowConfig)}
        self._planned = {own.wish.name: own for own in plan.pipelines} if plan else {}
        self._sizes = {
            name: self._planned[name].wish.sizes if name in self._planned else read_sizes(own, "float32")
            for name, own in self._pipelines.items()
        }

    def run(self, sandbox: Sandbox, name: str) -> MediaTrial:
        with sandbox.client() as client:
            if name in self._pipelines:
                return self._learn(sandbox, client, name)
            stages = self._workflows[name].stages
            steps = min(_steps(self._pipelines[stage]) for stage in stages)
            began = time.perf_counter()
            self._make(client, name, stages, {"steps": steps})
            return MediaTrial(steps, time.perf_counter() - began)

    def _learn(self, sandbox: Sandbox, client: Client, name: str) -> MediaTrial:
        """On a card, one request of the first round is about as large as any that can be served."""
        policy = self._pipelines[name]
        pace = Pace(sandbox, client, name, policy)
        steps = _steps(policy)
        largest = self._largest(name)

        def ask(number: int) -> str:
            options = {"steps": steps, "seed": number, "user": f"user {number}"}
            return self._make(client, name, [name], options | ({} if number else largest))

        with ThreadPoolExecutor(min(PICTURES, policy.max_running)) as pool:
            for version in range(1, ROUNDS + 1):
                began = time.perf_counter()
                ids = list(pool.map(ask, range((version - 1) * PICTURES, version * PICTURES)))
                seconds = time.perf_counter() - began
                pace.teach([{"id": own, "value": at % 2} for at, own in enumerate(ids)])
                # A finished picture has no log-probabilities to audit. Its version's probes are checked.
                update = require_swapped(pace.status, version, not policy.train.learns_from_finished)
        return MediaTrial(
            steps=steps,
            seconds_to_make=seconds / PICTURES,
            largest=largest,
            seconds_to_update=update["seconds"],
            version=pace.status["version"],
            figures={figure: update[figure] for figure in SHOWN_FIGURES if update.get(figure) is not None},
        )

    def _largest(self, name: str) -> dict[str, Any]:
        if name not in self._planned:
            return {}
        shape = self._planned[name].shape
        sizes = self._sizes[name]
        largest: dict[str, Any] = {}
        width = _rounded_down(math.isqrt(shape.pixels))
        height = _rounded_down(shape.pixels // width) if width else 0
        if width * height > math.prod(sizes.size):
            largest["size"] = f"{width}x{height}"
        if sizes.makes_video:
            largest["frames"] = shape.frames - (shape.frames - 1) % sizes.token_frames
        return largest

    def _make(self, client: Client, name: str, stages: list[str], options: Any) -> str:
        """Returns the inference's id."""
        if self._sizes[stages[0]].needs_image:
            file = io.BytesIO()
            Image.radial_gradient("L").save(file, "PNG")
            options = options | {"input_reference": file.getvalue()}
        if not self._sizes[stages[-1]].makes_video:
            return client.generate_images(name, _PROMPT, **options).id
        job = client.video(client.create_video(name, _PROMPT, **options).id, wait=True)
        if job.status != "completed":
            raise TrialFailed(f"a video of {name} ended as {job.status}: {job.error}")
        return job.id


def _steps(policy: DiffusionConfig) -> int:
    """Stochastic steps need a run that reaches past their window."""
    wanted = _STEPS if policy.train.learns_from_finished else max(_STEPS, policy.explore.window[1] + 1)
    return min(wanted, policy.steps or wanted, policy.max_steps)


def _rounded_down(side: int) -> int:
    return side - side % _SIDE_MULTIPLE
