"""The critic's part in an update: the values that advantages start from, and its own fitting."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.functional import huber_loss

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.weights import Tensors
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.ragged import actions_of
from liveloop_trainer.algorithms.tasks import equal_task_weights
from liveloop_trainer.learner.advantages import Advantages
from liveloop_trainer.learner.optimizer import Optimizer
from liveloop_trainer.learner.rows import ForwardPass

# From a version and some rows of a pass to a critic for them, if any, and the features that it reads.
CriticAt = Callable[[int, ForwardPass, torch.Tensor], tuple[Tensors, torch.Tensor]]
_PATIENCE = 2  # checks without a gain
_UNITS = ("scale", "shift")
_DENSE_MINIBATCH = 512  # steps


@dataclass(frozen=True)
class Critic:
    tensors: Tensors  # empty until its first fit
    optimizer_state: Tensors


@dataclass(frozen=True)
class Examples:
    values: Callable[[Tensors], torch.Tensor]  # from a critic to their values
    targets: torch.Tensor
    tasks: torch.Tensor

    @cached_property
    def loss_weights(self) -> torch.Tensor:
        return equal_task_weights(self.tasks, torch.ones_like(self.tasks))

    def errors(self, critic: Tensors) -> torch.Tensor:
        return self.values(critic) - self.targets

    def loss(self, critic: Tensors) -> torch.Tensor:
        """Huber's, in units of the targets' spread, with every task counting alike."""
        errors = self.errors(critic) / critic["scale"]
        return self.loss_weights @ huber_loss(errors, torch.zeros_like(errors), reduction="none")


@torch.no_grad()
def starting_values(
    batch: TrainBatch, old: ForwardPass, critic: Tensors, critic_at: CriticAt, config: UpdateConfig
) -> torch.Tensor:
    """PPO's are frozen at request time. V-trace corrects the present critic's."""
    logged = batch.logged_values
    answers = [row.answer for row in batch.rewarded]
    scorer = old.of.scorer
    is_vtrace = ALGORITHMS[config.algorithm].estimator == "vtrace"
    if critic and (is_vtrace or (logged and not logged.are_comparable)):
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
    """To the rewarded ones of these rows, with the features of the actor that it will be served beside."""
    rows = new.of
    which = used[used < len(batch.rewarded)]
    tasks = rows.tasks[which].tolist()
    episodes = [batch.rewarded[at].episode for at in which.tolist()]
    report: dict[str, Any] = {"episodes": len(set(episodes))}
    trajectories = batch.trajectories
    is_held = held_out(episodes, tasks, config.critic_holdout)
    if trajectories and trajectories.is_dense and not is_held.any():
        # A few long episodes give their parts.
        is_held = held_out(range(len(which)), tasks, config.critic_holdout)
    if trajectories and trajectories.is_warm_up and not is_held.any():
        is_held[-1:] = True  # or a slow robot's actor would wait for ever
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
    seen = which[~is_held] if len(which) > 1 else which
    minibatches = []
    if trajectories.is_dense:
        count = min(len(seen), math.ceil(int(trajectories.decisions[seen].sum()) / _DENSE_MINIBATCH))
        minibatches = [examples(seen[at::count].contiguous()) for at in range(count)]
    fitted, figures = fit_critic(
        start, examples(seen), examples(which[is_held]), config, untrained, minibatches
    )
    return fitted, report | figures


def held_out(episodes: Sequence[Hashable], tasks: Sequence[int], every: int) -> torch.Tensor:
    """Whole episodes, since the turns of one share their outcome. An episode's task is its first row's."""
    seen: Counter[int] = Counter()
    is_held: dict[Hashable, bool] = {}
    for episode, task in zip(episodes, tasks, strict=True):
        if episode not in is_held:
            seen[task] += 1
            is_held[episode] = seen[task] % every == 0
    return torch.tensor([is_held[episode] for episode in episodes], dtype=torch.bool)


def fit_critic(
    critic: Critic,
    seen: Examples,
    unseen: Examples,
    config: UpdateConfig,
    untrained: Sequence[str] = (),
    minibatches: Sequence[Examples] = (),
) -> tuple[Critic, dict[str, Any]]:
    """While that helps on the unseen examples. Raises FloatingPointError if a number is not finite.

    Steps of episodes come with `minibatches`, which divide the seen ones. Each epoch is then a step on one.
    """
    tensors = _in_units_of(seen, critic.tensors, takes_level=bool(minibatches))
    minibatches = minibatches or [seen]
    fixed = {*_UNITS, *untrained}
    trained = {name: torch.nn.Parameter(tensor) for name, tensor in tensors.items() if name not in fixed}
    optimizer = Optimizer(trained, critic.optimizer_state, config.momentum)
    tensors |= trained
    history: list[dict[str, float]] = []
    best = 0
    for epoch in range(config.critic_epochs + 1):
        loss = minibatches[epoch % len(minibatches)].loss(tensors)
        if epoch % config.critic_check_every == 0 or epoch == config.critic_epochs:
            with torch.no_grad():
                history.append(
                    {"epoch": epoch, "loss": loss.item(), "held_out_loss": unseen.loss(tensors).item()}
                )
            if not math.isfinite(sum(history[-1].values())):
                raise FloatingPointError
            if not epoch or history[-1]["held_out_loss"] < history[best]["held_out_loss"]:
                best = len(history) - 1
                critic = Critic({name: t.detach().clone() for name, t in tensors.items()}, optimizer.state())
            elif len(history) > best + _PATIENCE:
                break
        if epoch < config.critic_epochs:
            optimizer.accumulate(loss)
            optimizer.step(config.critic_learning_rate, config.max_grad_norm)
    errors = unseen.errors(critic.tensors)
    spread = unseen.targets.var(correction=0)
    return critic, {
        "outcome": "fitted",
        "history": history,
        "best_epoch": history[best]["epoch"],
        "held_out_error": errors.abs().mean().item(),
        "explained_variance": (1 - errors.var(correction=0) / spread).item() if spread else None,
    }


def _in_units_of(examples: Examples, critic: Tensors, takes_level: bool = False) -> Tensors:
    """A copy that gives the same values, but whose weights work in units of these targets (arXiv 1602.07714).

    So one learning rate suits rewards on any scale. A new critic starts at their mean.
    With `takes_level` any critic's mean error is taken out at once, which spares its weights that work.
    """
    shift = examples.targets.mean()
    is_new = not any(critic[name].any() for name in ("output.weight", "output.bias", "shift"))
    old = critic | {"shift": shift.float()} if is_new else critic
    errors = examples.errors(old)
    if takes_level:
        old = old | {"shift": old["shift"] - errors.mean().float()}
        errors = errors - errors.mean()
    scale = torch.stack([examples.targets.std(correction=0), errors.mean().abs(), 1e-4 * shift.abs()]).max()
    scale = scale if scale > 0 else old["scale"].double()
    changed = {
        "output.weight": old["output.weight"] * old["scale"] / scale,
        "output.bias": (old["output.bias"] * old["scale"] + (old["shift"] - shift.float())) / scale,
        "scale": scale,
        "shift": shift,
    }
    return {name: tensor.to(torch.float32, copy=True) for name, tensor in (old | changed).items()}
