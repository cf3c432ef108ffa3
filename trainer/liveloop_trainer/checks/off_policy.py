"""The trainer's part in the off-policy gate: weighing batches that the candidate was not trained on."""

import hashlib
import logging
import math
from collections.abc import Sequence
from statistics import fmean

import torch

from liveloop_core.config import PolicyConfig
from liveloop_core.gates.importance import Weighed
from liveloop_core.gates.off_policy import add_samples, samples_weighed
from liveloop_core.log.sides import SILENT_PER_RATED
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.batch import Recipe
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.version_pb2 import Release
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.checks.screening import fault_of
from liveloop_trainer.learner.rows import Rows
from liveloop_trainer.learner.update import Learner

logger = logging.getLogger(__name__)

_IMPOSSIBLE = -1e30  # the logarithm of what a version scores as NaN


class OffPolicyEstimator:
    def __init__(self, learner: Learner, lease: Lease, config: PolicyConfig) -> None:
        self._learner = learner
        self._lease = lease
        self._config = config.own_release.off_policy
        self._has_all_silence = config.train.algorithm == "clicks"
        self._held: dict[int, Weights | None] = {}  # for as long as the trial needs them

    def weigh(self, batch: Batch, release: Release) -> Change:
        """Before the batch is trained on. The change is applied with its commit."""
        trial = release.trial
        config = self._config
        held = self._held
        self._held = {}
        if not config or not trial.number or trial.share:
            return Change()
        earlier = samples_weighed(self._lease.client, self._lease.keys, trial)
        if earlier >= config.samples:
            return Change()
        versions = (trial.candidate, release.version)
        self._held = {version: held.get(version) or self._learner.history(version) for version in versions}
        candidate, live = (self._held[version] for version in versions)
        if not (candidate and live):
            logger.warning("version %d cannot be weighed against %d: the weights of one are gone", *versions)
            return Change()
        samples = with_little_silence(batch, self._learner.scorer) if self._has_all_silence else batch.samples
        try:
            salt = str(trial.began_ms)
            weighed = weigh_samples(self._learner, samples, candidate, live, list(batch.groups), salt)
        except RuntimeError as error:  # out of memory, or files that have left the store
            logger.warning("a batch is left out of the estimate for version %d: %s", trial.candidate, error)
            return Change()
        return add_samples(self._lease.keys, trial, config, earlier, weighed) if weighed else Change()


def with_little_silence(batch: Batch, scorer: Scorer) -> list[Sample]:
    """A click model's batch has every miss, unchecked. They would fill the estimate before it had clicks."""
    rated = batch.queued
    silent = [sample for sample in batch.samples if sample.is_silent]
    count = min(len(silent), SILENT_PER_RATED * len(rated))
    spread = (silent[at * len(silent) // count] for at in range(count))
    return [*rated, *(sample for sample in spread if not fault_of(scorer, sample.answer))]


def weigh_samples(
    learner: Learner,
    samples: Sequence[Sample],
    candidate: Weights,
    live: Weights,
    group_names: Sequence[str],
    salt: str = "",
) -> list[Weighed]:
    """One for each episode, which is a lone answer or a segment where there are no turns."""
    # A greedy answer was not drawn from the distribution that its log-probabilities are of.
    samples = [own for own in samples if own.reward is not None and not own.answer.output.deterministic]
    samples = [own for own in samples if not own.is_pick]  # nor is a pick a reward of the policy's traffic
    # A picture of the stock pipeline has no log-probability to weigh it by.
    samples = [own for own in samples if own.answer.output.logprobs]
    if not samples:
        return []
    answers = [sample.answer for sample in samples]
    weights, inside = _log_weights(learner, answers, candidate)
    live_weights, live_inside = _log_weights(learner, answers, live)
    logs = torch.stack([weights, live_weights, inside, live_inside], 1)
    episodes: dict[tuple[int, int], list[int]] = {}
    owners: dict[int, str] = {}  # by group: all of it goes with the first user or episode that it names
    for at, sample in enumerate(samples):
        episodes.setdefault((sample.group, sample.episode), []).append(at)
        owners[sample.group] = owners.get(sample.group) or _owner(sample.answer.record)
        if sample.is_silent:  # it is of no group in the queue
            owners[sample.group] = owners[sample.group] or sample.answer.record.id
    return [
        Weighed(
            _digest(salt, owners[group] or group_names[group]),
            _return([samples[at] for at in turns]),
            *logs[turns].sum(0).nan_to_num(_IMPOSSIBLE, _IMPOSSIBLE, _IMPOSSIBLE).tolist(),
        )
        for (group, _), turns in episodes.items()
    ]


def _log_weights(
    learner: Learner, answers: list[Answer], weights: Weights
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each answer, the logarithms of its weight and of the probability inside its logged support."""
    recipe = learner.scorer.recipe
    untruncated = {at: whole for at, whole in enumerate(map(recipe.untruncated, answers)) if whole}
    rows = Rows(learner.scorer, [*answers, *untruncated.values()])
    forward = learner.forward_under(weights, rows, rows.all)
    scored = forward.scores.logprobs.double().split(rows.lengths.tolist())
    inside = torch.zeros(len(answers), dtype=torch.float64)
    for at, logprobs in zip(untruncated, scored[len(answers) :], strict=True):
        inside[at] = (logprobs - scored[at]).sum()
    return torch.stack([_log_weight(recipe, answer, scored[at]) for at, answer in enumerate(answers)]), inside


def _log_weight(recipe: Recipe, answer: Answer, logprobs: torch.Tensor) -> torch.Tensor:
    ratios = logprobs - logprobs.new_tensor(answer.behaviour)
    ratios[list(answer.output.uncredited)] = 0
    dimensions = recipe.action_dimensions(answer)
    if dimensions:
        ratios *= ratios.new_tensor(dimensions)
    return ratios.sum()


def _return(turns: list[Sample]) -> float:
    """A segment's rewards, or the first turn's, which holds all that followed."""
    rewards = turns[0].answer.output.rewards
    if rewards:
        return math.fsum(rewards)
    first = min(sample.turn for sample in turns)
    return fmean(sample.reward or 0.0 for sample in turns if sample.turn == first)


def _owner(record: Record) -> str:
    context = record.context
    return f"user {context.user}" if context.user else context.episode_id and f"episode {context.episode_id}"


def _digest(salt: str, name: str) -> int:
    """It fits a float, and differs from trial to trial."""
    return int.from_bytes(hashlib.blake2b(f"{salt} {name}".encode(), digest_size=6).digest())
