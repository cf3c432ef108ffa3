"""All that one update needs to know of its samples, in a form that is the same for every family.

A *row* is an answer that is scored. It holds *actions*, each with a log-probability: tokens, denoising steps
or controls. A *decision* is what earns one reward and one advantage: a whole answer, or a step of a segment.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_core.log.fates import NO_SIGNAL
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.own_update import OwnUpdate
from liveloop_policies.training.samples import Sample
from liveloop_policies.training.trajectories import Trajectories
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.ledger_pb2 import ReadySegment, TeacherScores

DeletedUntil = Callable[[list[str]], Mapping[str, float]]  # from digests to when each was deleted, if it was
LoggedEpisodes = Callable[[str], Iterator[ReadySegment]]  # from another policy's name to its whole episodes


@dataclass(frozen=True)
class Row:
    answer: Answer
    position: int | None = None  # of the sample that it came from; None if it was drawn from kept data
    party: int = -1  # whose feedback it is: a user's number, or below 0 if no user is named
    episode: Hashable = None  # equal for rows that share an outcome
    weight: float = 1.0  # below 1 where its user or its request is limited


@dataclass(frozen=True)
class LoggedValues:
    """What the critic said at request time, laid out as by `Scorer.value_function` with `with_next`."""

    values: torch.Tensor
    missing: Sequence[int] = ()  # rows whose server ran no critic; each has one value, which is 0 here
    are_comparable: bool = True  # else the present critic, if there is one, values every row again


@dataclass(frozen=True)
class TrainBatch:
    """With no rows it teaches nothing, and the weights are left alone."""

    rewarded: Sequence[Row] = ()  # trained on by the policy gradient
    trajectories: Trajectories | None = None  # their rewards; None only if there are no such rows
    logged_values: LoggedValues | None = None  # None: all are 0
    imitated: Sequence[Row] = ()  # trained on by their likelihood, as a user's edit is
    dispreferred: Sequence[Answer] = ()  # if given, one for each imitated row, which is preferred to it

    full_size: float | None = None  # the decisions that earn the whole learning rate; None: train.batch_size
    rate_scale: float = 1.0
    has_own_kl_penalty: bool = False  # the scorer puts train.kl_penalty into `Scores.own_loss`

    dropped: Mapping[int, str] = field(default_factory=dict)  # the fates of samples that were left out
    pooled: Sequence[int] = ()  # samples with no row of their own, which any published update has trained on
    empty_outcome: str = NO_SIGNAL  # of the update, if there are no rows
    report: Mapping[str, Any] = field(default_factory=dict)  # added to the update's

    @cached_property
    def rows(self) -> list[Row]:
        """Those that have a weight in the loss."""
        return [*self.rewarded, *self.imitated]

    @cached_property
    def answers(self) -> list[Answer]:
        """All that is scored. The two properties below index this."""
        return [*(row.answer for row in self.rows), *self.dispreferred]

    @cached_property
    def rewarded_rows(self) -> torch.Tensor:
        return torch.arange(len(self.rewarded))

    @cached_property
    def imitated_rows(self) -> torch.Tensor:
        return torch.arange(len(self.rewarded), len(self.rows))

    @cached_property
    def parties(self) -> torch.Tensor:
        return torch.tensor([row.party for row in self.rows])

    @cached_property
    def weights(self) -> torch.Tensor:
        return torch.tensor([row.weight for row in self.rows], dtype=torch.float64)

    def positions(self, rows: torch.Tensor) -> list[int]:
        """Of the samples that these rows came from."""
        found = (self.rows[at].position for at in rows.tolist())
        return [position for position in found if position is not None]

    def size(self, rows: torch.Tensor) -> float:
        """The decisions in these rows, by weight. An answer that is both rewarded and edited counts once."""
        rewarded = rows[rows < len(self.rewarded)]
        counted = set(self.positions(rewarded))
        imitated = [self.rows[at] for at in rows[rows >= len(self.rewarded)].tolist()]
        size = sum(
            row.weight * max(1, len(row.answer.output.rewards))
            for row in imitated
            if row.position not in counted
        )
        if self.trajectories:
            size += float(self.weights[rewarded] @ self.trajectories.decisions[rewarded].double())
        return size


def rows_of(samples: Sequence[Sample]) -> list[Row]:
    """One for each sample. Each group that names no user, or has an operator's word, is a party by itself."""
    users: dict[str, int] = {}
    rows = []
    for position, sample in enumerate(samples):
        context = sample.answer.record.context
        is_users = context.user and not (sample.is_pick or sample.reviewed)
        party = users.setdefault(context.user, len(users)) if is_users else -1 - sample.group
        episode = context.episode_id or (sample.group, sample.episode)
        rows.append(Row(sample.answer, position, party, episode, sample.reward_weight))
    return rows


@dataclass(frozen=True)
class Shown:
    """An answer that a user saw, as the likelihood of their feedback is computed from it."""

    answer: Answer
    logged: float | None  # its whole log-probability when it was shown; None if another model made it
    options: tuple[bytes, ...] = ()  # of a choice: the fixed set of answers, all of which are scored
    chosen: int = 0  # among those
    is_all_words: bool = True  # else the prompt has pictures, which `Recipe.embed` cannot tell apart

    @property
    def is_choice(self) -> bool:
        return bool(self.options)


@dataclass(frozen=True)
class Lesson:
    """What an answer is distilled towards, with a row for each of its actions."""

    outline: torch.Tensor  # laid out as `Scores.outline`
    sampled: torch.Tensor | None = None  # an outside teacher's chance of the action that was taken


@dataclass(frozen=True)
class Embeddings:
    prompts: torch.Tensor  # a row for each choice
    questions: torch.Tensor  # the same, of the user's own part of the prompt
    options: torch.Tensor  # a row for each, in the first choice's order


class Recipe(ABC):
    """A family needs only `make_batch`. No method runs the model, so under several ranks one calls them."""

    tokenizer: Any = None  # of a family that has one, for the archive's text
    own_update: OwnUpdate | None = None  # in place of the policy gradient, for the batches that it takes

    @abstractmethod
    def make_batch(self, samples: Sequence[Sample], config: UpdateConfig, version: int) -> TrainBatch:
        """For an update that starts from this version. There are no samples in an offline update."""

    def parts(self, answer: Answer) -> Sequence[Answer]:
        """The rows that it is trained on as. Only one's activations have to fit in memory."""
        return [answer]

    # For a family whose feedback can be fitted by its likelihood, and so replayed.

    has_likelihood: bool = False

    def shown(self, answer: Answer) -> Shown:
        return Shown(answer, sum(answer.behaviour) if answer.was_sampled else None)

    def anchors(self, rated: Sequence[Answer] = ()) -> Sequence[Answer]:
        """Inputs on which the model should stay as it is, while it learns from feedback on these answers."""
        return ()

    def embed(self, choices: Sequence[Answer]) -> Embeddings:
        """For a family with choices. These all have the same options."""
        raise NotImplementedError

    # For such a family, if it can learn from written feedback and from a teacher. None: it cannot, here.

    def pupil(self, answer: Answer) -> Shown | None:
        """The answer as it is distilled, which is free of any sampling settings."""
        return None

    def hinted(self, pupil: Answer, text: str) -> Answer | None:
        """The same actions, by a model that has been shown the text."""
        return None

    def embed_feedback(self, samples: Sequence[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
        """Two rows for each: of its request and answer, and of its written feedback."""
        raise NotImplementedError

    def taught(self, answer: Answer, scores: TeacherScores) -> tuple[Shown, Lesson] | None:
        """The actions that a teacher has scored, as they are distilled."""
        return None

    # For the off-policy gate, which needs the probability of a whole answer.

    def action_dimensions(self, answer: Answer) -> list[int] | None:
        """If each action's log-probability is a mean over its dimensions: how many those are."""
        return None

    def untruncated(self, answer: Answer) -> Answer | None:
        """The same answer, as if its sampling had ruled no action out. None where it ruled none out."""
        return None

    # For a recipe that keeps data from one update to the next.

    def conclude(
        self, batch: TrainBatch, is_published: bool, report: Mapping[str, Any], config: UpdateConfig
    ) -> dict[str, Any]:
        """After the update of a batch that had rows. Returns more for its report."""
        return {}

    def state(self) -> Tensors:
        """Stored with the optimiser's, so that it is committed and rolled back with a version."""
        return {}

    def restore(self, state: Tensors) -> None:  # noqa: B027
        """`state` holds the optimiser's tensors too. It is empty at version 0."""

    def forget(self, deleted_until: DeletedUntil) -> bool:
        """Let go of what has been deleted. Says whether there was any."""
        return False

    # For one that learns from other data before it takes the policy's own traffic.

    @property
    def has_offline_work(self) -> bool:
        return False

    def read_offline_data(self, logged_episodes: LoggedEpisodes) -> None:  # noqa: B027
        """Before each offline update. Raises ConfigError while the data cannot be used."""
