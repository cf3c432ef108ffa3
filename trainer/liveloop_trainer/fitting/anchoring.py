"""Holding a model to what it did before any feedback, on inputs that the feedback says nothing about."""

import random
from collections.abc import Sequence

import torch

from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.weights import Tensors
from liveloop_trainer.fitting.pace import Pace
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.rows import Rows

_OUTLINE = "anchors/outline"  # in a version, among the optimiser's tensors
_PER_STEP = 2
_WEIGHT = 2.0  # of their mean KL per token, beside the mean loss of the feedback
_SMALL_DRIFT = 0.004  # nats a token


class Anchoring:
    """Its outline is taken before a policy's first fit, and anew after an import, which it then keeps."""

    def __init__(self, scorer: Scorer, state: Tensors) -> None:
        self._scorer = scorer
        self._outline = state.get(_OUTLINE)
        self._is_at_outline = False  # no step has been taken since it was made

    def state(self) -> Tensors:
        return {} if self._outline is None else {_OUTLINE: self._outline}

    def prepare(self, anchors: Sequence[Answer]) -> Rows | None:
        if not anchors:
            return None
        rows = Rows(self._scorer, anchors)
        if self._outline is None or len(self._outline) != len(rows.behaviour):
            self._outline = rows.forward(rows.all).scores.outline
            self._is_at_outline = True
        return rows

    def accumulate(self, rows: Rows, optimizer: AnyOptimizer, seed: str, pace: Pace) -> float:
        """Add the gradient of a few of them. Returns their mean KL per token."""
        assert self._outline is not None
        if self._is_at_outline:
            # The gradient would be rounding alone, which Adam makes a full step of where there is no other.
            self._is_at_outline = False
            return 0.0
        drawn = torch.tensor(random.Random(seed).sample(rows.all.tolist(), min(_PER_STEP, len(rows.all))))
        tokens = int(rows.lengths[drawn].sum())
        drift = 0.0
        for some in rows.micro_batches(drawn):
            scores = self._scorer.score(rows.answers_at(some), since=self._outline[rows.actions(some)])
            assert scores.own_loss is not None
            share = scores.own_loss.sum() / tokens
            optimizer.accumulate(pace.hold * pull(scores.own_loss.mean().item(), pace.rate) * share)
            drift += share.item()
        return drift


def pull(drift: float, pace: float) -> float:
    """The weight of the anchors' KL, where `pace` is the rate's multiple.

    Near the base, a pull that grew with the rate would overshoot, and so itself cause drift. Further off
    there is room for it, and a hard task keeps the rate high for long enough to need it.
    """
    return _WEIGHT * min(1.0, max(1.0, drift / _SMALL_DRIFT) / pace)
