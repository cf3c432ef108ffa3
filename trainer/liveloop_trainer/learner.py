"""Rewarded answers in, weights out. Nothing here knows of Redis, the store or a model family."""

import time
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.critic import CRITIC, values
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.advantages import standardise
from liveloop_trainer.critic import Critic, Examples, fit_critic
from liveloop_trainer.descent import NON_FINITE, Descent
from liveloop_trainer.lesson import Lesson, Material, is_kept, plan
from liveloop_trainer.optimizer import Optimizer
from liveloop_trainer.parity import measure_parity
from liveloop_trainer.progress import Journal
from liveloop_trainer.rows import Reading, Rows
from liveloop_trainer.samples import PUBLISHED, Refusal, Sample, Update

_CRITIC_STATE = f"{CRITIC}/"


class Learner:
    def __init__(self, scorer: Scorer, config: UpdateConfig) -> None:
        self.scorer, self.config = scorer, config
        self.history: Callable[[int], Weights | None] = lambda version: None  # earlier versions' weights
        self.restore(Weights(), {})

    def restore(self, weights: Weights, optimizer_state: Tensors) -> None:
        self.weights = weights
        self.scorer.load(weights)
        self._optimizer = Optimizer(self.scorer.parameters(), optimizer_state)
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

    def read_under(self, weights: Weights, of: Rows, rows: torch.Tensor) -> Reading:
        if weights is self.weights:
            return of.read(rows)
        try:
            self.scorer.load(weights)
            return of.read(rows)
        finally:
            self.scorer.load(self.weights)

    def update(self, samples: Sequence[Sample], journal: Journal | None = None) -> Update:
        """Unless its outcome is `published`, the weights and the optimiser's state are as they were."""
        rewards = [sample.reward for sample in samples if sample.reward is not None]
        has_corrections = any(sample.correction for sample in samples)
        if not has_corrections and not standardise(torch.tensor(rewards, dtype=torch.float64)).any():
            return Update("no_signal", ["no_signal"] * len(samples))
        optimizer_state, update = self.optimizer_state(), Update("no_signal", ["no_signal"] * len(samples))
        try:
            self._learn(Material(self.scorer, samples, self.config), update, journal or Journal())
        except Refusal as refusal:
            refusal.enter(update)
        except FloatingPointError:
            Refusal(NON_FINITE).enter(update)
        except RuntimeError as error:  # out of memory, most often
            Refusal(" ".join(str(error).split())[:300]).enter(update)
        if update.outcome == PUBLISHED:
            critic = {CRITIC: ComponentWeights(self._critic.tensors)} if self._critic.tensors else {}
            self.weights = Weights(self.weights.version, self.scorer.weights() | critic)
        else:
            self.restore(self.weights, optimizer_state)
        return update

    def _learn(self, material: Material, update: Update, journal: Journal) -> None:
        """Fills in `update` as it goes, so that a refusal's report holds all that was known by then."""
        began, config = time.monotonic(), self.config
        self._require_on_policy(material)
        has_critic, is_one_step = (
            ALGORITHMS[config.algorithm].has_critic,
            config.passes == config.minibatches == 1,
        )
        # The plainest lesson is planned with no reading, which saves a pass through the model.
        is_plain = (
            is_one_step and not has_critic and len(material.task_names) == 1 and not len(material.edits)
        )
        start = None if is_plain else material.read(material.all)
        lesson = plan(material, start.scores if start else None, self._values(material, start), config)
        descent, gradient = Descent(lesson, self._optimizer, config, journal, began), None
        if not start:
            if not len(lesson.taught):
                return
            start = (gradient := descent.whole_gradient(None)).reading
        if not (trained := self._check_start(lesson, start, update)):
            return
        try:
            if is_one_step:
                gradient = gradient or descent.whole_gradient(start.scores)
                descent.step_once(gradient, start.scores, len(trained), may_screen=is_plain)
            else:
                descent.run(start.scores, len(trained), f"{config.seed}:{self.weights.version}")
        finally:
            update.report |= descent.report()
        if has_critic and descent.latest:
            update.report["critic"] = self._fit_critic(lesson, descent.latest)
        for position in trained:
            update.fates[position] = "trained"
        update.outcome, update.probes = PUBLISHED, self._probes()

    def _require_on_policy(self, material: Material) -> None:
        versions = {version for sample in material.rewarded_samples for version in sample.answer.versions}
        if self.config.strict_on_policy and (others := versions - {self.weights.version}):
            reason = f"train.strict_on_policy is set, and it has answers of version {min(others)}"
            raise Refusal(f"{reason} where {self.weights.version} is being trained", "off_policy")

    def _check_start(self, lesson: Lesson, start: Reading, update: Update) -> set[int]:
        """Audit the batch before the first step. Returns the positions of the samples that teach."""
        material, rows = lesson.material, lesson.material.rewarded
        logprobs = start.scores.logprobs[material.actions(rows)]
        kept = is_kept(material.staleness(rows, logprobs), self.config)
        lesson = lesson.without(rows[~kept])
        update.details = lesson.details()
        update.report |= lesson.report(logprobs, self.config)
        update.report["entropy"] = fmean(start.by_task(start.scores.entropy).values())
        if parity := measure_parity({self.weights.version: start}, self.config):
            update.report |= parity.figures
            if not parity.passed:
                raise parity.refusal()
        for position in material.positions[rows[~kept]].tolist():
            update.outcome, update.fates[position] = "stale", "stale"
        return set(material.positions[lesson.taught].tolist())

    def _values(self, material: Material, start: Reading | None) -> torch.Tensor:
        """PPO's are frozen at request time. V-trace corrects the present critic's."""
        estimator, rows = ALGORITHMS[self.config.algorithm].estimator, material.rewarded
        found = torch.zeros(len(rows), dtype=torch.float64)
        if start and estimator == "vtrace" and self._critic.tensors:
            return values(self._critic.tensors, start.scores.features[rows]).double()
        if not start or estimator != "gae":
            return found
        unserved: dict[int, list[int]] = {}
        for row, answer in enumerate(material.answers[: len(rows)]):
            if answer.output.values:
                found[row] = answer.output.values[0]
            else:
                unserved.setdefault(answer.spans[0][0], []).append(row)
        for version, its_rows in unserved.items():
            weights = (version != self.weights.version and self.history(version)) or self.weights
            if critic := _critic_of(weights):
                if weights is self.weights:
                    features = start.scores.features[its_rows]
                else:
                    features = self.read_under(weights, material, torch.tensor(its_rows)).scores.features
                found[its_rows] = values(critic, features).double()
        return found

    def _fit_critic(self, lesson: Lesson, after: Reading) -> dict[str, Any]:
        """On the features of the new actor, beside which it will be served."""
        material = lesson.material
        is_rewarded = after.rows < len(material.rewarded)
        rows = after.rows[is_rewarded]
        examples = Examples(after.scores.features[is_rewarded], lesson.targets[rows], material.tasks[rows])
        episodes = [(s.group, s.episode) for s in (material.rewarded_samples[at] for at in rows.tolist())]
        self._critic, report = fit_critic(self._critic, examples, episodes, self.config)
        return report

    def _probes(self) -> list[Record]:
        probes = self.scorer.probes()
        rows = Rows(self.scorer, list(map(Answer, probes)))
        for probe, logprobs in zip(
            probes, rows.read(rows.all).scores.logprobs.split(rows.lengths.tolist()), strict=True
        ):
            probe.outputs[0].logprobs[:] = logprobs.tolist()
        return probes


def _critic_of(weights: Weights) -> Tensors:
    return weights.components[CRITIC].tensors if CRITIC in weights.components else {}
