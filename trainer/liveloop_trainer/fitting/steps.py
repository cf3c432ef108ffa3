"""The optimiser's steps through a plan."""

import math
import time
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean

import torch

from liveloop_core.config import UpdateConfig
from liveloop_trainer.checks.guards import NON_FINITE, Refusal
from liveloop_trainer.fitting.anchoring import Anchoring
from liveloop_trainer.fitting.objective import Likelihood
from liveloop_trainer.fitting.plan import MINIBATCH, Plan
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.rows import ForwardPass, Rows, within_memory
from liveloop_trainer.learner.steps import Journal, too_slow

_ANCHOR_EVERY = 2  # steps


@dataclass
class Course:
    """What was seen on the way."""

    grad_norms: list[float] = field(default_factory=list)
    drifts: list[float] = field(default_factory=list)
    gain: float | None = None  # by how much the kept examples lowered the error on the fresh ones
    rate: float = 0.0  # of the longest step
    is_late: bool = False


@dataclass(frozen=True)
class FitSteps:
    """A method that raises a Refusal leaves the weights for its caller to restore."""

    plan: Plan
    likelihood: Likelihood
    old: ForwardPass  # of the fresh terms, before any step
    anchoring: Anchoring
    anchors: Rows | None
    config: UpdateConfig
    journal: Journal
    deadline: float
    seed: str

    def take_all(self, optimizer: AnyOptimizer, rate: float) -> Course:
        course = Course()
        minibatches = self.plan.minibatches
        optimizer.reset_momentum()
        self.likelihood.begin()
        error = self._error(self.old) if self.plan.checked else 0.0
        for number, minibatch in enumerate(minibatches):
            is_fresh_part = number >= len(self.plan.checked)
            # Replay gets half of the time at most, so that the fresh examples have their turn.
            if time.monotonic() > self.deadline - (0 if is_fresh_part else self.config.deadline / 2):
                course.is_late = True
                if number == len(self.plan.checked):
                    raise too_slow()
                if is_fresh_part:
                    break
                continue
            if number == len(self.plan.checked) and course.grad_norms:
                course.gain = error - self._error(self.old.of.forward(self.old.rows))
            # The rate falls to nothing, so that the version that is served is not the last minibatch's.
            self._step(optimizer, torch.tensor(minibatch), rate * (1 - number / len(minibatches)), course)
        return course

    def _error(self, now: ForwardPass) -> float:
        """On the fresh terms, under the present weights."""
        return self.likelihood.error(now.rows, now.scores) + self.likelihood.lesson_error(now.rows)

    def _step(self, optimizer: AnyOptimizer, minibatch: torch.Tensor, rate: float, course: Course) -> None:
        rows = self.likelihood.rows
        weights = self.likelihood.weights[minibatch]
        # Adam's steps are as long for two answers as for many, and for a limited user's as for anyone's.
        fullness = math.sqrt(min(1, len(minibatch) / MINIBATCH)) * min(1, weights.mean().item())
        loss, entropy = within_memory(
            rows.scorer, rows.answers_at(minibatch), lambda: self._accumulate(optimizer, minibatch)
        )
        if self.anchors and len(course.grad_norms) % _ANCHOR_EVERY == 0:
            seed = f"{self.seed}:{len(course.grad_norms)}"
            course.drifts.append(
                self.anchoring.accumulate(self.anchors, optimizer, seed, self.likelihood.pace)
            )
        norm = optimizer.step(rate * fullness, self.config.max_grad_norm)
        course.grad_norms.append(norm)
        course.rate = max(course.rate, rate * fullness)
        figures = {
            "answers": len(minibatch),
            "loss": loss,
            "kl": None,
            "entropy": entropy,
            "clip_fraction": 0.0,
        }
        self.journal.note_step({"pass": 1, "step": len(course.grad_norms), **figures, "grad_norm": norm})
        if not (math.isfinite(norm + loss) and optimizer.is_finite()):
            raise Refusal(NON_FINITE)

    def _accumulate(self, optimizer: AnyOptimizer, minibatch: torch.Tensor) -> tuple[float, float]:
        """Returns the mean loss, and the mean entropy of an action."""
        optimizer.discard()  # an attempt that ran out of memory leaves part of a gradient
        rows = self.likelihood.rows
        total = 0.0
        entropies: list[float] = []
        is_distilled = self.likelihood.is_distilled[minibatch]
        for some in chain(*map(rows.micro_batches, (minibatch[~is_distilled], minibatch[is_distilled]))):
            if self.likelihood.is_distilled[some[0]]:
                scores, loss = self.likelihood.distil(some)
            else:
                scores = rows.score(some)
                loss = self.likelihood.loss(some, scores)
            loss = loss / self.likelihood.weights[minibatch].sum()
            optimizer.accumulate(loss)
            total += loss.item()
            entropies += scores.entropy.tolist()
        return total, fmean(entropies)
