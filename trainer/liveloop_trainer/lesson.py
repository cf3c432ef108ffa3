"""What an update learns from. All of it is fixed before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Scorer, Scores
from liveloop_policies.weights import Tensors
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.divergence import binary_kl, effective_share
from liveloop_trainer.algorithms.losses import importance_weights
from liveloop_trainer.algorithms.ragged import answer_sums
from liveloop_trainer.algorithms.tasks import equal_mass
from liveloop_trainer.credit import assign_credit
from liveloop_trainer.rows import Rows
from liveloop_trainer.samples import Sample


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

    def staleness(self, rows: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        """Each answer's mean KL from its behaviour policy, given the log-probabilities of these rows."""
        distances = binary_kl(self.behaviour[self.actions(rows)], start.cpu())
        return answer_sums(distances, self.lengths[rows]) / self.lengths[rows]


@dataclass(frozen=True)
class Lesson:
    material: Material
    mass: torch.Tensor  # per rewarded answer and edit: the weight of each of its actions in the loss
    advantages: torch.Tensor  # these three are per rewarded answer
    targets: torch.Tensor
    values: torch.Tensor

    @property
    def taught(self) -> torch.Tensor:
        return self.mass.nonzero()[:, 0]

    def without(self, stale: torch.Tensor) -> "Lesson":
        mass, rewarded = self.mass.index_fill(0, stale, 0), self.material.rewarded
        mass[rewarded] *= (mass[rewarded] * self.advantages).any()
        return replace(self, mass=mass)

    def report(self, start: torch.Tensor, config: UpdateConfig) -> dict[str, Any]:
        """`start` holds the log-probabilities of the rewarded answers before the first step."""
        material, taught, rows = self.material, self.taught, self.material.rewarded
        totals = material.tasks[taught].bincount(self.mass[taught] * material.lengths[taught]).tolist()
        report = {
            "actions": int(material.lengths[: len(self.mass)].sum()),
            "loss_mass": dict(zip(material.task_names, totals, strict=False)),
        }
        if not len(rows):
            return report
        weights = importance_weights(start, material.behaviour[material.actions(rows)], config)
        return report | {
            "behaviour_kl": material.staleness(rows, start).mean().item(),
            "effective_sample_share": effective_share(weights),
            "advantage_min": self.advantages.min().item(),
            "advantage_max": self.advantages.max().item(),
        }

    def details(self) -> Tensors:
        """Per rewarded answer, but for the behaviour's log-probabilities, which are per action."""
        material, rows = self.material, self.material.rewarded
        return {
            "positions": material.positions[rows],
            "lengths": material.lengths[rows],
            "behaviour_logprobs": material.behaviour[material.actions(rows)],
            "rewards": torch.tensor([s.reward for s in material.rewarded_samples], dtype=torch.float64),
            "values": self.values,
            "advantages": self.advantages,
            "targets": self.targets,
            "weights": self.mass[rows] * material.lengths[rows],
        }


def plan(material: Material, start: Scores | None, values: torch.Tensor, config: UpdateConfig) -> Lesson:
    """Without `start`, the reading before the first step, no answer is known to be stale yet."""
    rewarded, edits = material.rewarded, material.edits
    mass = torch.zeros(len(material.positions), dtype=torch.float64)
    advantages = targets = torch.zeros(0, dtype=torch.float64)
    if len(rewarded):
        lengths, kept, log_ratios = (
            material.lengths[rewarded],
            torch.ones(len(rewarded)),
            torch.zeros(len(rewarded)),
        )
        if start is not None:
            actions = material.actions(rewarded)
            kept = is_kept(material.staleness(rewarded, start.logprobs[actions]), config)
            log_ratios = answer_sums((start.logprobs - material.behaviour)[actions], lengths)
        sizes = kept if ALGORITHMS[config.algorithm].weighs_answers_alike else kept * lengths
        weights = equal_mass(material.tasks[rewarded], sizes) * sizes
        advantages, targets = assign_credit(material.rewarded_samples, weights, values, log_ratios, config)
        mass[rewarded] = weights / lengths * kept.sum() * advantages.any()
    if len(edits):
        share = config.correction_weight * len(edits)
        mass[edits] = equal_mass(material.tasks[edits], material.lengths[edits]) * share
    return Lesson(material, mass / max(1, int(mass.count_nonzero())), advantages, targets, values)


def is_kept(staleness: torch.Tensor, config: UpdateConfig) -> torch.Tensor:
    return ~(staleness > config.kl_mask)  # NaN stays in, so that the update fails loudly
