"""What the fits so far have shown: whether one option is right, and whether replay still helps."""

from dataclasses import dataclass, replace
from typing import Self

_MEMORY = 256  # thumbs
_LEAST_CHOICES = 96
_TOO_RARE = 0.5  # of the thumbs up that guessing would earn
_TOO_COMMON = 0.15  # beyond those that the model expects
_ABOVE_REACHED = 1.1
_OPTIMISM = 256  # thumbs

HELD_OUT = 128  # examples in one verdict on replay
REST = 256  # examples for which it then stays off


@dataclass(frozen=True)
class ChoiceEvidence:
    """Fading sums over the latest thumbs on choices."""

    seen: int = 0  # this one does not fade
    count: float = 0.0
    liked: float = 0.0
    expected: float = 0.0  # by the model, if exactly one option is right
    by_guessing: float = 0.0

    @property
    def has_one_right(self) -> bool:
        """Not where thumbs up are rare whatever is shown, as clicks are, or where most options get them."""
        if self.count < _LEAST_CHOICES:
            return True
        return _TOO_RARE * self.by_guessing <= self.liked <= self.expected + _TOO_COMMON * self.count

    def ceiling(self, is_one_sided: bool) -> float:
        """The share of right answers that are liked. Where silence is one side, that is not known.

        It is then taken to be high at first, which makes the model try other options, and later to be a
        little above what has been reached.
        """
        if not (is_one_sided and self.count):
            return 1.0
        return min(1.0, _ABOVE_REACHED * self.liked / self.count + _OPTIMISM / (_OPTIMISM + self.seen))

    def after(self, liked: float, expected: float, options: int) -> Self:
        kept = 1 - 1 / _MEMORY
        return replace(
            self,
            seen=self.seen + 1,
            count=kept * self.count + 1,
            liked=kept * self.liked + liked,
            expected=kept * self.expected + expected,
            by_guessing=kept * self.by_guessing + 1 / options,
        )


@dataclass(frozen=True)
class ReplayEvidence:
    """Fresh feedback is held out from the replay that comes before it, so the check costs no example."""

    checked: int = 0
    gain: float = 0.0  # by how much replay has lowered the error on those
    resting: int = 0  # examples until it is tried again

    def after_check(self, examples: int, gain: float) -> Self:
        summed = replace(self, checked=self.checked + examples, gain=self.gain + gain)
        if summed.checked < HELD_OUT:
            return summed
        return replace(self, checked=0, gain=0.0, resting=0 if summed.gain > 0 else REST)

    def after_rest(self, examples: int) -> Self:
        return replace(self, resting=max(0, self.resting - examples))
