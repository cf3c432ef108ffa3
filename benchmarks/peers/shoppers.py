"""Simulated shoppers. A seed fixes who comes, what is in stock, and the luck and delay of every click.

Time is counted in impressions, which stand for one a second.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.floating[Any]]
Indices = npt.NDArray[np.integer[Any]]

IMPRESSIONS = 35_000
SHOPPER_FEATURES = 8  # the first is a budget
ITEM_FEATURES = 4  # the first is a price

_USUAL_LOGIT = -3.45
_STAR = 0.7  # the best item's own appeal
_SEEN = np.array([1.0, 0.7, 0.5, 0.4, 0.3])  # the chance that a place is looked at
_MEDIAN_DELAY = 300


@dataclass(frozen=True)
class Scenario:
    catalogue: int
    offered: int  # in stock at a visit
    show: int = 1
    changes_at: int | None = None  # the best item falls from favour, and an ordinary one becomes the best

    @property
    def measured(self) -> slice:
        return slice(self.changes_at, None)


SCENARIOS = {
    "one": Scenario(catalogue=30, offered=20),
    "list": Scenario(catalogue=75, offered=50, show=5),
    "change": Scenario(catalogue=30, offered=20, changes_at=IMPRESSIONS // 2),
}


@dataclass(frozen=True)
class Click:
    impression: int
    position: int
    arrives: int


class Shoppers:
    """What a policy may see is `shoppers`, `items`, and `offered`, whose numbers are the items' ids."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        chance = np.random.default_rng([seed, scenario.catalogue, scenario.changes_at or 0])
        self.scenario = scenario
        self.shoppers = chance.normal(size=(IMPRESSIONS, SHOPPER_FEATURES)).round(3)
        self.items = chance.normal(size=(scenario.catalogue, ITEM_FEATURES)).round(3)
        self.offered = chance.random((IMPRESSIONS, scenario.catalogue)).argsort(1)[:, : scenario.offered]

        def weights(spread: float, *shape: int) -> Floats:
            drawn = chance.normal(size=shape)
            return drawn * spread / float(np.linalg.norm(drawn))

        logits = _USUAL_LOGIT + (self.shoppers @ weights(0.15, SHOPPER_FEATURES))[:, None]
        logits = logits + self.items @ weights(0.15, ITEM_FEATURES)
        logits += self.shoppers @ weights(0.3, SHOPPER_FEATURES, ITEM_FEATURES) @ self.items.T
        # Not bilinear: a price near the budget appeals, and one above or below it does not.
        gaps = np.abs(self.shoppers[:, :1] - self.items[:, 0])
        logits -= 0.25 * (gaps - gaps.mean())
        appeal = 0.2 * chance.normal(size=scenario.catalogue)
        by_features = logits.mean(0).argsort()
        star = by_features[-3]
        appeal[star] = _STAR
        appeals = np.tile(appeal, (IMPRESSIONS, 1))
        if scenario.changes_at:
            appeals[scenario.changes_at :, star] = -_STAR
            appeals[scenario.changes_at :, by_features[scenario.catalogue // 2]] = _STAR + 0.3
        self._chances = 1 / (1 + np.exp(-logits - appeals))
        self._luck = chance.random((IMPRESSIONS, scenario.show))
        self._delays = _MEDIAN_DELAY * np.exp(chance.normal(size=(IMPRESSIONS, scenario.show)))
        self._pace = np.exp(0.4 * self.items[:, 0])  # people think longer about what is dear
        self._expected = np.zeros(IMPRESSIONS)
        self._drawn = np.zeros(IMPRESSIONS)

    def show(self, impression: int, places: Indices) -> list[Click]:
        """`places` index what was offered."""
        items = self.offered[impression, places]
        chances = self._chances[impression, items] * _SEEN[: len(items)]
        clicked = np.flatnonzero(self._luck[impression] < chances).tolist()
        self._expected[impression] = chances.sum()
        self._drawn[impression] = len(clicked)
        delays = self._delays[impression] * self._pace[items] if clicked else self._delays[impression]
        return [Click(impression, at, impression + 1 + int(delays[at])) for at in clicked]

    def figures(self) -> dict[str, float]:
        """Clicks. The expected ones are the sum of the true chances of what was shown."""
        measured = self.scenario.measured
        seen = _SEEN[: self.scenario.show]
        chances = np.take_along_axis(self._chances, self.offered, 1)[measured]
        return {
            "expected": float(self._expected[measured].sum()),
            "drawn": float(self._drawn[measured].sum()),
            "at random": float(chances.mean(1).sum() * seen.sum()),
            "possible": float((-np.sort(-chances, 1)[:, : len(seen)] @ seen).sum()),
        }
