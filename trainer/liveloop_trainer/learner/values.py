"""The critic's part in an update: the values that advantages start from, and the examples that it learns."""

from collections.abc import Callable
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.weights import Tensors
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.ragged import actions_of
from liveloop_trainer.learner.advantages import Advantages
from liveloop_trainer.learner.critic import Critic, Examples, fit_critic, held_out
from liveloop_trainer.learner.rows import ForwardPass

# From a version and some rows of a pass to a critic for them, if any, and the features that it reads.
CriticAt = Callable[[int, ForwardPass, torch.Tensor], tuple[Tensors, torch.Tensor]]


@torch.no_grad()
def starting_values(
    batch: TrainBatch, old: ForwardPass | None, critic: Tensors, critic_at: CriticAt, config: UpdateConfig
) -> torch.Tensor:
    """PPO's are frozen at request time. V-trace corrects the present critic's."""
    algorithm = ALGORITHMS[config.algorithm]
    logged = batch.logged_values
    answers = [row.answer for row in batch.rewarded]
    if not (algorithm.has_critic and old and answers):
        return torch.zeros(len(answers), dtype=torch.float64)
    scorer = old.of.scorer
    if critic and (algorithm.estimator == "vtrace" or (logged and not logged.are_comparable)):
        features = old.scores.features[batch.rewarded_rows]
        return scorer.value_function(answers, features, with_next=True)(critic).double()
    if not logged:
        return torch.zeros(len(answers), dtype=torch.float64)

    # What a server did not log is computed under the version that answered.
    values = logged.values.clone()
    by_version: dict[int, list[int]] = {}
    for row in logged.missing:
        by_version.setdefault(answers[row].spans[0][0], []).append(row)
    for version, rows in by_version.items():
        its_critic, features = critic_at(version, old, torch.tensor(rows))
        if its_critic:
            values[rows] = scorer.value_function([answers[at] for at in rows], features)(its_critic).double()
    return values


def refit_critic(
    critic: Critic,
    batch: TrainBatch,
    advantages: Advantages,
    used: torch.Tensor,
    new: ForwardPass,
    config: UpdateConfig,
) -> tuple[Critic, dict[str, Any]]:
    """To the rewarded ones of these rows, with the features of the new actor that it will be served beside."""
    rows = new.of
    which = used[used < len(batch.rewarded)]
    tasks = rows.tasks[which].tolist()
    episodes = [batch.rewarded[at].episode for at in which.tolist()]
    report: dict[str, Any] = {"episodes": len(set(episodes))}
    trajectories = batch.trajectories
    is_held = held_out(episodes, tasks, config.critic_holdout)
    if trajectories and trajectories.is_dense and not is_held.any():
        is_held = held_out(
            range(len(which)), tasks, config.critic_holdout
        )  # a few long episodes: their parts
    if not trajectories or not is_held.any():
        return critic, report | {"outcome": "too_few_episodes"}

    def inputs(some: torch.Tensor) -> tuple[list[Answer], torch.Tensor]:
        return rows.answers_at(some), new.scores.features[torch.searchsorted(new.rows, some)]

    def examples(some: torch.Tensor) -> Examples:
        targets = advantages.targets[actions_of(some, trajectories.decisions)]
        its_tasks = rows.tasks[some].repeat_interleave(trajectories.decisions[some])
        return Examples(rows.scorer.value_function(*inputs(some)), targets, its_tasks)

    tensors, untrained = rows.scorer.starting_critic(critic.tensors, *inputs(which))
    start = Critic(tensors, critic.optimizer_state)
    fitted, figures = fit_critic(
        start, examples(which[~is_held]), examples(which[is_held]), config, untrained
    )
    return fitted, report | figures
