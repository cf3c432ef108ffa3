"""The gradient of a lesson's loss over some of its rows, one micro-batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Scores
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.losses import LossInput, preference, regularisers
from liveloop_trainer.algorithms.ragged import answer_sums
from liveloop_trainer.learner.memory import within_memory
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.rows import ForwardPass
from liveloop_trainer.lesson import Lesson, is_kept


@dataclass(frozen=True)
class Gradient:
    """What was seen on the way. The gradient itself is in the optimiser."""

    reading: ForwardPass
    loss: float
    clipped: int
    actions: int  # of rewarded answers


class Objective:
    def __init__(self, lesson: Lesson, optimizer: AnyOptimizer, config: UpdateConfig) -> None:
        self._lesson, self._material = lesson, lesson.material
        self._optimizer, self._config = optimizer, config

    def accumulate(
        self, rows: torch.Tensor, start: Scores | None, is_late: Callable[[], bool]
    ) -> Gradient | None:
        """An estimate for the whole lesson, or None if time ran out. With no `start`, this is the start."""
        answers = self._material.answers_at(rows)
        return within_memory(self._material.scorer, answers, lambda: self._attempt(rows, start, is_late))

    def _attempt(
        self, rows: torch.Tensor, start: Scores | None, is_late: Callable[[], bool]
    ) -> Gradient | None:
        self._optimizer.discard()
        material, scale = self._material, len(self._lesson.taught) / len(rows)
        is_edit = rows >= len(material.rewarded)
        parts, total, clipped = [], 0.0, 0
        for score, its_rows in ((self._score_rewarded, rows[~is_edit]), (self._score_edits, rows[is_edit])):
            for part in material.micro_batches(its_rows):
                if is_late():
                    return None
                scored, scores, loss, its_clipped = score(part, start)
                self._optimizer.accumulate(loss * scale)
                parts.append((scored, scores))
                total, clipped = total + loss.item() * scale, clipped + its_clipped
        return Gradient(material.collect(parts), total, clipped, int(material.lengths[rows[~is_edit]].sum()))

    def _score_rewarded(
        self, rows: torch.Tensor, start: Scores | None
    ) -> tuple[torch.Tensor, Scores, torch.Tensor, int]:
        material, config, actions = self._material, self._config, self._material.actions(rows)
        with torch.no_grad():
            base = material.score(rows, base=True).logprobs if config.kl_penalty else None
        scores = material.score(rows, start)
        logprobs = scores.logprobs
        before = logprobs.detach() if start is None else start.logprobs[actions].to(logprobs)
        inputs = LossInput(
            logprobs,
            before,
            material.behaviour[actions].to(logprobs),
            material.lengths[rows].to(logprobs.device),
            self._lesson.action_advantages[actions].to(logprobs),
        )
        loss, mass = ALGORITHMS[config.algorithm].loss(inputs, config), self._lesson.action_mass[actions]
        if start is None:
            mass = mass * is_kept(material.staleness(scores, rows), config).repeat_interleave(
                material.lengths[rows]
            )
        terms = loss.terms + regularisers(inputs, scores.entropy, base, config)
        terms = terms if scores.own_loss is None else terms + scores.own_loss
        return rows, scores, mass.to(terms) @ terms, int(loss.clipped.sum())

    def _score_edits(
        self, rows: torch.Tensor, start: Scores | None
    ) -> tuple[torch.Tensor, Scores, torch.Tensor, int]:
        assert start is not None
        material, is_preference = self._material, self._config.correction_loss == "preference"
        scored = torch.cat([rows, rows + len(material.edits)]) if is_preference else rows
        scores = material.score(scored, start)
        before = start.logprobs[material.actions(scored)].to(scores.logprobs) if is_preference else 0
        gains = scores.logprobs - before - (0 if scores.own_loss is None else scores.own_loss)
        totals = answer_sums(gains, material.lengths[scored])
        terms = preference(*totals.chunk(2)) if is_preference else -totals
        return scored, scores, self._lesson.mass[rows].to(terms) @ terms, 0
