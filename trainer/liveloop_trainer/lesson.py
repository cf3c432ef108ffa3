"""What an update learns from. All of it is fixed before the first step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Scorer, Scores
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Tensors
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.advantages import standardise
from liveloop_trainer.algorithms.divergence import binary_kl, effective_share
from liveloop_trainer.algorithms.losses import importance_weights
from liveloop_trainer.algorithms.ragged import actions_of, answer_sums
from liveloop_trainer.algorithms.tasks import equal_task_weights, scale_tasks
from liveloop_trainer.algorithms.users import limit_rewards, limit_shares
from liveloop_trainer.learner.advantages import Credit, assign_credit
from liveloop_trainer.learner.rows import Rows
from liveloop_trainer.segment_credit import credit_segments, rewards_of


class Material(Rows):
    """A batch's rows: the rewarded answers, then the edits, then for a preference what each edit replaced."""

    def __init__(self, scorer: Scorer, samples: Sequence[Sample], config: UpdateConfig) -> None:
        self.samples = samples
        rewarded = [at for at, sample in enumerate(samples) if sample.reward is not None]
        pairs = {at: sample.correction for at, sample in enumerate(samples) if sample.correction}
        answers = [*(samples[at].answer for at in rewarded), *(edit for edit, _ in pairs.values())]
        if config.correction_loss == "preference":
            answers += [replaced for _, replaced in pairs.values()]
        super().__init__(scorer, answers)
        self.positions = torch.tensor([*rewarded, *pairs])  # in `samples`
        self.rewarded, self.edits = self.all[: len(rewarded)], self.all[len(rewarded) : len(self.positions)]
        self.rewarded_samples = [samples[at] for at in rewarded]
        self.parties = _parties(samples)[self.positions]
        self.decisions = self.lengths if scorer.is_stepwise else torch.ones_like(self.lengths)
        self.credited = torch.ones(len(self.behaviour), dtype=torch.bool)  # per action
        for answer, end in zip(answers, self.lengths.cumsum(0).tolist(), strict=True):
            if uncredited := answer.output.uncredited:
                self.credited[[end - answer.output.delivered + at for at in uncredited]] = False

    def decided(self, rows: torch.Tensor) -> torch.Tensor:
        """Where the decisions of some rows lie, among those of all."""
        return actions_of(rows, self.decisions)

    def staleness(self, start: Scores, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Each rewarded answer's mean KL from its behaviour policy. `start` begins with those, or `rows`."""
        rows = self.rewarded if rows is None else rows
        behaviour = self.behaviour[self.actions(rows)]
        if self.scorer.knows_staleness:
            distances = start.behaviour_kl[: len(behaviour)].cpu()
        else:
            distances = binary_kl(behaviour, start.logprobs[: len(behaviour)].detach().cpu())
        return answer_sums(distances, self.lengths[rows]) / self.lengths[rows]


@dataclass(frozen=True)
class Lesson:
    material: Material
    mass: torch.Tensor  # per rewarded answer and edit: the weight in the loss of each action that is credited
    advantages: torch.Tensor  # these three are per decision of the rewarded answers
    targets: torch.Tensor
    values: torch.Tensor

    @cached_property
    def taught(self) -> torch.Tensor:
        return self.mass.nonzero()[:, 0]

    @property
    def size(self) -> int:
        """In decisions, as `batch_size` counts: a sample with a reward and an edit has its own only once."""
        positions, decisions = self.material.positions[self.taught], self.material.decisions[self.taught]
        return sum(dict(zip(positions.tolist(), decisions.tolist(), strict=True)).values())

    @cached_property
    def action_mass(self) -> torch.Tensor:
        mass = self.mass.repeat_interleave(self.material.lengths[: len(self.mass)])
        return mass * self.material.credited[: len(mass)]

    @cached_property
    def action_advantages(self) -> torch.Tensor:
        material = self.material
        if material.scorer.is_stepwise:
            return self.advantages
        return self.advantages.repeat_interleave(material.lengths[material.rewarded])

    def without(self, stale: torch.Tensor) -> "Lesson":
        lesson = replace(self, mass=self.mass.index_fill(0, stale, 0))
        if standardise(self.action_advantages, lesson.action_mass[: len(self.action_advantages)]).any():
            return lesson
        return replace(self, mass=self.mass.index_fill(0, self.material.rewarded, 0))

    def report(self, start: Scores, config: UpdateConfig) -> dict[str, Any]:
        material, count = self.material, len(self.action_advantages)
        totals = material.tasks[: len(self.mass)].bincount(self.row_mass()).tolist()
        report = {
            "actions": len(self.action_mass),
            "loss_mass": dict(zip(material.task_names, totals, strict=False)),
        }
        if not count:
            return report
        weights = importance_weights(start.logprobs[:count], material.behaviour[:count], config)
        return report | {
            "behaviour_kl": material.staleness(start).mean().item(),
            "ratio_mean": (start.logprobs[:count] - material.behaviour[:count]).exp().mean().item(),
            "effective_sample_share": effective_share(weights),
            "advantage_min": self.advantages.min().item(),
            "advantage_max": self.advantages.max().item(),
        }

    def details(self) -> Tensors:
        material, rows = self.material, self.material.rewarded
        rewards = [reward for sample in material.rewarded_samples for reward in rewards_of(sample)]
        return {
            "positions": material.positions[rows],
            "lengths": material.lengths[rows],
            "weights": self.row_mass()[rows],
            "behaviour_logprobs": material.behaviour[material.actions(rows)],
            "rewards": torch.tensor(rewards, dtype=torch.float64),
            "values": self.values,
            "advantages": self.advantages,
            "targets": self.targets,
        }

    def row_mass(self) -> torch.Tensor:
        return answer_sums(self.action_mass, self.material.lengths[: len(self.mass)])


def plan(material: Material, start: Scores | None, values: torch.Tensor, config: UpdateConfig) -> Lesson:
    """Without `start`, the reading before the first step, no answer is known to be stale yet."""
    rewarded, edits = material.rewarded, material.edits
    mass = torch.zeros(len(material.positions), dtype=torch.float64)
    credit = Credit(*torch.zeros(3, 0, dtype=torch.float64))
    if len(rewarded):
        shares, credit = _plan_rewarded(material, start, values, config)
        mass[rewarded] = shares * credit.advantages.any()
    mass[edits] = equal_task_weights(material.tasks[edits], material.lengths[edits])
    lesson = Lesson(material, _blend(material, mass, config), *credit)
    return replace(
        lesson, mass=lesson.mass * limit_shares(lesson.row_mass(), material.parties, config.max_user_share)
    )


def is_kept(staleness: torch.Tensor, config: UpdateConfig) -> torch.Tensor:
    return ~(staleness > config.kl_mask)  # NaN stays in, so that the update fails loudly


def _parties(samples: Sequence[Sample]) -> torch.Tensor:
    """Users count from 0. Each group of answers that names none stands for itself, below 0."""
    numbers: dict[str, int] = {}
    users = ((sample.answer.record.context.user, sample.group) for sample in samples)
    return torch.tensor([numbers.setdefault(user, len(numbers)) if user else -1 - at for user, at in users])


def _blend(material: Material, mass: torch.Tensor, config: UpdateConfig) -> torch.Tensor:
    """Divide each task's share between its rewarded answers and its edits, whose masses each sum to 1."""
    tasks, votes = material.tasks[: len(mass)], mass.sign()
    votes[material.edits] *= config.correction_weight
    shares = equal_task_weights(tasks, votes) * votes
    return torch.cat([scale_tasks(mass[r], tasks[r], shares[r]) for r in (material.rewarded, material.edits)])


def _plan_rewarded(
    material: Material, start: Scores | None, values: torch.Tensor, config: UpdateConfig
) -> tuple[torch.Tensor, Credit]:
    """Also gives, for each answer, the share of the loss that each of its credited actions has."""
    samples, lengths = material.rewarded_samples, material.lengths[material.rewarded]
    actions = slice(int(lengths.sum()))
    credited = material.credited[actions]
    sizes, log_ratios = answer_sums(credited.double(), lengths), torch.zeros(len(credited))
    if start is not None:
        sizes = sizes * is_kept(material.staleness(start), config)
        log_ratios = (start.logprobs - material.behaviour)[actions] * credited
    counted = sizes.sign() if ALGORITHMS[config.algorithm].weighs_answers_alike else sizes
    weights = equal_task_weights(material.tasks[material.rewarded], counted) * counted
    shares = weights / sizes.clamp(min=1)
    if material.scorer.is_stepwise:
        return shares, credit_segments(
            samples, shares.repeat_interleave(lengths) * credited, values, log_ratios, config
        )
    # The baseline is held to the limit here, and the loss by `plan`, once the edits have their part.
    parties = material.parties[material.rewarded]
    weights = weights * limit_shares(weights, parties, config.max_user_share)
    credit_of = partial(
        assign_credit,
        weights=weights,
        values=values,
        log_ratios=answer_sums(log_ratios, lengths),
        config=config,
    )
    if config.max_user_share == 1:
        return shares, credit_of(samples)
    rewards = limit_rewards(torch.tensor([s.reward for s in samples], dtype=torch.float64), parties)
    credit = credit_of([replace(s, reward=own) for s, own in zip(samples, rewards.tolist(), strict=True)])
    if ALGORITHMS[config.algorithm].estimator != "group":
        return shares, credit
    # A group is standardised by itself, so within one user's a limit could only wipe out their preferences.
    advantages = credit_of(samples).advantages.where(_in_own_groups(samples), credit.advantages)
    return shares, credit._replace(advantages=advantages)


def _in_own_groups(samples: Sequence[Sample]) -> torch.Tensor:
    """Whether each is compared with other answers, and only with those of its own user."""
    users, episodes = defaultdict[int, set[str]](set), defaultdict[int, set[int]](set)
    for sample in samples:
        users[sample.group].add(sample.answer.record.context.user)
        episodes[sample.group].add(sample.episode)
    return torch.tensor([len(users[s.group]) == 1 and len(episodes[s.group]) > 1 for s in samples])
