"""Fitting the click model: the most probable weights, given the evidence and their prior.

Gains come at a rate of exp(score), and losses at exp(-score), each times a base rate. Every position has a
base rate of its own in every era, at its most likely value. So only impressions of the same position and time
are compared, as in a stratified Cox model. Neither a holiday nor the top of the page passes for appeal.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.functional import embedding_bag

from liveloop_policies.control.shop.delays import Floats
from liveloop_policies.control.shop.impressions import Evidence
from liveloop_policies.control.shop.model import MEMORIES, OUTPUT_SPREAD, ClickModel, Terms, score
from liveloop_policies.control.shop.tower import Encoded, Tower

_ITERATIONS = 8  # each fit goes on from the last
_NETWORK_SPREAD = 0.3
_MAX_SCORE = 20.0  # so that a wild trial of the line search does not overflow
_MAX_PACE = 6.0
_TAILS = 0.7  # a step of EM, in each fit, for a prior like Student's


@dataclass(frozen=True)
class Fitted:
    network_weight: float
    gain: float  # in log-likelihood for each click, over scores that are all equal
    positions: list[float]  # how often each is clicked, where the first has 1


def fit(
    model: ClickModel,
    evidence: Evidence,
    network: torch.Tensor,
    first_weight: float,
    weight: float,
    gone: float,
) -> Fitted:
    """In place. `gone` clicks have left the archive, and hold the weights near where they are.

    `network` is the network's score of each row. Its weight is `weight` now, and `first_weight` by the prior.
    """
    likelihood = _Likelihood(evidence)
    shopper = _Inputs(model.shopper, evidence.rows["observation"])
    item = _Inputs(model.item, evidence.rows["item"])
    recency = floats(np.exp(-evidence.ages[:, None] / MEMORIES))

    # All that is fitted, as one vector. Rows of the towers that no impression reads stay as they are.
    def join(*parts: torch.Tensor | float) -> torch.Tensor:
        return torch.cat([torch.as_tensor(part).flatten() for part in parts])

    def of_towers(name: str) -> list[torch.Tensor]:
        return [getattr(side.tower, name)[side.used] for side in (shopper, item)]

    start = join(*of_towers("weights"), model.output, weight)
    centre = join(*of_towers("centre"), torch.zeros_like(model.output), first_weight)
    # Most ids say little, and a few a lot. So their priors widen with what was found.
    of_shopper, of_item = of_towers("spread")
    widened = Terms.of((of_item.square() + _TAILS * model.item.weights[item.used].square()).sqrt())
    Terms.of(of_item).appeal.copy_(widened.appeal)
    Terms.of(of_item).factors[model.item.dense_rows :] = widened.factors[model.item.dense_rows :]
    spread = join(of_shopper, of_item, torch.full_like(model.output, OUTPUT_SPREAD), _NETWORK_SPREAD)
    sizes = [*(part.numel() for part in of_towers("weights")), len(model.output), 1]

    def forward(vector: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
        """The tensors that gradients are taken at, the scores and the paces."""
        of_shopper, of_item, output, own = vector.split(sizes)
        leaves = [shopper.times(of_shopper), item.times(of_item), output.clone(), own.clone()]
        for leaf in leaves:
            leaf.requires_grad_()
        shoppers, items = map(Terms.of, leaves[:2])
        scores = score(shoppers, items, leaves[2], recency) + leaves[3] * network
        return leaves, scores, (shoppers.pace + items.pace)[:, 0]

    # Fisher's information, weight by weight. Steps are scaled by it, so that a rare id keeps up.
    leaves, scores, paces = forward(start)
    expected = likelihood.expected(scores.detach(), paces.detach())
    slopes = torch.autograd.grad((scores + paces).sum(), leaves[:2])
    information = join(
        shopper.transposed(expected[:, None] * slopes[0].square(), power=2),
        item.transposed(expected[:, None] * slopes[1].square(), power=2),
        (expected.sum() / 4).expand(len(model.output)),
        expected @ network.square(),
    )
    held = information * gone / evidence.clicks
    centre = centre.lerp(start, gone / (gone + evidence.clicks))
    step = (information + held + spread**-2).rsqrt()

    moved = torch.zeros_like(start)
    optimizer = torch.optim.LBFGS([moved], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        vector = start + step * moved.detach()
        leaves, scores, paces = forward(vector)
        misfit = likelihood.loss(scores, paces)
        at_shoppers, at_items, *others = torch.autograd.grad(misfit, leaves)
        pull = (vector - centre) / spread**2
        hold = (vector - start) * held
        moved.grad = step * (
            join(shopper.transposed(at_shoppers), item.transposed(at_items), *others) + pull + hold
        )
        return misfit.detach() + (pull @ (vector - centre) + hold @ (vector - start)) / 2

    optimizer.step(loss)

    vector = start + step * moved.detach()
    of_shopper, of_item, output, own = vector.split(sizes)
    for side, part in ((shopper, of_shopper), (item, of_item)):
        side.tower.weights[side.used] = part.view(len(side.used), -1)
    model.output.copy_(output)

    with torch.no_grad():
        _, scores, paces = forward(vector)
    # Each column of the appeal is known as well as the impressions within its reach allow.
    seen = torch.zeros(len(model.item.spread), len(MEMORIES))
    seen[item.used] = item.transposed(likelihood.expected(scores, paces)[:, None] * recency, power=2)
    model.item.variance.copy_((1 / (seen + Terms.of(model.item.spread).appeal ** -2)).sum(1))
    gain = likelihood.loss(torch.zeros_like(scores), paces) - likelihood.loss(scores, paces)
    return Fitted(float(own), float(gain) / evidence.clicks, likelihood.positions(scores, paces))


class _Likelihood:
    def __init__(self, evidence: Evidence) -> None:
        self._weights = floats(evidence.weights)
        self._strata = torch.from_numpy(evidence.strata)
        self._count = int(evidence.strata.max()) + 1
        self._positions = torch.from_numpy(evidence.rows["position"].astype(np.int64))
        self._counts = floats(evidence.outcomes * evidence.weights)
        self._totals = {
            sign: self._by_stratum((sign * self._counts).clamp(min=0))
            for sign in (1, -1)
            if (sign * evidence.outcomes > 0).any()
        }
        is_timed = ~np.isnan(evidence.ranks)
        self._ripeness = floats(np.log(evidence.ripeness))
        self._timed = self._counts.abs() * torch.from_numpy(is_timed)
        self._lateness = self._counts.abs() * floats(
            np.log(np.where(is_timed, evidence.ranks, evidence.ripeness))
        )

    def loss(self, scores: torch.Tensor, paces: torch.Tensor) -> torch.Tensor:
        """The negative logarithm, but for a constant. A delay of rank q has the density g * q ** (g - 1)."""
        scores = scores.clamp(-_MAX_SCORE, _MAX_SCORE)
        paces = paces.clamp(-_MAX_PACE, _MAX_PACE)
        loss = -(self._counts @ scores + self._timed @ paces + self._lateness @ paces.exp())
        for sign, totals in self._totals.items():
            loss = loss + totals @ self._by_stratum(self._rates(sign * scores, paces)).clamp(min=1e-20).log()
        return loss

    def expected(self, scores: torch.Tensor, paces: torch.Tensor) -> torch.Tensor:
        """Each row's gains and losses so far."""
        expected = torch.zeros_like(scores)
        for sign, totals in self._totals.items():
            rates = self._rates(sign * scores, paces)
            expected += rates * (totals / self._by_stratum(rates).clamp(min=1e-20))[self._strata]
        return expected

    def positions(self, scores: torch.Tensor, paces: torch.Tensor) -> list[float]:
        rates = sum((self._rates(sign * scores, paces) for sign in self._totals), torch.zeros(()))
        found = self._positions.bincount(self._counts.abs()) / self._positions.bincount(rates)
        return (found / found[0]).tolist()

    def _rates(self, scores: torch.Tensor, paces: torch.Tensor) -> torch.Tensor:
        return self._weights * (scores + paces.exp() * self._ripeness).exp()

    def _by_stratum(self, values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(self._count).index_add(0, self._strata, values)


class _Inputs:
    """A tower's inputs as a sparse matrix, which has a column for each row of the weights that is `used`."""

    def __init__(self, tower: Tower, flat: Floats) -> None:
        self.tower = tower
        encoded = tower.encode(floats(flat))
        labels, places = encoded.rows.unique(return_inverse=True)
        self.used = torch.cat([torch.arange(tower.dense_rows), labels])
        self._encoded = Encoded(encoded.dense, places, encoded.values)
        # The same entries, label by label.
        order = places.flatten().argsort(stable=True)
        self._readers = order // max(1, places.shape[1])
        self._values = encoded.values.flatten()[order]
        self._starts = torch.searchsorted(places.flatten()[order], torch.arange(len(labels)))

    def times(self, weights: torch.Tensor) -> torch.Tensor:
        dense, places, values = self._encoded
        weights = weights.view(len(self.used), -1)
        product = dense @ weights[: dense.shape[1]]
        if places.numel():
            product += embedding_bag(places, weights[dense.shape[1] :], mode="sum", per_sample_weights=values)
        return product

    def transposed(self, by_row: torch.Tensor, power: int = 1) -> torch.Tensor:
        """The transposed matrix, with each entry raised to this power, times a matrix."""
        dense = self._encoded.dense.pow(power).T @ by_row
        if not len(self._starts):
            return dense
        values = self._values.pow(power)
        labels = embedding_bag(self._readers, by_row, self._starts, mode="sum", per_sample_weights=values)
        return torch.cat([dense, labels])


def floats(array: npt.NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(array, np.float32, order="C"))
