"""The learner, and one update from top to bottom: review, the policy gradient, and then the fit.

A family may bring an update of its own, in place of the last two.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch

from liveloop_core.config import UpdateConfig
from liveloop_core.log.fates import LIMITED, NO_SIGNAL, TRAINED
from liveloop_policies.critic import CRITIC
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_trainer.checks.guards import (
    NON_FINITE,
    REJECTED,
    Refusal,
)
from liveloop_trainer.checks.screening import SCORING_ERRORS
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.fitting.anchoring import Anchoring
from liveloop_trainer.fitting.fit import Fit, parity_of
from liveloop_trainer.fitting.plan import CONSULTED, Plan, kept_wanted, make_plan
from liveloop_trainer.fitting.terms import Model, Router, Term
from liveloop_trainer.fitting.tutor import Tutor
from liveloop_trainer.learner.checkpoint import ONE_PROCESS, Checkpointer
from liveloop_trainer.learner.gradient import PolicyGradient
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.own import run_own_update
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.rows import ForwardPass, Rows
from liveloop_trainer.learner.steps import Journal
from liveloop_trainer.learner.values import Critic
from liveloop_trainer.replay.keeper import Keeper

_CRITIC_STATE = f"{CRITIC}/"  # its optimiser's tensors, among the actor's
_HINTS_COMPARED = 32  # fewer fresh ones are compared with those among so many kept examples too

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
        self._gradient = PolicyGradient(scorer, config)
        own_update = scorer.recipe.own_update
        self.keeper = Keeper(own_update) if own_update else None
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
        influence = self.feedback.influence
        review = self.feedback.review(samples, self.config)
        self.feedback = review.history
        if samples and not review.samples:
            return UpdateResult(LIMITED, [LIMITED] * len(samples))

        if self.keeper and samples and self.keeper.family.takes(review.samples):
            # They are kept as the archive will have them: limited, but not yet judged against this batch.
            self.keeper.add_fresh(filter(None, influence.limit(samples, self.config)[0]))
            result = self._leave_to_family(review.samples, self.keeper, journal, began)
        else:
            router = Router(self.scorer.recipe, self.feedback, self.config)
            result = self._learn(review.samples, router, draw_kept, journal, began)
        result.rewards = {at: own.reward for at, own in zip(review.positions, review.samples, strict=True)}
        return result.placed(review.positions, len(samples), others=LIMITED)

    def _leave_to_family(
        self, samples: Sequence[Sample], keeper: Keeper, journal: Journal, began: float
    ) -> UpdateResult:
        left = [at for at, sample in enumerate(samples) if keeper.family.leaves(sample)]
        if not left:
            return self._run_own_update(samples, keeper, began)
        result = self._follow_gradient([samples[at] for at in left], journal, began)
        result = result.placed(left, len(samples), others=NO_SIGNAL)
        own = sorted(set(range(len(samples))).difference(left))
        if not own:
            return result
        later = self._run_own_update([samples[at] for at in own], keeper, began)
        return result.joined(later.placed(own, len(samples), others=NO_SIGNAL))

    def _run_own_update(self, samples: Sequence[Sample], keeper: Keeper, began: float) -> UpdateResult:
        result = UpdateResult(NO_SIGNAL, [NO_SIGNAL] * len(samples))
        recipe = self.scorer.recipe
        state = recipe.state()
        with self._undone_unless_published(TrainBatch(), result) as undo:
            run_own_update(
                samples,
                result,
                scorer=self.scorer,
                keeper=keeper,
                config=self.config,
                version=self.weights.version,
                began=began,
                optimizer=lambda: self._optimizer,
                undo=undo,
            )
        if result.outcome != PUBLISHED:
            recipe.restore(state)
        if result.outcome == REJECTED:
            keeper.refuse(samples)
        return result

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
        if any(term.model is Model.HINT for term in fresh):
            fresh = self._read_hints(fresh, draw_kept, result)
        if not fresh:
            return result
        for plan in self._plans(router, fresh, draw_kept):
            fitted = self._fit(plan, len(samples), not has_moved, journal, began)
            if REJECTED not in fitted.fates:
                break
        return replace(result.joined(fitted), levels=router.levels)

    def _read_hints(self, fresh: list[Term], draw_kept: DrawKept | None, result: UpdateResult) -> list[Term]:
        """Each gets its lesson, or is left out. The other feedback is learned whatever becomes of them."""
        given = sum(term.model is Model.HINT for term in fresh)
        drawn = draw_kept(_HINTS_COMPARED) if draw_kept and given < _HINTS_COMPARED else []
        kept = [sample for sample in drawn if sample.feedback]
        try:
            fresh, evidence = self._tutor.teach_fresh(fresh, kept, self.feedback.hints)
            self.feedback = replace(self.feedback, hints=evidence)
        except SCORING_ERRORS as error:
            fresh = [term for term in fresh if term.model is not Model.HINT]
            result.report["hint_error"] = _one_line(error)
        evidence = self.feedback.hints
        result.report |= {
            "hints": given,
            "hints_used": sum(term.model is Model.HINT for term in fresh),
            "hint_trust": evidence.trust,
            "hint_fit": evidence.fit.errors,
            "hint_link": evidence.link.errors,
            "hint_reading": evidence.reading,
        }
        return fresh

    @property
    def _tutor(self) -> Tutor:
        return Tutor(self.scorer, self.config, self._under_base, self._seed)

    def _under_base(self, rows: Rows, outline: torch.Tensor | None) -> ForwardPass:
        if not self.config.trains_whole_model:
            return rows.against(rows.all, outline, base=True)
        # The scorer's own base would be a second copy of the model.
        with self._loaded(Weights()):
            return rows.against(rows.all, outline)

    def _plans(self, router: Router, fresh: list[Term], draw_kept: DrawKept | None) -> Iterator[Plan]:
        """The second is for when the first is refused, which a kept example may be to blame for."""
        replays = self.config.replays if draw_kept else 0.0
        is_resting = bool(self.feedback.replay.resting)
        wanted = kept_wanted(fresh, replays, is_resting)
        has_choices = any(term.model is Model.ONE_RIGHT and term.shown.is_all_words for term in fresh)
        drawn = draw_kept(max(wanted, CONSULTED * has_choices)) if draw_kept and wanted else []
        kept = router.kept_terms(drawn[:wanted])
        try:
            kept = self._tutor.teach_kept(kept, self.feedback.hints)
        except SCORING_ERRORS:
            kept = [term for term in kept if term.model is not Model.HINT]
        others = router.kept_terms(drawn[wanted:])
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
            history = fit.run(self._optimizer, undo, self.feedback, result)
            if history is None:
                return result
            self.feedback = history
            result.mark(TRAINED, list(own))
            result.replayed = [term.sample for term in plan.used if term.position is None]
            result.probes = self.scorer.probes()
            result.outcome = PUBLISHED
        return result

    @property
    def _seed(self) -> str:
        return f"{self.config.seed}:{self.weights.version}"

    def _follow_gradient(self, samples: Sequence[Sample], journal: Journal, began: float) -> UpdateResult:
        version = self.weights.version
        # The family makes the batch, and leaves it empty if the feedback holds no signal.
        batch = self.scorer.recipe.make_batch(samples, self.config, version)
        result = UpdateResult.untrained(batch, len(samples))
        if batch.rows:
            with self._undone_unless_published(batch, result):
                self._critic = self._gradient.follow(
                    batch,
                    samples,
                    result,
                    config=self.config,
                    version=version,
                    optimizer=self._optimizer,
                    critic=self._critic,
                    critic_at=self._critic_at,
                    journal=journal,
                    began=began,
                )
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
            result.refuse(Refusal(_one_line(error)), spared=batch.dropped)

        if result.outcome == PUBLISHED:
            components = self.scorer.weights()
            if self._critic.tensors:
                components[CRITIC] = ComponentWeights(self._critic.tensors)
            self.weights = Weights(self.weights.version, components)
        else:
            undo()
            self._anchoring = Anchoring(self.scorer, anchoring)
        result.report |= self.scorer.recipe.conclude(
            batch, result.outcome == PUBLISHED, result.report, self.config
        )

    def try_alone(self, answer: Answer) -> None:
        """Raises what training on it would. The gradient takes far more memory than scoring does."""
        try:
            for part in self.scorer.recipe.parts(answer):
                scores = self.scorer.score([part])
                loss = scores.logprobs.sum() + scores.entropy.sum()
                if loss.requires_grad:
                    self._optimizer.accumulate(loss)
        finally:
            self._optimizer.discard()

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
        if self.keeper:
            self.keeper.forget_names()

    def forward_under(self, weights: Weights, rows: Rows, which: torch.Tensor) -> ForwardPass:
        """A pass under other weights, after which the learner's own are back."""
        if weights is self.weights:
            return rows.forward(which)
        with self._loaded(weights):
            return rows.forward(which)

    @contextmanager
    def _loaded(self, weights: Weights) -> Iterator[None]:
        try:
            self.scorer.load(weights)
            yield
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


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _critic_of(weights: Weights) -> Tensors:
    return weights.components[CRITIC].tensors if CRITIC in weights.components else {}
