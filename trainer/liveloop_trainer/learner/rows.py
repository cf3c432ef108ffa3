"""The answers that an update scores, and readings of them under some weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from liveloop_policies.interfaces import Answer, Scorer, Scores
from liveloop_trainer.algorithms.ragged import actions_of
from liveloop_trainer.algorithms.tasks import task_means
from liveloop_trainer.learner.memory import within_memory


class Rows:
    def __init__(self, scorer: Scorer, answers: Sequence[Answer]) -> None:
        self.scorer, self.answers = scorer, answers
        self.lengths = torch.tensor([answer.output.delivered for answer in answers])
        self.behaviour = torch.tensor([logprob for answer in answers for logprob in answer.behaviour])
        numbers: dict[str, int] = {}
        self.tasks = torch.tensor([numbers.setdefault(answer.task, len(numbers)) for answer in answers])
        self.task_names = list(numbers)
        self.all = torch.arange(len(answers))

    def actions(self, rows: torch.Tensor) -> torch.Tensor:
        return actions_of(rows, self.lengths)

    def answers_at(self, rows: torch.Tensor) -> list[Answer]:
        return [self.answers[at] for at in rows.tolist()]

    def micro_batches(self, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        for positions in self.scorer.split(self.answers_at(rows)):
            yield rows[positions]

    def score(self, rows: torch.Tensor, start: Scores | None = None, base: bool = False) -> Scores:
        """One micro-batch. `start` holds all rows, and is what movement is measured from."""
        since = None if start is None else start.outline[self.actions(rows)]
        return self.scorer.score(self.answers_at(rows), base=base, since=since)

    @torch.no_grad()
    def forward(self, rows: torch.Tensor, start: Scores | None = None) -> "ForwardPass":
        def attempt() -> ForwardPass:
            return self.collect([(part, self.score(part, start)) for part in self.micro_batches(rows)])

        return within_memory(self.scorer, self.answers_at(rows), attempt)

    @torch.no_grad()
    def collect(self, parts: Sequence[tuple[torch.Tensor, Scores]]) -> "ForwardPass":
        """Micro-batches as one reading on the CPU, with its rows in rising order."""
        scored, scores = torch.cat([rows for rows, _ in parts]), Scores.join([scores for _, scores in parts])
        rows, order = scored.sort()
        actions = actions_of(order, self.lengths[scored])
        per_action = (scores.logprobs, scores.entropy, scores.outline, scores.moved, scores.behaviour_kl)
        logprobs, entropy, outline, moved, behaviour_kl = (values.cpu()[actions] for values in per_action)
        features = scores.features.float().cpu()[order]
        return ForwardPass(self, rows, Scores(logprobs, entropy, outline, moved, behaviour_kl, features))


@dataclass(frozen=True)
class ForwardPass:
    of: Rows
    rows: torch.Tensor
    scores: Scores

    def by_task(self, per_action: torch.Tensor) -> dict[str, float]:
        """Means over the actions left to chance: those that a grammar forces would only dilute them."""
        means = task_means(per_action, self.tasks, self.scores.entropy != 0)
        return {self.of.task_names[task]: mean for task, mean in means.items()}

    @cached_property
    def tasks(self) -> torch.Tensor:
        """Per action."""
        return self.of.tasks[self.rows].repeat_interleave(self.of.lengths[self.rows])
