"""A control policy's batch. A row is a segment of an episode, or a lone step, and each step is a decision."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.overrides import lesson_of
from liveloop_policies.control.pace import Pace
from liveloop_policies.training.batch import LoggedValues, Recipe, TrainBatch, rows_of
from liveloop_policies.training.samples import Sample, any_revised
from liveloop_policies.training.trajectories import StepRewards, Trajectories, has_spread
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.record_pb2 import EpisodeEnd

# So many earn the whole learning rate. Each has an outcome of its own, where an episode's steps share theirs,
# and they come from people, who would take long to fill a batch that is sized for a simulator.
_FULL_LONE_STEPS = 256


class ControlRecipe(Recipe):
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._pace: Pace | None = None  # of the last version
        self._next_pace: Pace | None = None  # the same, but slower after a refusal

    def make_batch(self, samples: Sequence[Sample], config: UpdateConfig, version: int) -> TrainBatch:
        rows = rows_of(samples)
        lessons = [(row, lesson_of(row.answer, self._blueprint)) for row in rows]
        imitated = [replace(row, answer=lesson) for row, lesson in lessons if lesson]
        if not (imitated or _may_teach(samples) or any_revised(samples)):
            return TrainBatch()
        are_lone = not any(sample.answer.output.rewards for sample in samples)
        pace = self._next_pace
        if not pace or pace.discount != config.discount:
            # Past version 0 the actor was then imported, cloned, or trained for another discount.
            is_trained = version > 0 or self._blueprint.is_pretrained
            pace = Pace.of_trained_actor(config) if is_trained else Pace(config.discount)
        self._next_pace = pace
        return TrainBatch(
            rewarded=rows,
            imitated=imitated,
            trajectories=Segments(samples, pace),
            logged_values=_logged_values(samples),
            full_size=min(config.batch_size, _FULL_LONE_STEPS) if are_lone else None,
            rate_scale=pace.rate_share,
            report={"warm_up_steps": round(pace.warm_up)} if pace.warm_up and not are_lone else {},
        )

    def conclude(
        self, batch: TrainBatch, is_published: bool, report: Mapping[str, Any], config: UpdateConfig
    ) -> dict[str, Any]:
        segments = batch.trajectories
        if not (self._next_pace and isinstance(segments, Segments)):
            return {}
        has_episodes = bool(segments.in_episodes.any())
        self._next_pace = self._next_pace.after_steps(report, config, has_episodes)
        if is_published:
            if has_episodes:
                self._next_pace = self._next_pace.after_rewards(segments.rewards[segments.in_episodes])
            self._pace = self._next_pace
        return {}

    def state(self) -> Tensors:
        return self._pace.state() if self._pace else {}

    def restore(self, state: Tensors) -> None:
        self._pace = self._next_pace = Pace.from_state(state)


class Segments(Trajectories):
    """Each has a column. The critic's values are those of its steps, and then that of the state after it."""

    is_dense = True

    def __init__(self, samples: Sequence[Sample], pace: Pace | None = None) -> None:
        lengths = torch.tensor([sample.answer.output.delivered for sample in samples])
        ends = lengths.cumsum(0)
        columns = torch.repeat_interleave(lengths)
        steps = torch.arange(len(columns)) - (ends - lengths)[columns]
        rewards = [reward for sample in samples for reward in _rewards_of(sample)]
        super().__init__(samples, lengths, torch.tensor(rewards, dtype=torch.float64), (steps, columns))
        self.in_episodes = torch.tensor([bool(sample.answer.output.rewards) for sample in samples])[columns]
        self.is_warm_up = bool(pace and pace.warm_up and self.in_episodes.any())
        if pace:
            bounded = self.rewards.clamp(-pace.reward_bound, pace.reward_bound)
            self.rewards = bounded.where(self.in_episodes, self.rewards)
        self._is_open = torch.tensor([not _is_terminal(sample) for sample in samples])
        self._is_last = torch.arange(len(self.goes_on))[:, None] == lengths - 1
        # Each earlier segment has one value more than it has steps.
        self._states = torch.arange(len(columns)) + columns
        self._next_states = ends + torch.arange(len(samples))  # their places among the values

    def action_counts(self, lengths: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(self.steps)

    def decision_values(self, values: torch.Tensor) -> torch.Tensor:
        return values[self._states]

    def value_offset(self, values: torch.Tensor, discount: float) -> float:
        """The one that leaves no mean TD error (reward centring, arXiv 2405.09999).

        Bootstrapping takes dozens of updates to find the values' level. Until then the error adds up along
        a segment, and an advantage says more of its step's place than of its action.
        """
        discounts = discount * (self._is_open[self.columns] | ~self.pick(self._is_last)).double()
        errors = self.rewards + discounts * values[self._states + 1] - values[self._states]
        slope = (1 - discounts).sum().item()
        return errors.sum().item() / slope if slope and discounts.any() else 0.0

    def step_rewards(self, weights: torch.Tensor, values: torch.Tensor, discount: float) -> StepRewards:
        bootstrap = torch.where(self._is_open, values[self._next_states], 0)
        table = self.lay_out(self.rewards) + discount * self._is_last.float() * bootstrap
        return StepRewards(table, torch.zeros_like(self.rewards))

    def has_signal(self) -> bool:
        """While the same reward comes at every step and no episode ends, no action is better than another."""
        if self.is_warm_up:
            return False
        return not (self._is_open.all() and self.rewards.any()) or has_spread(self.rewards)


def _may_teach(samples: Sequence[Sample]) -> bool:
    """Equal rewards teach nothing, unless they are steps of episodes that may yet differ in length."""
    if any(len(_rewards_of(sample)) > 1 or not _is_terminal(sample) for sample in samples):
        return True
    return has_spread(torch.tensor([sample.reward for sample in samples], dtype=torch.float64))


def _rewards_of(sample: Sample) -> Sequence[float]:
    """Per step. A lone step is rewarded by its id, and has none in its record."""
    return sample.answer.output.rewards or [sample.reward or 0.0]


def _is_terminal(sample: Sample) -> bool:
    """A lone step is. An episode that ran out of time is not: more would have followed."""
    ending = sample.answer.record.context.episode_end
    return ending == EpisodeEnd.EPISODE_END_TERMINATED or not sample.answer.output.rewards


def _logged_values(samples: Sequence[Sample]) -> LoggedValues:
    values = []
    for sample in samples:
        output = sample.answer.output
        values += [*output.values, 0.0][: output.delivered + 1]  # no state follows a lone step
    # A version with no critic logs 0, which beside other versions' real values would drown the rewards.
    have_critics = all(any(sample.answer.output.values) for sample in samples)
    # In an episode, to bootstrap from an older critic would throw away the fits since.
    are_comparable = have_critics and not any(sample.answer.output.rewards for sample in samples)
    return LoggedValues(torch.tensor(values, dtype=torch.float64), are_comparable=are_comparable)
