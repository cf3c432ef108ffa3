"""One fit from top to bottom: parity, the likelihood, steps, audit, and what the feedback has shown."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Scorer, Whitening
from liveloop_policies.weights import Tensors, Weights
from liveloop_trainer.algorithms import likelihood as models
from liveloop_trainer.algorithms.ragged import answer_sums
from liveloop_trainer.checks.guards import Parity, largest_kl, measure_parity, require_within_reject_kl
from liveloop_trainer.feedback.evidence import ReplayEvidence
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.fitting.anchoring import Anchoring
from liveloop_trainer.fitting.objective import Likelihood
from liveloop_trainer.fitting.pace import ceiling_of, pace_of
from liveloop_trainer.fitting.plan import Plan
from liveloop_trainer.fitting.priors import priors_of
from liveloop_trainer.fitting.steps import Course, FitSteps
from liveloop_trainer.fitting.terms import Model, Term
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.result import UpdateResult
from liveloop_trainer.learner.rows import ForwardPass, Rows, within_memory
from liveloop_trainer.learner.steps import Journal

_TRIES = 4  # the last is at the lowest rate
_AIM = 0.5  # of the KL limit, for a fit that is made again
_SHORTEST_SHARE = 1 / 16  # of train.learning_rate
_WHITENED = 32  # fresh answers, whose inputs a new adapter is made to suit
_WHITENED_ANCHORS = 8
_LEAST_GAP = 1e-3  # nats from a teacher. Less is rounding, which Adam would make a full step of
_LEAST_CHANCE = 1e-30  # so that one which float32 has lost has a logarithm


@dataclass(frozen=True)
class Fit:
    """It raises a Refusal with the weights left for its caller to restore."""

    plan: Plan
    scorer: Scorer
    anchoring: Anchoring
    config: UpdateConfig
    journal: Journal
    served_version: int | None  # that the weights are, unless this update has moved them already
    is_untrained: bool
    under_base: Callable[[Rows, torch.Tensor], ForwardPass]
    deadline: float
    seed: str

    def run(
        self,
        optimizer: AnyOptimizer,
        undo: Callable[[], AnyOptimizer],
        history: FeedbackHistory,
        result: UpdateResult,
    ) -> FeedbackHistory | None:
        """Fills in the result's report and details. Returns the history with the evidence of this fit.

        None if there was nothing to learn, and no step was taken.
        """
        plan = self.plan
        answers = [term.shown.answer for term in plan.terms]
        fresh = Rows(self.scorer, answers[: plan.fresh])
        old = fresh.forward(fresh.all)
        self._require_parity(old, result)
        gaps = _teacher_gaps(plan, old)
        if gaps:
            every = torch.cat(gaps)
            result.report |= {"taught": len(gaps), "teacher_gap": every.mean().item()}
            if len(gaps) == plan.fresh and every.abs().max() < _LEAST_GAP:
                return None

        rows = Rows(self.scorer, answers)
        levels = history.scale.levels
        usual = levels.usual if levels else 0.5
        ceiling = ceiling_of(plan, history.choices)
        priors = priors_of(
            plan.consulted, _foreseen(plan, old), self.scorer.recipe, ceiling, self.config.max_user_share
        )
        trust = fmean(priors[at].trust if at in priors else 0.0 for at in range(len(plan.terms)))
        pace = pace_of(plan, history.choices, trust)
        likelihood = Likelihood(plan, self._references(rows, old), priors, usual, pace, self.config, rows)
        result.details = _details(plan, likelihood, old)
        result.report |= _figures(plan, likelihood, old)
        if priors:
            result.report["reward_model_trust"] = trust
        if result.details:
            advantages = result.details["advantages"]
            result.report |= {
                "advantage_min": advantages.min().item(),
                "advantage_max": advantages.max().item(),
            }

        anchors = self.anchoring.prepare(self.scorer.recipe.anchors(answers))
        steps = FitSteps(
            plan,
            likelihood,
            old,
            self.anchoring,
            anchors,
            self.config,
            self.journal,
            self.deadline,
            self.seed,
        )
        rate = self.config.learning_rate * pace.rate * plan.undoing
        # A choice with one right option may move by reject_kl in each step. A KL grows as the way squared.
        limit = self.config.reject_kl * (len(plan.minibatches) ** 2 if plan.is_one_right else 1)

        lowest = self.config.learning_rate * _SHORTEST_SHARE
        start = self._start(fresh, anchors)
        for tries in range(1, _TRIES + 1):
            if start.components:
                self.scorer.load(start)
            course = steps.take_all(optimizer, rate)
            new = fresh.forward(fresh.all, old.scores)
            kl = largest_kl(new)
            if not kl > limit or rate == lowest:
                break
            rate = max(lowest, rate * math.sqrt(_AIM * limit / kl)) if tries < _TRIES - 1 else lowest
            optimizer = undo()
        result.report |= _course_report(course, new, is_shortened=tries > 1)
        require_within_reject_kl(new, limit)
        history = _with_evidence(history, plan, old, course)
        if any(prior.has_changed for prior in priors.values()):  # every kept example has news again
            history = replace(history, replay=ReplayEvidence())
        return history

    def _start(self, fresh: Rows, anchors: Rows | None) -> Weights:
        """Only before the first update, after which the adapter has to stay as it was trained."""
        if not (self.is_untrained and isinstance(self.scorer, Whitening)):
            return Weights()
        chats = anchors.answers[:_WHITENED_ANCHORS] if anchors else ()
        answers = [*fresh.answers[:_WHITENED], *chats]
        return within_memory(self.scorer, answers, partial(self.scorer.whitened, answers))

    def _require_parity(self, old: ForwardPass, result: UpdateResult) -> None:
        if self.served_version is None:
            return
        parity = parity_of(
            self.plan.terms[: self.plan.fresh], self.scorer, self.served_version, self.config, old
        )
        if parity:
            result.report |= parity.figures
            if not parity.passed:
                raise parity.refusal()

    def _references(self, rows: Rows, old: ForwardPass) -> torch.Tensor:
        """An answer that another model made is measured from the base model.

        An operator's fresh rating or pick is measured from now, or an old answer would have lost its pull.
        """
        terms = self.plan.terms
        references = torch.tensor([term.shown.logged or 0.0 for term in terms], dtype=torch.float64)
        unlogged = [term.model is Model.RELATIVE and term.shown.logged is None for term in terms]
        which = torch.tensor(unlogged).nonzero()[:, 0]
        if len(which):
            logprobs = self.under_base(rows, which).scores.logprobs
            references[which] = answer_sums(logprobs.double(), rows.lengths[which])
        rated = [at for at, term in enumerate(terms[: self.plan.fresh]) if term.sample.is_rated_by_operator]
        references[rated] = answer_sums(old.scores.logprobs.double(), old.of.lengths)[rated]
        return references


def parity_of(
    fresh: Sequence[Term], scorer: Scorer, version: int, config: UpdateConfig, old: ForwardPass | None = None
) -> Parity | None:
    """`old` is a pass over the terms, which serves unless some are not fitted as they were sampled."""
    answers = {id(term.sample.answer): term.sample.answer for term in fresh if not term.is_edit}
    sampled = [answer for answer in answers.values() if answer.was_sampled and version in answer.versions]
    if not sampled:
        return None
    scored = {id(term.shown.answer) for term in fresh}
    if not (old and all(id(answer) in scored for answer in sampled)):
        rows = Rows(scorer, sampled)
        old = rows.forward(rows.all)
    return measure_parity({version: old}, config)


def _foreseen(plan: Plan, old: ForwardPass) -> list[float | None]:
    fresh = answer_sums(old.scores.logprobs.double(), old.of.lengths).tolist()
    return [*fresh, *(term.shown.logged for term in plan.consulted[plan.fresh :])]


def _with_evidence(history: FeedbackHistory, plan: Plan, old: ForwardPass, course: Course) -> FeedbackHistory:
    choices = history.choices
    logprobs = answer_sums(old.scores.logprobs.double(), old.of.lengths)
    chances = models.one_right(logprobs, torch.full_like(logprobs, models.NOISE)).tolist()
    for term, chance in zip(plan.terms, chances, strict=False):
        if term.is_verdict:
            # Of an answer that this model did not choose, it expects nothing.
            expected = chance if term.sample.answer.was_sampled else term.target
            choices = choices.after(term.target, expected, len(term.shown.options))
    replay = history.replay.after_rest(plan.fresh)
    if course.gain is not None:
        replay = replay.after_check(plan.fresh, course.gain)
    return replace(history, choices=choices, replay=replay)


def _details(plan: Plan, likelihood: Likelihood, old: ForwardPass) -> Tensors:
    """Laid out as the policy gradient's. A value is the chance of a thumb up, as the model had it."""
    rows = old.of
    terms = plan.terms[: plan.fresh]
    rated = torch.tensor([not (term.is_edit or term.is_distilled) for term in terms]).nonzero()[:, 0]
    if not len(rated):
        return {}
    values = likelihood.chances(rows.all, old.scores)[rated]
    return {
        "positions": torch.tensor([term.position for term in terms])[rated],
        "lengths": rows.lengths[rated],
        "weights": likelihood.weights[rated] / likelihood.weights.sum(),
        "behaviour_logprobs": rows.behaviour[rows.actions(rated)],
        "rewards": torch.tensor([terms[at].sample.reward for at in rated.tolist()], dtype=torch.float64),
        "values": values,
        "advantages": likelihood.targets[rated] - values,
        "targets": likelihood.targets[rated],
    }


def _figures(plan: Plan, likelihood: Likelihood, old: ForwardPass) -> dict[str, Any]:
    rows = likelihood.rows
    by_task = rows.tasks.bincount(likelihood.weights / likelihood.weights.sum()).tolist()
    showings = [at for minibatch in plan.minibatches for at in minibatch]
    return {
        "actions": len(old.scores.logprobs),
        "loss_mass": dict(zip(rows.task_names, by_task, strict=True)),
        "entropy": fmean(old.by_task(old.scores.entropy).values()),
        "replayed": sum(at >= plan.fresh for at in showings),
    }


def _teacher_gaps(plan: Plan, old: ForwardPass) -> list[torch.Tensor]:
    """For each fresh answer with a teacher's scores. At a temperature of 1, their mean is the KL to it."""
    by_answer = old.scores.logprobs.split(old.of.lengths.tolist())
    return [
        logprobs - term.lesson.sampled.clamp(min=_LEAST_CHANCE).log()
        for term, logprobs in zip(plan.terms, by_answer, strict=False)
        if term.lesson and term.lesson.sampled is not None
    ]


def _course_report(course: Course, new: ForwardPass, is_shortened: bool) -> dict[str, Any]:
    kl = new.by_task(new.scores.moved)
    return {
        "learning_rate": course.rate,
        "stop_reason": "deadline" if course.is_late else "shortened" if is_shortened else "completed",
        "passes_completed": int(not course.is_late),
        "passes": [{"kl": kl, "entropy": new.by_task(new.scores.entropy)}],
        "audits": 1,
        "kl": fmean(kl.values()),
        "grad_norms": course.grad_norms,
        "clip_fraction": 0.0,
        "held_out_gain": course.gain,
        "drift": fmean(course.drifts) if course.drifts else None,
    }
