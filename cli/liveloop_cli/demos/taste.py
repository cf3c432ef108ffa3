"""What the video demo's users like: a red clip whose light moves to the right. They see only the MP4."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from liveloop import image_rewards

_FAINTEST = 4  # of 255: a weaker band of light cannot be seen, and so does not move


@dataclass(frozen=True)
class Score:
    """Each figure is from -1 to 1."""

    redness: float  # the picture stage's choice
    drift: float  # the video stage's

    @property
    def reward(self) -> float:
        return (self.redness + self.drift) / 2


def score(clips: Sequence[bytes]) -> Score:
    """Their mean."""
    return Score(
        redness=fmean(image_rewards.redness(_answer(clip)) for clip in clips),
        drift=fmean(drift(frames(clip)) for clip in clips),
    )


def frames(clip: bytes) -> NDArray[np.uint8]:
    return image_rewards.frames(_answer(clip))


def drift(pixels: NDArray[np.uint8]) -> float:
    """The pixels a frame by which the light moves to the right, up to 1 either way.

    The light's place is the phase of the longest wave in the columns' brightness, which no colour changes.
    """
    width = pixels.shape[2]
    waves = np.fft.rfft(pixels.mean(axis=(1, 3)))[:, 1] * 2 / width
    is_seen = np.abs(waves) >= _FAINTEST
    moves = np.angle(waves[:-1] * waves[1:].conj()) * width / (2 * np.pi)
    return float(np.clip(np.mean(moves * is_seen[:-1] * is_seen[1:]), -1, 1))


def _answer(clip: bytes) -> image_rewards.Answer:
    return {"media": base64.b64encode(clip), "media_type": "video/mp4"}
