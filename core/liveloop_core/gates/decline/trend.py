"""How the mean reward moves. It costs no traffic, and cannot tell a worse model from harder traffic."""

import math
from dataclasses import dataclass, field, replace

from liveloop_core.gates.canary.sequential import Moments
from liveloop_core.gates.decline.samples import WINDOW, Window, deviation, moments_of, z_score
from liveloop_core.versions.decisions import Json

_SIZES = (40, 80, 160, 320, 640, 1280, WINDOW)  # a short stretch shows a sudden fall, and a long one a slide
_FIRST = 160  # rewards, at most, that a rise is measured from
_FALL_Z = 3.9
_SURE_FALL_Z = 5.5
_RISE_Z = 3.0
_BEST_Z = 5.0  # so high that luck alone does not make a short stretch the best
_SMALLEST_FALL = 0.1  # in standard deviations


@dataclass
class Trend:
    window: Window = field(default_factory=Window)
    fresh: int = 0  # how many of the window's rewards have come since the last comparison
    first: Moments = field(default_factory=Moments)  # the earliest, since the rewards last changed in kind
    best: Moments = field(default_factory=Moments)  # the stretch whose mean is most surely high
    reach: int = 0  # rewards since it began
    former: Moments = field(default_factory=Moments)  # the best before they did
    recent: Moments = field(default_factory=Moments)
    has_risen: bool = False

    def count(self) -> None:
        """The reward that the window has just admitted."""
        self.fresh += 1
        self.reach += 1

    def look(self, *, must_be_sure: bool) -> Moments | None:
        """Returns the newest stretch that lies clearly below the best, if there is one."""
        self.window.trim()
        self.fresh = min(self.fresh, WINDOW)
        if self.fresh < _SIZES[0]:
            return None
        rewards = self.window.clipped()[-self.fresh :]
        stretches = [moments_of(rewards[-size:]) for size in _SIZES if size <= self.fresh]
        # A model that improves earned less before its best stretch, which is no fall.
        since_best = [each for each in stretches if each.count <= self.reach] or stretches[:1]
        self.recent = since_best[:3][-1]
        least_z = _SURE_FALL_Z if must_be_sure else _FALL_Z
        fallen = next((each for each in since_best if self._has_fallen(each, least_z)), None)
        if fallen:
            self.recent = fallen
            self.has_risen = False
            return fallen

        spread = deviation(*stretches)
        candidates = [self.best, *stretches] if self.best.count else stretches
        best = max(candidates, key=lambda each: each.mean - _BEST_Z * spread / math.sqrt(each.count))
        if best is not self.best:
            self.best = best
            self.reach = int(best.count)
        if self.first.count < min(self.fresh // 2, _FIRST) and not self.has_risen:
            self.first = moments_of(rewards[: min(self.fresh // 2, _FIRST)])
        later = moments_of(rewards[-min(self.fresh // 2, 2 * _FIRST) :])
        self.has_risen = z_score(later, self.first) > _RISE_Z and self.recent.mean > self.first.mean
        if self.has_risen:
            self.recent = later
        return None

    def begin_again(self, best: Moments) -> None:
        """With what the good version earns on today's traffic, if that is known."""
        self.fresh = self.reach = 0
        self.best = self.recent = best
        self.has_risen = False

    def forget_past(self, former: Moments) -> None:
        self.first = Moments()
        self.former = former

    def describe(self) -> Json:
        """A direction is given only where it is beyond chance."""
        recent = self.recent
        if not recent.count:
            return {"direction": None, "from": None, "to": None}
        for before in (self.best, self.first) if self.has_risen else (self.former, self.best, self.first):
            if before.count and z_score(before, recent) > _FALL_Z:
                return {"direction": "fallen", "from": before.mean, "to": recent.mean}
        if self.has_risen:
            return {"direction": "risen", "from": self.first.mean, "to": recent.mean}
        return {"direction": None, "from": None, "to": recent.mean}

    def _has_fallen(self, stretch: Moments, least_z: float) -> bool:
        if not self.best.count:
            return False
        # The best of many stretches has been lucky, so it is taken down by a standard error.
        spread = deviation(self.best, stretch)
        best = replace(self.best, mean=self.best.mean - spread / math.sqrt(self.best.count))
        return best.mean - stretch.mean > _SMALLEST_FALL * spread and z_score(best, stretch) > least_z
