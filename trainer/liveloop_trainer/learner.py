"""Rewarded answers in, weights out. Nothing here knows of Redis, the store or a model family."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from liveloop_core.config import TrainConfig
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.precision import agreement_limit
from liveloop_policies.weights import Tensors, Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.algorithms.advantages import group_relative, standardise
from liveloop_trainer.algorithms.divergence import binary_kl, effective_share
from liveloop_trainer.algorithms.losses import LossInput, policy_gradient
from liveloop_trainer.optimizer import Optimizer

PUBLISHED = "published"


@dataclass(frozen=True)
class Sample:
    answer: Answer
    reward: float
    group: int = 0
    episode: int = 0  # within the group


@dataclass
class Update:
    """What became of a batch. Only with the outcome `published` have the weights moved."""

    outcome: str
    fates: list[str]  # per sample: "trained", or the reason for dropping it
    report: dict[str, Any] = field(default_factory=dict)
    probes: list[Record] = field(default_factory=list)


@dataclass(frozen=True)
class Parity:
    error: float  # the mean absolute gap between logged and recomputed log-probabilities
    limit: float
    actions: int

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


class Learner:
    def __init__(self, scorer: Scorer, config: TrainConfig) -> None:
        self.scorer = scorer
        self._config = config
        self.restore(Weights(), {})

    def restore(self, weights: Weights, optimizer_state: Tensors) -> None:
        self.weights = weights
        self.scorer.load(weights)
        self.optimizer = Optimizer(self.scorer.parameters(), optimizer_state)

    def name_version(self, version: int) -> None:
        """Give the weights that the last update made their number."""
        self.weights = Weights(version, self.weights.components)

    def audit(self, answers: Sequence[Answer], weights: Weights) -> list[torch.Tensor]:
        """The log-probabilities of answers under the weights that made them."""
        if weights is self.weights:
            return self._logprobs(answers)
        try:
            self.scorer.load(weights)
            return self._logprobs(answers)
        finally:
            self.scorer.load(self.weights)

    def parity(self, answers: Sequence[Answer], recomputed: Sequence[torch.Tensor]) -> Parity:
        logged = torch.tensor(
            [value for answer in answers for value in answer.behaviour], dtype=torch.float32
        )
        dtypes = {self.scorer.dtype, *(answer.record.dtype for answer in answers)}
        error = (torch.cat(list(recomputed)) - logged).abs().mean().item()
        return Parity(error, agreement_limit(*dtypes), len(logged))

    def update(self, samples: Sequence[Sample]) -> Update:
        """One optimiser step, or none at all."""
        advantages = self._advantages(samples)
        if not advantages.any():
            return Update("no_signal", ["no_signal"] * len(samples))
        optimizer_state = self.optimizer.state()
        try:
            update = self._step(samples, advantages)
        except RuntimeError as error:  # out of memory, most often
            update = _rejected(samples, {}, "rejected", " ".join(str(error).split())[:300])
        if update.outcome == PUBLISHED:
            self.weights = Weights(self.weights.version, self.scorer.weights())
        else:
            self.restore(self.weights, optimizer_state)
        return update

    def _advantages(self, samples: Sequence[Sample]) -> torch.Tensor:
        rewards = torch.tensor([sample.reward for sample in samples], dtype=torch.float64)
        if self._config.algorithm == "grpo":
            return group_relative(rewards, [s.group for s in samples], [s.episode for s in samples]).float()
        return standardise(rewards).float()

    def _step(self, samples: Sequence[Sample], advantages: torch.Tensor) -> Update:
        answers = [sample.answer for sample in samples]
        before, kept, report = self._accumulate_gradient(answers, advantages)
        if fresh := [at for at, answer in enumerate(answers) if answer.versions == {self.weights.version}]:
            parity = self.parity([answers[at] for at in fresh], [before[at] for at in fresh])
            report["parity_error"] = parity.error
            if not parity.passed:
                return refuse_for_parity(samples, parity)
        if not advantages[kept].any():
            return Update("stale", ["no_signal" if keep else "stale" for keep in kept], report)
        # Adam's steps are as long for two samples as for a full batch, which is far less noisy.
        rate = self._config.learning_rate * min(1.0, sum(kept) / self._config.batch_size)
        report |= {"learning_rate": rate, "grad_norm": self.optimizer.step(rate, self._config.max_grad_norm)}
        if not self.optimizer.is_finite():
            return _rejected(samples, report, "rejected", "it met non-finite numbers")
        report["kl"], probes = self._measure(answers, before)
        if not report["kl"] <= self._config.reject_kl:
            reason = f"it moved the policy by a KL of {report['kl']:.2g}; lower train.learning_rate"
            return _rejected(samples, report, "rejected", reason)
        return Update(PUBLISHED, ["trained" if keep else "stale" for keep in kept], report, probes)

    def _accumulate_gradient(
        self, answers: list[Answer], advantages: torch.Tensor
    ) -> tuple[list[torch.Tensor], list[bool], dict[str, Any]]:
        """Returns each answer's log-probabilities, whether the mask kept it, and the batch's figures."""
        actions = sum(answer.output.delivered for answer in answers)
        before, kept = [torch.empty(0)] * len(answers), [False] * len(answers)
        entropy, weights, staleness = 0.0, [], []
        for positions in self.scorer.split(answers):
            inputs = self._loss_input([answers[at] for at in positions], advantages[positions])
            loss = policy_gradient(inputs, self._config)
            self.optimizer.accumulate(loss.terms.sum() / actions)
            logprobs = inputs.logprobs.detach().cpu().split(inputs.lengths)
            for at, answer_logprobs, keep in zip(positions, logprobs, loss.kept.tolist(), strict=True):
                before[at], kept[at] = answer_logprobs, keep
            entropy += inputs.entropy.sum().item()
            weights.append(loss.weights)
            staleness += loss.staleness.tolist()
        report = {
            "actions": actions,
            "entropy": entropy / actions,
            "behaviour_kl": fmean(staleness),
            "effective_sample_share": effective_share(torch.cat(weights)),
        }
        return before, kept, report

    def _loss_input(self, answers: list[Answer], advantages: torch.Tensor) -> LossInput:
        with torch.no_grad():
            base = self.scorer.score(answers, base=True).logprobs if self._config.kl_penalty else None
        scores = self.scorer.score(answers)
        behaviour = scores.logprobs.new_tensor(
            [logprob for answer in answers for logprob in answer.behaviour]
        )
        lengths = [answer.output.delivered for answer in answers]
        return LossInput(scores.logprobs, scores.entropy, behaviour, lengths, advantages.to(behaviour), base)

    def _measure(self, answers: list[Answer], before: list[torch.Tensor]) -> tuple[float, list[Record]]:
        """How far the step moved the policy, on an eighth of the batch, and the probes of the new weights."""
        checked = range(0, len(answers), min(8, max(1, len(answers) // 4)))
        probes = self.scorer.probes()
        after = self._logprobs([*(answers[at] for at in checked), *map(Answer, probes)])
        for probe, logprobs in zip(probes, after[len(checked) :], strict=True):
            probe.outputs[0].logprobs[:] = logprobs.tolist()
        moved = binary_kl(torch.cat([before[at] for at in checked]), torch.cat(after[: len(checked)]))
        return moved.mean().item(), probes

    @torch.no_grad()
    def _logprobs(self, answers: Sequence[Answer]) -> list[torch.Tensor]:
        found = [torch.empty(0)] * len(answers)
        for positions in self.scorer.split(answers):
            scores = self.scorer.score([answers[at] for at in positions]).logprobs.cpu()
            lengths = [answers[at].output.delivered for at in positions]
            for at, logprobs in zip(positions, scores.split(lengths), strict=True):
                found[at] = logprobs
        return found


def refuse_for_parity(samples: Sequence[Sample], parity: Parity) -> Update:
    reason = f"logged and recomputed log-probabilities differ by {parity.error:.2g}, past {parity.limit:g}"
    return _rejected(samples, {"parity_error": parity.error}, "parity_failed", reason)


def _rejected(samples: Sequence[Sample], report: dict[str, Any], fate: str, reason: str) -> Update:
    return Update("rejected", [fate] * len(samples), report | {"reason": reason})
