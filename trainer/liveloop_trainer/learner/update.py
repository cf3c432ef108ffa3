"""Rewarded answers in, weights out. Nothing here knows of Redis, the store or a model family."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.critic import CRITIC
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.advantages import standardise
from liveloop_trainer.checks.parity import measure_parity
from liveloop_trainer.checks.screening import SCORING_ERRORS
from liveloop_trainer.learner.checkpoint import ONE_PROCESS, Checkpointer
from liveloop_trainer.learner.critic import Critic
from liveloop_trainer.learner.loss import Gradient
from liveloop_trainer.learner.progress import Journal
from liveloop_trainer.learner.result import PUBLISHED, Refusal, UpdateResult
from liveloop_trainer.learner.rows import ForwardPass, Rows
from liveloop_trainer.learner.steps import NON_FINITE, Descent
from liveloop_trainer.learner.values import refit, starting_values
from liveloop_trainer.lesson import Lesson, Material, is_kept, plan
from liveloop_trainer.segment_credit import is_terminal, rewards_of

_CRITIC_STATE = f"{CRITIC}/"


class Learner:
    def __init__(
        self, scorer: Scorer, config: UpdateConfig, checkpointer: Checkpointer = ONE_PROCESS
    ) -> None:
        self.scorer, self.config, self.checkpointer = scorer, config, checkpointer
        self.history: Callable[[int], Weights | None] = lambda version: None  # earlier versions' weights
        self._moved_far = False  # then the next step is likely to as well, and to screen it is a waste
        self.restore(Weights(), {})

    def restore(self, weights: Weights, optimizer_state: Tensors) -> None:
        self.weights = weights
        self.scorer.load(weights)
        momentum = 0.0 if self.config.is_one_step else self.config.momentum
        self._optimizer = self.checkpointer.optimizer(self.scorer, optimizer_state, momentum)
        critic_state = {
            name.removeprefix(_CRITIC_STATE): tensor
            for name, tensor in optimizer_state.items()
            if name.startswith(_CRITIC_STATE)
        }
        self._critic = Critic(_critic_of(weights), critic_state)

    def optimizer_state(self) -> Tensors:
        critic_state = {_CRITIC_STATE + name: tensor for name, tensor in self._critic.optimizer_state.items()}
        return self._optimizer.state() | critic_state

    def name_version(self, version: int) -> None:
        """Give the weights that the last update made their number."""
        self.weights = Weights(version, self.weights.components)

    def forward_under(self, weights: Weights, of: Rows, rows: torch.Tensor) -> ForwardPass:
        if weights is self.weights:
            return of.forward(rows)
        try:
            self.scorer.load(weights)
            return of.forward(rows)
        finally:
            self.scorer.load(self.weights)

    def update(self, samples: Sequence[Sample], journal: Journal | None = None) -> UpdateResult:
        """Unless its outcome is `published`, the weights and the optimiser's state are as they were."""
        if not _may_teach(samples):
            return UpdateResult("no_signal", ["no_signal"] * len(samples))
        optimizer_state, update = (
            self.optimizer_state(),
            UpdateResult("no_signal", ["no_signal"] * len(samples)),
        )
        try:
            self._learn(Material(self.scorer, samples, self.config), update, journal or Journal())
        except Refusal as refusal:
            refusal.enter(update)
        except FloatingPointError:
            Refusal(NON_FINITE).enter(update)
        except SCORING_ERRORS as error:  # out of memory, most often
            Refusal(" ".join(str(error).split())[:300]).enter(update)
        if update.outcome == PUBLISHED:
            critic = {CRITIC: ComponentWeights(self._critic.tensors)} if self._critic.tensors else {}
            self.weights = Weights(self.weights.version, self.scorer.weights() | critic)
        else:
            self.restore(self.weights, optimizer_state)
        return update

    def _learn(self, material: Material, update: UpdateResult, journal: Journal) -> None:
        """Fills in `update` as it goes, so that a refusal's report holds all that was known by then."""
        began, config = time.monotonic(), self.config
        self._require_on_policy(material)
        is_as_served = not self.scorer.observe(material.answers)
        has_critic = ALGORITHMS[config.algorithm].has_critic
        # The plainest lesson is planned with no reading, which saves a pass through the model.
        is_mixed = len(material.task_names) > 1 or len(material.edits)
        start = material.forward(material.all) if has_critic or is_mixed or not config.is_one_step else None
        look_back = partial(self._look_back, start)
        values = starting_values(material, start, self._critic.tensors, look_back, config)
        lesson = plan(material, start.scores if start else None, values, config)
        descent, gradient = Descent(lesson, self._optimizer, config, journal, began), None
        if not start:
            if not len(lesson.taught):
                return
            start = (gradient := descent.whole_gradient(None)).reading
        lesson, fresh = self._check_start(lesson, start, update, is_as_served)
        used = lesson.taught
        if len(used):
            self._descend(descent, lesson, start, gradient, update)
        elif self.scorer.is_stepwise and (lesson.targets != lesson.values).any():
            used = fresh  # the actor has nothing to learn, but the critic has
        if has_critic and len(used):
            rows, after = used[used < len(material.rewarded)], descent.latest or start
            self._critic, update.report["critic"] = refit(self._critic, lesson, rows, after, config)
        if len(lesson.taught) or update.report.get("critic", {}).get("outcome") == "fitted":
            for position in material.positions[used].tolist():
                update.fates[position] = "trained"
            update.outcome, update.probes = PUBLISHED, self._probes()

    def _descend(
        self,
        descent: Descent,
        lesson: Lesson,
        start: ForwardPass,
        gradient: Gradient | None,
        update: UpdateResult,
    ) -> None:
        try:
            if self.config.is_one_step:
                may_screen = bool(gradient) and not self._moved_far
                gradient = gradient or descent.whole_gradient(start.scores)
                descent.step_once(gradient, start.scores, lesson.size, may_screen)
                self._moved_far = descent.moved_far
            else:
                descent.run(start.scores, lesson.size, f"{self.config.seed}:{self.weights.version}")
        finally:
            update.report |= descent.report()

    def _require_on_policy(self, material: Material) -> None:
        versions = {version for sample in material.rewarded_samples for version in sample.answer.versions}
        if self.config.strict_on_policy and (others := versions - {self.weights.version}):
            reason = f"train.strict_on_policy is set, and it has answers of version {min(others)}"
            raise Refusal(f"{reason} where {self.weights.version} is being trained", "off_policy")

    def _check_start(
        self, lesson: Lesson, start: ForwardPass, update: UpdateResult, is_as_served: bool
    ) -> tuple[Lesson, torch.Tensor]:
        """Audit the batch before the first step. Returns the lesson less what is stale, and what is not."""
        material, rows = lesson.material, lesson.material.rewarded
        kept = is_kept(material.staleness(start.scores), self.config)
        lesson = lesson.without(rows[~kept])
        update.details = lesson.details()
        update.report |= lesson.report(start.scores, self.config)
        update.report["entropy"] = fmean(start.by_task(start.scores.entropy).values())
        if is_as_served and (parity := measure_parity({self.weights.version: start}, self.config)):
            update.report |= parity.figures
            if not parity.passed:
                raise parity.refusal()
        for position in material.positions[rows[~kept]].tolist():
            update.outcome, update.fates[position] = "stale", "stale"
        return lesson, rows[kept]

    def _look_back(
        self, start: ForwardPass | None, version: int, rows: torch.Tensor
    ) -> tuple[Tensors, torch.Tensor]:
        """A version with no critic borrows the present one: a 0 beside real values drowns the rewards."""
        assert start
        earlier = self.history(version) if version != self.weights.version else None
        if earlier and (critic := _critic_of(earlier)):
            return critic, self.forward_under(earlier, start.of, rows).scores.features
        return self._critic.tensors, start.scores.features[rows]

    def _probes(self) -> list[Record]:
        probes = self.scorer.probes()
        rows = Rows(self.scorer, list(map(Answer, probes)))
        scored = rows.forward(rows.all).scores.logprobs.split(rows.lengths.tolist())
        for probe, logprobs in zip(probes, scored, strict=True):
            probe.outputs[0].logprobs[:] = logprobs.tolist()
        return probes


def _may_teach(samples: Sequence[Sample]) -> bool:
    """Equal rewards teach nothing, unless they are steps of episodes that may yet differ in length."""
    rewards = torch.tensor([s.reward for s in samples if s.reward is not None], dtype=torch.float64)
    has_more = any(s.correction or len(rewards_of(s)) > 1 or not is_terminal(s) for s in samples)
    return has_more or bool(standardise(rewards).any())


def _critic_of(weights: Weights) -> Tensors:
    return weights.components[CRITIC].tensors if CRITIC in weights.components else {}
