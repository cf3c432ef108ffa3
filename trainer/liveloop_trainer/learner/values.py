"""The critic's part in an update: the values that advantages start from, and the examples that it learns."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import Tensors
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.learner.critic import Critic, Examples, fit_critic, held_out
from liveloop_trainer.learner.rows import ForwardPass
from liveloop_trainer.lesson import Lesson, Material

# From a version and some rows to a critic for them, if there is any, and the features that it reads.
LookBack = Callable[[int, torch.Tensor], tuple[Tensors, torch.Tensor]]


@torch.no_grad()
def starting_values(
    material: Material, start: ForwardPass | None, critic: Tensors, look_back: LookBack, config: UpdateConfig
) -> torch.Tensor:
    """PPO's are frozen at request time. V-trace corrects the present critic's."""
    estimator, rows, scorer = ALGORITHMS[config.algorithm].estimator, material.rewarded, material.scorer
    answers = material.answers[: len(rows)]
    # Version 0 of a control policy logs 0, which beside other versions' real values would drown the rewards.
    is_unvalued = scorer.is_stepwise and any(answer.record.version == 0 for answer in answers)
    if start and answers and critic and (estimator == "vtrace" or is_unvalued):
        return scorer.appraiser(answers, start.scores.features[rows], with_next=True)(critic).double()
    if scorer.is_stepwise:
        logged = ([*answer.output.values, 0.0][: answer.output.delivered + 1] for answer in answers)
        return torch.tensor([value for values in logged for value in values], dtype=torch.float64)
    found = torch.zeros(len(rows), dtype=torch.float64)
    unserved: dict[int, list[int]] = {}
    for row, answer in enumerate(answers if estimator == "gae" else ()):
        if answer.output.values:
            found[row] = answer.output.values[0]
        else:
            unserved.setdefault(answer.spans[0][0], []).append(row)
    for version, its_rows in unserved.items():
        its_critic, features = look_back(version, torch.tensor(its_rows))
        if its_critic:
            appraise = scorer.appraiser([answers[at] for at in its_rows], features)
            found[its_rows] = appraise(its_critic).double()
    return found


def refit(
    critic: Critic, lesson: Lesson, rows: torch.Tensor, after: ForwardPass, config: UpdateConfig
) -> tuple[Critic, dict[str, Any]]:
    """To these rewarded rows. `after` has the features of the new actor, beside which it will be served."""
    material, scorer = lesson.material, lesson.material.scorer

    def inputs(its_rows: torch.Tensor) -> tuple[list[Answer], torch.Tensor]:
        features = after.scores.features[torch.searchsorted(after.rows, its_rows)]
        return [material.answers[at] for at in its_rows.tolist()], features

    def examples(its_rows: torch.Tensor) -> Examples:
        tasks = material.tasks[its_rows].repeat_interleave(material.decisions[its_rows])
        targets = lesson.targets[material.decided(its_rows)]
        return Examples(scorer.appraiser(*inputs(its_rows)), targets, tasks)

    samples, tasks = [material.rewarded_samples[at] for at in rows.tolist()], material.tasks[rows].tolist()
    episodes: list[Hashable] = [s.answer.record.context.episode_id or (s.group, s.episode) for s in samples]
    is_held = held_out(episodes, tasks, config.critic_holdout)
    if scorer.is_stepwise and not is_held.any():  # a few long episodes: their segments will have to do
        is_held = held_out(range(len(rows)), tasks, config.critic_holdout)
    report: dict[str, Any] = {"episodes": len(set(episodes))}
    if not is_held.any():
        return critic, report | {"outcome": "too_few_episodes"}
    tensors, untrained = scorer.starting_critic(critic.tensors, *inputs(rows))
    seen, unseen = examples(rows[~is_held]), examples(rows[is_held])
    critic, figures = fit_critic(Critic(tensors, critic.optimizer_state), seen, unseen, config, untrained)
    return critic, report | figures
