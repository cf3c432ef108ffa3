"""The video demo: users who like red clips. Everything here but the warm-up goes through the public API."""

import base64
import json
import random
import subprocess
import sys
import time
from collections import deque
from itertools import count, product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from liveloop import Client
from liveloop.image_rewards import frames, redness
from liveloop_cli.demos.ending import last_served
from liveloop_core.errors import ConfigError

STILL, MOTION, CLIP = "still", "motion", "clip"
GOOD_ENOUGH = 0.45  # more redness than at the start, on the validation clips
_GROUP = 8
_CHECK_EVERY = 16  # groups
_SHOWN = 8
_ZOOM = 4

_PROMPTS = [
    f"a {look} {thing}" for look, thing in product(("plain", "flat", "bare"), ("wall", "sheet", "tile"))
]
_HELD_OUT = _PROMPTS[::4]
_TRAFFIC = [prompt for prompt in _PROMPTS if prompt not in _HELD_OUT]
# Traffic has seeds from 2**20 up, so neither of these is ever trained on.
_HELD_OUT_REQUESTS = [(prompt, 1000 * at) for at, prompt in enumerate(_HELD_OUT * 2)]
_VALIDATION_REQUESTS = [(prompt, 100_000 + 1000 * at) for at, prompt in enumerate(_TRAFFIC[:2])]

_CONFIG = """\
[policies.still]
kind = "diffusion"
model = {still}
size = "16x16"
steps = 4
arguments.max_sequence_length = 8

[policies.motion]
kind = "diffusion"
model = {motion}
size = "16x16"
frames = 5
fps = 5
steps = 4
guidance_scale = 1.0
arguments.max_sequence_length = 8

[policies.clip]
kind = "workflow"
stages = ["still", "motion"]

[policies.clip.train]
batch_size = 16
learning_rate = 1e-3
lora_rank = 8
micro_batch_steps = 48
gradient_checkpointing = false
seed = {seed}
"""


def build_toys(folder: Path, seed: int) -> str:
    """Both at once, unless they are there from an earlier run. Returns the config that serves them."""
    places = {kind: folder.absolute() / f"toy-{kind}" for kind in ("flux", "wan")}
    command = [sys.executable, "-P", "-m", "liveloop_cli.demos.warm_up"]
    builders = [
        subprocess.Popen([*command, kind, str(place), str(seed), *_PROMPTS], stderr=subprocess.PIPE)
        for kind, place in places.items()
        if not (place / "model_index.json").exists()
    ]
    try:
        for builder in builders:
            complaints = builder.communicate()[1].decode(errors="replace")
            if builder.returncode:
                raise ConfigError(f"the toy models could not be built:\n{complaints[-2000:]}")
    finally:
        for builder in builders:
            builder.kill()
            builder.wait()
    still, motion = (json.dumps(str(place), ensure_ascii=False) for place in places.values())
    return _CONFIG.format(still=still, motion=motion, seed=seed)


class VideoDemo:
    def __init__(self, client: Client, seed: int, shuffle_rewards: bool, out: Path) -> None:
        self._client = client
        self._chance = random.Random(seed)
        self._shuffles = shuffle_rewards
        self._out = out
        self._samples = 0

    def run(self, seconds: float) -> dict[str, Any]:
        with self._client as client:
            first = client.resume(CLIP)["version"]
            originals = self._stage_versions(first)
            before = self._clips(first, _HELD_OUT_REQUESTS)
            print(f"Held-out clips of version {first} have a redness of {_score(before):.2f}.\n")
            self._learn(first, seconds)
            last = last_served(client, CLIP)
            after = self._clips(last, _HELD_OUT_REQUESTS)
            trained = self._stage_versions(last)
            alone = {name: _score(self._by_hand(originals | {name: trained[name]})) for name in trained}
            print(f"The trained image stage with the original video stage gives {alone[STILL]:.2f}.")
            print(f"The original image stage with the trained video stage gives {alone[MOTION]:.2f}.")
            self._write({"before": before, "after": after})
            return {
                "before": round(_score(before), 3),
                "after": round(_score(after), 3),
                "samples": self._samples,
                "versions": client.status(CLIP)["latest_version"],
                "stages": {name: self._figures(name) | {"alone": round(alone[name], 3)} for name in trained},
            }

    def _learn(self, first: int, seconds: float) -> None:
        started = time.monotonic()
        recent = deque[float](maxlen=_GROUP * _CHECK_EVERY)
        start = _score(self._clips(first, _VALIDATION_REQUESTS))
        print("seconds  clips  version  still  motion  users' reward  validation", flush=True)
        for groups in count(1):
            recent += self._visit()
            status = self._keep_pace()
            is_late = not time.monotonic() - started < seconds
            if is_late or not groups % _CHECK_EVERY:
                version = status["version"]
                stages = status["stages"]
                score = _score(self._clips(version, _VALIDATION_REQUESTS))
                print(
                    f"{time.monotonic() - started:7.0f} {self._samples:6} {version:8} "
                    f"{stages[STILL]['version']:6} {stages[MOTION]['version']:7} "
                    f"{fmean(recent):14.2f} {score:11.2f}",
                    flush=True,
                )
                if is_late or score >= start + GOOD_ENOUGH:
                    return

    def _visit(self) -> list[float]:
        """A user asks for some clips, watches each, and says how red it was."""
        prompt = self._chance.choice(_TRAFFIC)
        seed = self._chance.randrange(2**20, 2**31)
        video_id, clips = self._make(CLIP, prompt, n=_GROUP, seed=seed)
        rewards = [_score([clip]) for clip in clips]
        told = self._chance.sample(rewards, len(rewards)) if self._shuffles else rewards
        self._client.rewards([{"id": video_id, "index": at, "value": value} for at, value in enumerate(told)])
        self._samples += len(clips)
        return rewards

    def _keep_pace(self) -> dict[str, Any]:
        deadline = time.monotonic() + 30
        while (status := self._client.status(CLIP))["backlog"]["ready"] > 2 * status["backlog"]["batch_size"]:
            if time.monotonic() > deadline:
                raise ConfigError(f"the trainer does not keep up: {status['diagnosis']}")
            time.sleep(0.05)
        return status

    def _clips(self, version: int, requests: list[tuple[str, int]]) -> list[bytes]:
        """With capture off, and so from the stock pipelines, with no stochastic step."""
        made = (
            self._make(f"{CLIP}@{version}", prompt, n=_GROUP, **_unseen(seed)) for prompt, seed in requests
        )
        return [clip for _, clips in made for clip in clips]

    def _by_hand(self, versions: dict[str, int]) -> list[bytes]:
        """The held-out clips again, from each stage used alone and at any version."""
        clips = []
        still, motion = (f"{name}@{versions[name]}" for name in (STILL, MOTION))
        for prompt, seed in _HELD_OUT_REQUESTS:
            pictures = self._client.generate_images(still, prompt, n=_GROUP, **_unseen(seed)).images
            for at, picture in enumerate(pictures):
                clips += self._make(motion, prompt, input_reference=picture, **_unseen(seed + at))[1]
        return clips

    def _make(self, model: str, prompt: str, **options: Any) -> tuple[str, list[bytes]]:
        job = self._client.video(self._client.create_video(model, prompt, **options).id, wait=True)
        return job.id, [self._client.video_content(job.id, index=at) for at in range(options.get("n", 1))]

    def _stage_versions(self, version: int) -> dict[str, int]:
        return dict(self._client.versions(CLIP, limit=1, before=version + 1)[0]["stage_versions"])

    def _figures(self, stage: str) -> dict[str, float | None]:
        """Over the updates that were published."""
        reports = [version["report"] for version in self._client.versions(stage) if version["report"]]
        ratios = [report["ratio_mean"] for report in reports]
        return {
            "updates": len(reports),
            "grad_norm_min": min((norm for report in reports for norm in report["grad_norms"]), default=None),
            "ratio_min": min(ratios, default=None),
            "ratio_max": max(ratios, default=None),
        }

    def _write(self, clips: dict[str, list[bytes]]) -> None:
        for name, own in clips.items():
            for at, clip in enumerate(own[:_SHOWN]):
                (self._out / f"{name}-{at}.mp4").write_bytes(clip)
        rows = [np.hstack([frames(_answer(clip))[-1] for clip in own[:_SHOWN]]) for own in clips.values()]
        Image.fromarray(np.vstack(rows).repeat(_ZOOM, 0).repeat(_ZOOM, 1)).save(self._out / "last-frames.png")
        print(f"Clips from before and after are in {self._out}.\n")


def _unseen(seed: int) -> dict[str, Any]:
    return {"seed": seed, "metadata": {"capture": False}}


def _answer(clip: bytes) -> dict[str, Any]:
    return {"media": base64.b64encode(clip), "media_type": "video/mp4"}


def _score(clips: list[bytes]) -> float:
    return fmean(redness(_answer(clip)) for clip in clips)
