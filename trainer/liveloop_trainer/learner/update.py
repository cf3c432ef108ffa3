"""The learner, and one update from top to bottom: review, the policy gradient, and then the fit."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.critic import CRITIC
from liveloop_policies.interfaces import Scorer
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.user_loss import load_loss
from liveloop_trainer.checks.guards import (
    NON_FINITE,
    REJECTED,
    Refusal,
    is_stale,
    measure_parity,
    require_on_policy,
    require_within_reject_kl,
)
from liveloop_trainer.checks.screening import SCORING_ERRORS
from liveloop_trainer.feedback.history import LIMITED, FeedbackHistory
from liveloop_trainer.fitting.anchoring import Anchoring
from liveloop_trainer.fitting.fit import Fit, parity_of
from liveloop_trainer.fitting.plan import CONSULTED, Plan, kept_wanted, make_plan
from liveloop_trainer.fitting.terms import Model, Router, Term
from liveloop_trainer.learner.advantages import Advantages, compute_advantages
from liveloop_trainer.learner.checkpoint import ONE_PROCESS, Checkpointer
from liveloop_trainer.learner.loss import Objective, answer_shares, weigh_loss
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.result import NO_SIGNAL, PUBLISHED, UpdateResult, batch_details, batch_figures
from liveloop_trainer.learner.rows import ForwardPass, Rows
from liveloop_trainer.learner.steps import Journal, Steps
from liveloop_trainer.learner.values import Critic, refit_critic, starting_values

_CRITIC_STATE = f"{CRITIC}/"  # its optimiser's tensors, among the actor's

DrawKept = Callable[[int], Sequence[Sample]]  # up to so many of the archive's examples


class Learner:
    """The weights in training, with all else that a version stores so that training can go on from it."""

    weights: Weights
    _optimizer: AnyOptimizer
    _critic: Critic
    _anchoring: Anchoring

    def __init__(
        self, scorer: Scorer, config: UpdateConfig, checkpointer: Checkpointer = ONE_PROCESS
    ) -> None:
        self.scorer = scorer
        self.config = config
        self.checkpointer = checkpointer
        self.history: Callable[[int], Weights | None] = lambda version: None  # earlier versions' weights
        self.feedback = FeedbackHistory()
        self._user_loss = load_loss(config) if config.loss else None
        self._moved_far = False  # then the next step is likely to as well, and a spot check of it is a waste
        self.restore(Weights(), {})

    def update(
        self, samples: Sequence[Sample], journal: Journal | None = None, draw_kept: DrawKept | None = None
    ) -> UpdateResult:
        """Unless the outcome is `published`, the weights and the optimiser's state are as they were.

        Without `draw_kept`, nothing is replayed.
        """
        began = time.monotonic()
        journal = journal or Journal()

        # The feedback is weighed against what the policy has had, and from whom.
        review = self.feedback.review(samples, self.config)
        self.feedback = review.history
        if samples and not review.samples:
            return UpdateResult(LIMITED, [LIMITED] * len(samples))

        router = Router(self.scorer.recipe, self.feedback, self.config)
        result = self._learn(review.samples, router, draw_kept, journal, began)
        result.rewards = {at: own.reward for at, own in zip(review.positions, review.samples, strict=True)}
        return result.placed(review.positions, len(samples), others=LIMITED)

    def _learn(
        self,
        samples: Sequence[Sample],
        router: Router,
        draw_kept: DrawKept | None,
        journal: Journal,
        began: float,
    ) -> UpdateResult:
        left = router.for_gradient(samples)
        fresh = router.fresh_terms(samples)
        if left and fresh:  # once the gradient has moved the weights, the log cannot be held against them
            with suppress(*SCORING_ERRORS):  # the fit will meet them too
                parity = parity_of(fresh, self.scorer, self.weights.version, self.config)
                if parity and not parity.passed:
                    result = UpdateResult(NO_SIGNAL, [NO_SIGNAL] * len(samples), dict(parity.figures))
                    result.refuse(parity.refusal())
                    return result

        result = self._follow_gradient(list(left.values()), journal, began)
        result = result.placed(list(left), len(samples), others=NO_SIGNAL)
        has_moved = result.outcome == PUBLISHED
        fresh = [term for term in fresh if has_moved or not term.is_learned]
        if not fresh:
            return result
        for plan in self._plans(router, fresh, draw_kept):
            fitted = self._fit(plan, len(samples), not has_moved, journal, began)
            if REJECTED not in fitted.fates:
                break
        return replace(result.joined(fitted), levels=router.levels)

    def _plans(self, router: Router, fresh: list[Term], draw_kept: DrawKept | None) -> Iterator[Plan]:
        """The second is for when the first is refused, which a kept example may be to blame for."""
        replays = self.config.replays if draw_kept else 0.0
        is_resting = bool(self.feedback.replay.resting)
        wanted = kept_wanted(fresh, replays, is_resting)
        has_choices = any(term.model is Model.ONE_RIGHT for term in fresh)
        drawn = draw_kept(max(wanted, CONSULTED * has_choices)) if draw_kept and wanted else []
        kept, others = router.kept_terms(drawn[:wanted]), router.kept_terms(drawn[wanted:])
        yield make_plan(fresh, kept, replays, self.config, self._seed, is_resting, others)
        if kept:
            yield make_plan(fresh, [], 0.0, self.config, self._seed)

    def _fit(
        self, plan: Plan, samples: int, is_as_served: bool, journal: Journal, began: float
    ) -> UpdateResult:
        result = UpdateResult(NO_SIGNAL, [NO_SIGNAL] * samples)
        if not plan.mixed:
            return result
        own = {term.position for term in plan.terms if term.position is not None and not term.is_learned}
        others = dict.fromkeys(set(range(samples)) - own, NO_SIGNAL)
        with self._undone_unless_published(TrainBatch(dropped=others), result) as undo:
            fit = Fit(
                plan=plan,
                scorer=self.scorer,
                anchoring=self._anchoring,
                config=self.config,
                journal=journal,
                served_version=self.weights.version if is_as_served else None,
                is_untrained=not self.weights.components,
                under_base=partial(self.forward_under, Weights()),
                deadline=began + self.config.deadline,
                seed=self._seed,
            )
            self.feedback = fit.run(self._optimizer, undo, self.feedback, result)
            result.mark("trained", list(own))
            result.replayed = [term.sample for term in plan.used if term.position is None]
            result.probes = self.scorer.probes()
            result.outcome = PUBLISHED
        return result

    @property
    def _seed(self) -> str:
        return f"{self.config.seed}:{self.weights.version}"

    def _follow_gradient(self, samples: Sequence[Sample], journal: Journal, began: float) -> UpdateResult:
        config = self.config
        version = self.weights.version
        algorithm = ALGORITHMS[config.algorithm]

        # 1. Screen. The family makes the batch, and leaves it empty if the feedback holds no signal.
        batch = self.scorer.recipe.make_batch(samples, config, version)
        result = UpdateResult.untrained(batch, len(samples))
        if not batch.rows:
            return result

        with self._undone_unless_published(batch, result):
            require_on_policy(batch, version, config)
            # A new normalisation of the inputs changes the policy, which the log then cannot vouch for.
            is_as_served = not self.scorer.observe(batch.answers)
            rows = Rows(self.scorer, batch.answers)
            first_pass = rows.forward(rows.all) if _needs_first_pass(batch, rows, config) else None

            # 2. Advantages, from the rewards and the critic's values.
            values = torch.zeros(len(batch.rewarded), dtype=torch.float64)
            if algorithm.has_critic and first_pass and batch.rewarded:
                values = starting_values(batch, first_pass, self._critic.tensors, self._critic_at, config)
            shares = answer_shares(batch, rows, first_pass, config)
            advantages = compute_advantages(batch, rows, first_pass, shares, values, config)

            # 3. Loss. Its weights give each task an equal say, and no user more than their share.
            weights = weigh_loss(batch, rows, shares, advantages, config)
            loss = self._user_loss or algorithm.loss
            objective = Objective(batch, rows, advantages, weights, loss, self._optimizer, config)
            steps = Steps(objective, self._optimizer, config, journal, began)
            if first_pass:
                gradient = None
                old = first_pass
            elif len(weights.nonzero_rows):
                # A single-step update takes its old log-probabilities from the gradient's own forward pass.
                gradient = steps.whole_gradient(None)
                old = gradient.forward
            else:
                return result

            # Before any step: leave out what is stale, and hold the server's probabilities against ours.
            stale = is_stale(rows, batch.rewarded_rows, old.scores, config)
            fresh = weights.without(batch.rewarded_rows[stale], advantages)
            result.details = batch_details(batch, fresh, advantages)
            result.report |= batch_figures(batch, fresh, advantages, old, config)
            parity = measure_parity({version: old}, config) if is_as_served else None
            if parity:
                result.report |= parity.figures
                if not parity.passed:
                    raise parity.refusal()
            result.mark("stale", batch.positions(batch.rewarded_rows[stale]))

            # 4. Steps. They stop early at a KL limit or at the deadline.
            trained = fresh.nonzero_rows
            new = old
            if len(trained):
                rate = _learning_rate(batch, samples, trained, config)
                try:
                    if config.is_one_step:
                        may_spot_check = gradient is not None and not self._moved_far
                        new = steps.take_one(rate, old, gradient, may_spot_check)
                    else:
                        new = steps.take_all(rate, old, seed=self._seed)
                finally:
                    result.report |= steps.report()

                # 5. Audit. An update that has moved any task too far is refused, and so undone.
                require_within_reject_kl(new, config.reject_kl)
                self._moved_far = steps.moved_far

            # The critic is fitted last, to the features of the actor that it will be served beside.
            used = trained if len(trained) else _rows_for_critic_alone(batch, stale, advantages)
            is_fitted = False
            if algorithm.has_critic and len(used):
                self._critic, figures = refit_critic(self._critic, batch, advantages, used, new, config)
                result.report["critic"] = figures
                is_fitted = figures["outcome"] == "fitted"

            # 6. Result. `commit.py` makes a version of it.
            if len(trained) or is_fitted:
                result.mark("trained", [*batch.positions(used), *batch.pooled])
                result.probes = self.scorer.probes()
                result.outcome = PUBLISHED
        return result

    @contextmanager
    def _undone_unless_published(
        self, batch: TrainBatch, result: UpdateResult
    ) -> Iterator[Callable[[], AnyOptimizer]]:
        """Turns a Refusal into the result's outcome. Its report keeps all that was known by then."""
        optimizer_state = self._optimizer.state()
        critic = self._critic
        anchoring = self._anchoring.state()

        def undo() -> AnyOptimizer:
            self._load(self.weights, optimizer_state)
            self._critic = critic
            return self._optimizer

        try:
            yield undo
        except Refusal as refusal:
            result.refuse(refusal, spared=batch.dropped)
        except FloatingPointError:
            result.refuse(Refusal(NON_FINITE), spared=batch.dropped)
        except SCORING_ERRORS as error:  # out of memory, most often
            result.refuse(Refusal(" ".join(str(error).split())[:300]), spared=batch.dropped)

        if result.outcome == PUBLISHED:
            components = self.scorer.weights()
            if self._critic.tensors:
                components[CRITIC] = ComponentWeights(self._critic.tensors)
            self.weights = Weights(self.weights.version, components)
        else:
            undo()
            self._anchoring = Anchoring(self.scorer, anchoring)
        result.report |= self.scorer.recipe.conclude(batch, result.outcome == PUBLISHED)

    def name_version(self, version: int) -> None:
        """Give the weights that the last update made their number."""
        self.weights = Weights(version, self.weights.components)

    def optimizer_state(self) -> Tensors:
        """All that a version stores beside its weights: the actor's, the critic's and the recipe's."""
        critic_state = {_CRITIC_STATE + name: tensor for name, tensor in self._critic.optimizer_state.items()}
        return self._optimizer.state() | critic_state | self._anchoring.state() | self.scorer.recipe.state()

    def restore(self, weights: Weights, optimizer_state: Tensors) -> None:
        self._load(weights, optimizer_state)
        critic_state = {
            name.removeprefix(_CRITIC_STATE): tensor
            for name, tensor in optimizer_state.items()
            if name.startswith(_CRITIC_STATE)
        }
        self._critic = Critic(_critic_of(weights), critic_state)
        self._anchoring = Anchoring(self.scorer, optimizer_state)
        self.scorer.recipe.restore(optimizer_state)

    def forward_under(self, weights: Weights, rows: Rows, which: torch.Tensor) -> ForwardPass:
        """A pass under other weights, after which the learner's own are back."""
        if weights is self.weights:
            return rows.forward(which)
        try:
            self.scorer.load(weights)
            return rows.forward(which)
        finally:
            self.scorer.load(self.weights)

    def _load(self, weights: Weights, optimizer_state: Tensors) -> None:
        self.weights = weights
        self.scorer.load(weights)
        momentum = 0.0 if self.config.is_one_step else self.config.momentum
        is_compact = self.config.trains_whole_model
        self._optimizer = self.checkpointer.optimizer(self.scorer, optimizer_state, momentum, is_compact)

    def _critic_at(
        self, version: int, present: ForwardPass, which: torch.Tensor
    ) -> tuple[Tensors, torch.Tensor]:
        """That version's critic, and the features that it would have read of these rows.

        A version with no critic borrows the present one: a 0 beside real values drowns the rewards.
        """
        earlier = self.history(version) if version != self.weights.version else None
        if earlier and _critic_of(earlier):
            return _critic_of(earlier), self.forward_under(earlier, present.of, which).scores.features
        return self._critic.tensors, present.scores.features[which]


def _needs_first_pass(batch: TrainBatch, rows: Rows, config: UpdateConfig) -> bool:
    """One step on the rewards of one task can be weighed without it, which saves a pass through the model."""
    is_mixed = len(rows.task_names) > 1 or bool(batch.imitated)
    return is_mixed or ALGORITHMS[config.algorithm].has_critic or not config.is_one_step


def _learning_rate(
    batch: TrainBatch, samples: Sequence[Sample], trained: torch.Tensor, config: UpdateConfig
) -> float:
    # Adam's steps are as long for two answers as for a full batch, which is far less noisy.
    fullness = min(1.0, batch.size(trained) / (batch.full_size or config.batch_size))
    # Of a step that n answers share, each gets about its advantage over the root of n, and a revision must
    # undo that. Two full steps undo and reverse a whole batch.
    own = [samples[position] for position in set(batch.positions(trained))]
    missed_steps = max(1, config.minibatches / len(trained))  # few rows cannot fill every minibatch
    undoing = [
        sample.reward_weight * sample.revised.advantage * math.sqrt(sample.revised.peers * missed_steps)
        for sample in own
        if sample.revised
    ]
    return (
        config.learning_rate
        * batch.rate_scale
        * min(2.0, math.hypot(fullness, math.hypot(*undoing) / config.batch_size))
    )


def _rows_for_critic_alone(batch: TrainBatch, stale: torch.Tensor, advantages: Advantages) -> torch.Tensor:
    """Where rewards come at every step, the critic may have something to learn though the actor has not."""
    is_dense = batch.trajectories is not None and batch.trajectories.is_dense
    has_errors = bool((advantages.targets != advantages.values).any())
    return batch.rewarded_rows[~stale & (is_dense and has_errors)]


def _critic_of(weights: Weights) -> Tensors:
    return weights.components[CRITIC].tensors if CRITIC in weights.components else {}
