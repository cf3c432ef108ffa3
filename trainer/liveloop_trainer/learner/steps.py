"""The optimiser's steps through a batch: one, or several passes of minibatches."""

import math
import random
import time
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Scores
from liveloop_policies.weights import Tensors
from liveloop_trainer.algorithms.losses import CLIPPED
from liveloop_trainer.checks.guards import NON_FINITE, Refusal, largest_kl, limit_passed
from liveloop_trainer.learner.loss import Gradient, Objective
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.rows import ForwardPass

_SHORTEST_SHARE = 1 / 16  # of a lone step that went too far
_AIM = 0.8  # of reject_kl, for such a step
_SPOT_CHECK_STRIDE = 8
_SPOT_CHECK_ROWS = 4  # at least
_COMPLETED = "completed"


@dataclass
class Progress:
    """Plain JSON values. With the weights and the optimiser's state, it is all that a restart needs."""

    passes_completed: int = 0
    completed: list[int] = field(default_factory=list)  # rows of the pass that is under way
    remaining: list[list[int]] = field(default_factory=list)  # its minibatches
    passes: list[dict[str, Any]] = field(default_factory=list)  # the audit that ended each
    grad_norms: list[float] = field(default_factory=list)
    clipped: int = 0
    actions: int = 0
    audits: int = 0
    seconds: float = 0.0


class Journal:
    """Who is told of each step, and keeps checkpoints. This one keeps nothing."""

    def recall(self) -> tuple[Progress, Tensors] | None:
        """Where this very update stopped, if it has been begun before."""
        return None

    def save(self, progress: Progress, tensors: Tensors) -> None: ...

    def note_step(self, event: dict[str, Any]) -> None: ...


class Steps:
    """A method that raises a Refusal leaves the weights for its caller to restore."""

    def __init__(
        self,
        objective: Objective,
        optimizer: AnyOptimizer,
        config: UpdateConfig,
        journal: Journal,
        began: float,
    ) -> None:
        self.moved_far = False  # a lone step, by more than a spot check lets pass
        self._objective = objective
        self._trained = objective.weights.nonzero_rows
        self._optimizer = optimizer
        self._config = config
        self._journal = journal
        self._began = began
        self._saved = time.monotonic()
        self._progress = Progress()
        self._stop_reason = _COMPLETED
        self._rate = 0.0
        self._measured: ForwardPass | None = None  # of the whole batch, under the present weights
        # These two are not checkpointed, so after a restart they cover the steps since.
        self._metrics = defaultdict[str, float](float)
        self._metric_actions = 0

    def whole_gradient(self, old: Scores | None) -> Gradient:
        gradient = self._objective.gradient(self._trained, old, self._is_late)
        if gradient is None:
            raise too_slow()
        return gradient

    def take_one(
        self, rate: float, old: ForwardPass, gradient: Gradient | None, may_spot_check: bool
    ) -> ForwardPass:
        """One step, on the whole gradient, which may be at hand. Returns a pass under the new weights."""
        gradient = gradient or self.whole_gradient(old.scores)
        self._rate = rate
        self._step(gradient)
        self._progress.passes_completed = 1
        safe_kl = self._config.reject_kl / 3

        # If a sample of the rows has moved little, the rest is spared its pass.
        if may_spot_check:
            stride = min(_SPOT_CHECK_STRIDE, max(1, len(self._trained) // _SPOT_CHECK_ROWS))
            sampled = old.of.forward(self._trained[::stride], old.scores)
            if largest_kl(sampled) <= safe_kl:
                return self._noted(sampled)

        # A lone step cannot stop early, so one that went too far is shortened before it is judged.
        kl = largest_kl(self._measure(old))
        self.moved_far = kl > safe_kl
        share = 1.0
        while kl > self._config.reject_kl and share > _SHORTEST_SHARE:
            # A KL grows about as the square of the step. Cutting more than it takes would waste the batch.
            shorter = max(_SHORTEST_SHARE, share * math.sqrt(_AIM * self._config.reject_kl / kl))
            self._optimizer.take_back(share - shorter)
            share = shorter
            self._rate = rate * share
            self._measured = None
            self._stop_reason = "shortened"
            kl = largest_kl(self._measure(old))
        return self._noted(self._measure(old))

    def take_all(self, rate: float, old: ForwardPass, seed: str) -> ForwardPass:
        """Every pass's minibatches, unless a limit comes first. Returns a pass under the new weights."""
        self._rate = rate
        self._optimizer.reset_momentum()
        self._resume()
        progress = self._progress
        while progress.passes_completed < self._config.passes and self._stop_reason == _COMPLETED:
            if not progress.completed:
                progress.remaining = self._minibatches(f"{seed}:{progress.passes_completed}")
            while progress.remaining and self._take_minibatch(old):
                progress.completed += progress.remaining.pop(0)
                self._checkpoint()
            if not progress.grad_norms:
                raise too_slow()
            if progress.completed:
                self._end_pass(old)
        return self._measure(old)

    def report(self) -> dict[str, Any]:
        progress = self._progress
        report = {
            "learning_rate": self._rate,
            "stop_reason": self._stop_reason,
            "passes_completed": progress.passes_completed,
            "passes": progress.passes,
            "audits": progress.audits,
            "kl": fmean(progress.passes[-1]["kl"].values()) if progress.passes else None,
            "grad_norms": progress.grad_norms,
            "clip_fraction": progress.clipped / max(1, progress.actions),
        }
        if self._metrics:
            report["loss_metrics"] = {
                name: total / self._metric_actions for name, total in self._metrics.items()
            }
        return report

    def _take_minibatch(self, old: ForwardPass) -> bool:
        """Says whether it was stepped on."""
        minibatch = torch.tensor(self._progress.remaining[0])
        gradient = self._objective.gradient(minibatch, old.scores, self._is_late)
        if gradient is None:
            self._stop_reason = "deadline"
        elif self._progress.grad_norms and limit_passed(gradient.forward, self._config):
            # Its own forward pass shows how far the earlier steps have moved. The whole batch decides.
            self._stop_reason = limit_passed(self._measure(old), self._config) or _COMPLETED
        if gradient is None or self._stop_reason != _COMPLETED:
            self._optimizer.discard()
            return False
        self._step(gradient)
        return True

    def _step(self, gradient: Gradient) -> None:
        norm = self._optimizer.step(self._rate, self._config.max_grad_norm)
        self._measured = None
        metrics = dict(gradient.metrics)
        clipped = round(metrics.pop(CLIPPED, 0))
        for name, total in metrics.items():
            self._metrics[name] += total
        self._metric_actions += gradient.actions

        progress = self._progress
        progress.grad_norms.append(norm)
        progress.clipped += clipped
        progress.actions += gradient.actions
        forward = gradient.forward
        self._journal.note_step(
            {
                "pass": progress.passes_completed + 1,
                "step": len(progress.grad_norms),
                "answers": len(forward.rows),
                "loss": gradient.loss,
                "kl": fmean(forward.by_task(forward.scores.moved).values()),
                "entropy": fmean(forward.by_task(forward.scores.entropy).values()),
                "clip_fraction": clipped / max(1, gradient.actions),
                "grad_norm": norm,
            }
        )
        if not (math.isfinite(norm + gradient.loss) and self._optimizer.is_finite()):
            raise Refusal(NON_FINITE)

    def _end_pass(self, old: ForwardPass) -> None:
        progress = self._progress
        if not progress.remaining:
            progress.passes_completed += 1
        progress.completed = []
        new = self._noted(self._measure(old))
        if progress.passes_completed < self._config.passes and self._stop_reason == _COMPLETED:
            self._stop_reason = limit_passed(new, self._config) or _COMPLETED

    def _measure(self, old: ForwardPass) -> ForwardPass:
        """The whole batch, under the present weights."""
        if self._measured is None:
            self._measured = old.of.forward(self._trained, old.scores)
            self._progress.audits += 1
        return self._measured

    def _noted(self, new: ForwardPass) -> ForwardPass:
        """Its figures end a pass in the report."""
        figures = {"kl": new.by_task(new.scores.moved), "entropy": new.by_task(new.scores.entropy)}
        self._progress.passes.append(figures)
        return new

    def _minibatches(self, seed: str) -> list[list[int]]:
        rows = self._trained.tolist()
        random.Random(seed).shuffle(rows)
        count = min(self._config.minibatches, len(rows))
        return [rows[at::count] for at in range(count)]

    def _is_late(self) -> bool:
        return time.monotonic() - self._began > self._config.deadline

    def _checkpoint(self) -> None:
        progress = self._progress
        is_last = not progress.remaining and progress.passes_completed + 1 == self._config.passes
        if not is_last and time.monotonic() - self._saved >= self._config.checkpoint_interval:
            progress.seconds = time.monotonic() - self._began
            self._journal.save(progress, self._optimizer.checkpoint())
            self._saved = time.monotonic()

    def _resume(self) -> None:
        """From the checkpoint, if this very update was begun before."""
        recalled = self._journal.recall()
        if recalled:
            self._progress, tensors = recalled
            self._optimizer.resume(tensors)
            self._began = time.monotonic() - self._progress.seconds


def too_slow() -> Refusal:
    return Refusal("train.deadline passed before its first step; raise that, or lower train.batch_size")
