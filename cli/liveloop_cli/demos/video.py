"""The video demo: one reward teaches two stages. All here but the warm-up goes through the public API."""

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

from liveloop import Client
from liveloop_cli.demos import sheet
from liveloop_cli.demos.ending import last_served
from liveloop_cli.demos.taste import Score, score
from liveloop_core.errors import ConfigError

STILL = "still"
MOTION = "motion"
CLIP = "clip"
GOOD_ENOUGH = 0.6  # of both redness and drift, on the validation clips
_GROUP = 8
_CHECK_EVERY = 16  # groups
_SHOWN = 8
_STAGE_SEED_STRIDE = 1_000_000  # what a workflow adds to the seed for each further stage
_CAPTIONS = {"before": "neither", STILL: "picture stage", MOTION: "video stage", "after": "both"}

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
micro_batch_steps = 16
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
            clips = {"before": self._clips(first, _HELD_OUT_REQUESTS)}
            print(f"Held-out clips of version {first} earn {score(clips['before']).reward:.2f}.\n")
            self._learn(seconds)

            last = last_served(client, CLIP)
            originals = self._stage_versions(first)
            trained = self._stage_versions(last)
            for stage in (STILL, MOTION):
                clips[stage] = self._by_hand(originals | {stage: trained[stage]})
            clips["after"] = self._clips(last, _HELD_OUT_REQUESTS)
            scores = {name: score(own) for name, own in clips.items()}
            _print_scores(scores)
            self._write(clips)
            return self._summary(scores)

    def _learn(self, seconds: float) -> None:
        started = time.monotonic()
        recent = deque[float](maxlen=_GROUP * _CHECK_EVERY)
        print("seconds  clips  version  still  motion  users' reward  validation: redness  drift", flush=True)
        for groups in count(1):
            recent += self._visit()
            status = self._keep_pace()
            is_late = not time.monotonic() - started < seconds
            if is_late or not groups % _CHECK_EVERY:
                version = status["version"]
                stages = status["stages"]
                validation = score(self._clips(version, _VALIDATION_REQUESTS))
                print(
                    f"{time.monotonic() - started:7.0f} {self._samples:6} {version:8} "
                    f"{stages[STILL]['version']:6} {stages[MOTION]['version']:7} "
                    f"{fmean(recent):14.2f} {validation.redness:20.2f} {validation.drift:6.2f}",
                    flush=True,
                )
                if is_late or min(validation.redness, validation.drift) >= GOOD_ENOUGH:
                    return

    def _visit(self) -> list[float]:
        """A user asks for some clips, watches each, and rates it with one number."""
        prompt = self._chance.choice(_TRAFFIC)
        seed = self._chance.randrange(2**20, 2**31)
        video_id, clips = self._make(CLIP, prompt, n=_GROUP, seed=seed)
        rewards = [score([clip]).reward for clip in clips]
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
        """With capture off, so that nothing is learned from them."""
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
                options = _unseen(seed + at + _STAGE_SEED_STRIDE)
                clips += self._make(motion, prompt, input_reference=picture, **options)[1]
        return clips

    def _make(self, model: str, prompt: str, **options: Any) -> tuple[str, list[bytes]]:
        job = self._client.video(self._client.create_video(model, prompt, **options).id, wait=True)
        return job.id, [self._client.video_content(job.id, index=at) for at in range(options.get("n", 1))]

    def _stage_versions(self, version: int) -> dict[str, int]:
        return dict(self._client.versions(CLIP, limit=1, before=version + 1)[0]["stage_versions"])

    def _summary(self, scores: dict[str, Score]) -> dict[str, Any]:
        before = scores["before"].reward
        stages = {}
        for stage in (STILL, MOTION):
            alone = scores[stage].reward
            stages[stage] = self._figures(stage) | {
                "alone": round(alone, 3),
                "gain": round(alone - before, 3),
            }
        return {
            "before": round(before, 3),
            "after": round(scores["after"].reward, 3),
            "gain": round(scores["after"].reward - before, 3),
            "samples": self._samples,
            "versions": self._client.status(CLIP)["latest_version"],
            "stages": stages,
            "redness": {name: round(own.redness, 3) for name, own in scores.items()},
            "drift": {name: round(own.drift, 3) for name, own in scores.items()},
        }

    def _figures(self, stage: str) -> dict[str, float | None]:
        """Over the updates that were published."""
        reports = [version["report"] for version in self._client.versions(stage) if version["report"]]
        ratios = [report["ratio_mean"] for report in reports if "ratio_mean" in report]  # of stochastic steps
        return {
            "updates": len(reports),
            "grad_norm_min": min((norm for report in reports for norm in report["grad_norms"]), default=None),
            "ratio_min": min(ratios, default=None),
            "ratio_max": max(ratios, default=None),
        }

    def _write(self, clips: dict[str, list[bytes]]) -> None:
        for name in ("before", "after"):
            for at, clip in enumerate(clips[name][:_SHOWN]):
                (self._out / f"{name}-{at}.mp4").write_bytes(clip)
        sheet.write(self._out, {_CAPTIONS[name]: own[:_SHOWN] for name, own in clips.items()})
        print(f"Clips from before and after are in {self._out}, and clips.gif plays them side by side.\n")


def _print_scores(scores: dict[str, Score]) -> None:
    print("trained       reward   gain  redness  drift")
    for name, own in scores.items():
        gain = own.reward - scores["before"].reward
        print(f"{_CAPTIONS[name]:13} {own.reward:6.2f} {gain:6.2f} {own.redness:8.2f} {own.drift:6.2f}")
    print()


def _unseen(seed: int) -> dict[str, Any]:
    return {"seed": seed, "metadata": {"capture": False}}
