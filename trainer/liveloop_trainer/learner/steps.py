"""The optimiser's steps through a lesson, under the guards."""

import math
import random
import time
from statistics import fmean
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Scores
from liveloop_trainer.algorithms.tasks import worst
from liveloop_trainer.learner.loss import Gradient, Objective
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.progress import Journal, Progress
from liveloop_trainer.learner.result import Refusal
from liveloop_trainer.learner.rows import ForwardPass
from liveloop_trainer.lesson import Lesson

_TARGET_MARGIN = 1.5
_SHORTEST_SHARE = 0.25
NON_FINITE = "it met non-finite numbers"


class Descent:
    """Every method may raise a Refusal, and then leaves the weights for its caller to restore."""

    def __init__(
        self, lesson: Lesson, optimizer: AnyOptimizer, config: UpdateConfig, journal: Journal, began: float
    ) -> None:
        self.progress, self.stop_reason = Progress(), "completed"
        self.latest: ForwardPass | None = None  # the audit of the present weights
        self.moved_far = False  # a lone step, by more than a screen lets pass
        self._lesson, self._optimizer, self._config, self._journal = lesson, optimizer, config, journal
        self._objective = Objective(lesson, optimizer, config)
        self._began, self._saved = began, time.monotonic()
        self._rate = 0.0

    def whole_gradient(self, start: Scores | None) -> Gradient:
        """For an update of one step. With no `start`, this pass through the model serves as that too."""
        if not (gradient := self._objective.accumulate(self._lesson.taught, start, self._is_late)):
            raise self._too_slow()
        return gradient

    def step_once(self, gradient: Gradient, start: Scores, decisions: int, may_screen: bool) -> None:
        """A lone step cannot stop early, so one that goes too far is shortened before it is judged.

        A screen reads an eighth of the batch, and spares the audit if that has moved little.
        """
        self._set_rate(decisions)
        self._step(gradient)
        self.progress.passes_completed = 1
        taught, safe_kl = self._lesson.taught, self._config.reject_kl / 3
        if may_screen:
            screen = self._lesson.material.forward(taught[:: min(8, max(1, len(taught) // 4))], start)
            if _largest_kl(screen) <= safe_kl:
                self.progress.passes.append(_figures(screen))
                return
        self.moved_far = (kl := _largest_kl(self._read(start))) > safe_kl
        if kl > self._config.reject_kl:
            share = max(_SHORTEST_SHARE, math.sqrt(safe_kl / kl))  # a KL grows as the square of the step
            self._optimizer.take_back(1 - share)
            self._rate, self.latest, self.stop_reason = self._rate * share, None, "shortened"
        self.progress.passes.append(_figures(self._audit(start)))

    def run(self, start: Scores, decisions: int, seed: str) -> None:
        self._set_rate(decisions)
        self._optimizer.reset_momentum()
        if recalled := self._journal.recall():
            self._resume(*recalled)
        progress = self.progress
        while progress.passes_completed < self._config.passes and self.stop_reason == "completed":
            if not progress.completed:
                progress.remaining = self._shuffle(f"{seed}:{progress.passes_completed}")
            while progress.remaining and self._take_minibatch(start):
                progress.completed += progress.remaining.pop(0)
                self._checkpoint()
            if not progress.grad_norms:
                raise self._too_slow()
            if progress.completed:
                self._end_pass(start)

    def report(self) -> dict[str, Any]:
        progress = self.progress
        return {
            "learning_rate": self._rate,
            "stop_reason": self.stop_reason,
            "passes_completed": progress.passes_completed,
            "passes": progress.passes,
            "audits": progress.audits,
            "kl": fmean(progress.passes[-1]["kl"].values()) if progress.passes else None,
            "grad_norms": progress.grad_norms,
            "clip_fraction": progress.clipped / max(1, progress.actions),
        }

    def _take_minibatch(self, start: Scores) -> bool:
        """Says whether it was stepped on. Its own forward pass shows how far the earlier steps have moved."""
        gradient = self._objective.accumulate(torch.tensor(self.progress.remaining[0]), start, self._is_late)
        if not gradient:
            self.stop_reason = "deadline"
        elif self.progress.grad_norms and self._limit_passed(gradient.reading):
            self.stop_reason = self._limit_passed(self._audit(start)) or self.stop_reason
        if not gradient or self.stop_reason != "completed":
            self._optimizer.discard()
            return False
        self._step(gradient)
        return True

    def _step(self, gradient: Gradient) -> None:
        progress, reading = self.progress, gradient.reading
        norm = self._optimizer.step(self._rate, self._config.max_grad_norm)
        self.latest = None
        progress.grad_norms.append(norm)
        progress.clipped += gradient.clipped
        progress.actions += gradient.actions
        self._journal.note_step(
            {
                "pass": progress.passes_completed + 1,
                "step": len(progress.grad_norms),
                "answers": len(reading.rows),
                "loss": gradient.loss,
                "kl": fmean(reading.by_task(reading.scores.moved).values()),
                "entropy": fmean(reading.by_task(reading.scores.entropy).values()),
                "clip_fraction": gradient.clipped / max(1, gradient.actions),
                "grad_norm": norm,
            }
        )
        if not (math.isfinite(norm + gradient.loss) and self._optimizer.is_finite()):
            raise Refusal(NON_FINITE)

    def _end_pass(self, start: Scores) -> None:
        progress = self.progress
        progress.passes_completed += not progress.remaining
        progress.completed = []
        progress.passes.append(_figures(reading := self._audit(start)))
        if progress.passes_completed < self._config.passes and self.stop_reason == "completed":
            self.stop_reason = self._limit_passed(reading) or self.stop_reason

    def _read(self, start: Scores) -> ForwardPass:
        """The whole batch, under the present weights."""
        if not self.latest:
            self.latest = self._lesson.material.forward(self._lesson.taught, start)
            self.progress.audits += 1
        return self.latest

    def _audit(self, start: Scores) -> ForwardPass:
        reading = self._read(start)
        task, kl = worst(reading.by_task(reading.scores.moved))
        if not kl <= self._config.reject_kl or not reading.scores.logprobs.isfinite().all():
            self.progress.passes.append(_figures(reading))
            moved = f"it moved the policy by a KL of {kl:.2g} in the task {task!r}; lower train.learning_rate"
            raise Refusal(moved if kl > self._config.reject_kl else NON_FINITE)
        return reading

    def _limit_passed(self, reading: ForwardPass) -> str | None:
        kl = reading.by_task(reading.scores.moved)
        if not fmean(kl.values()) <= _TARGET_MARGIN * self._config.target_kl:
            return "target_kl"
        if (largest := worst(kl)[1]) > self._config.task_kl:
            return "task_kl"
        return "reject_kl" if largest > self._config.reject_kl else None

    def _shuffle(self, seed: str) -> list[list[int]]:
        rows = self._lesson.taught.tolist()
        random.Random(seed).shuffle(rows)
        count = min(self._config.minibatches, len(rows))
        return [rows[at::count] for at in range(count)]

    def _set_rate(self, decisions: int) -> None:
        # Adam's steps are as long for two answers as for a full batch, which is far less noisy.
        self._rate = self._config.learning_rate * min(1.0, decisions / self._config.batch_size)

    def _is_late(self) -> bool:
        return time.monotonic() - self._began > self._config.deadline

    def _too_slow(self) -> Refusal:
        return Refusal("train.deadline passed before its first step; raise that, or lower train.batch_size")

    def _checkpoint(self) -> None:
        is_last = not self.progress.remaining and self.progress.passes_completed + 1 == self._config.passes
        if not is_last and time.monotonic() - self._saved >= self._config.checkpoint_interval:
            self.progress.seconds = time.monotonic() - self._began
            self._journal.save(self.progress, self._optimizer.checkpoint())
            self._saved = time.monotonic()

    def _resume(self, progress: Progress, tensors: dict[str, torch.Tensor]) -> None:
        self._optimizer.resume(tensors)
        self.progress, self._began = progress, time.monotonic() - progress.seconds


def _largest_kl(reading: ForwardPass) -> float:
    return worst(reading.by_task(reading.scores.moved))[1]


def _figures(reading: ForwardPass) -> dict[str, dict[str, float]]:
    return {"kl": reading.by_task(reading.scores.moved), "entropy": reading.by_task(reading.scores.entropy)}
