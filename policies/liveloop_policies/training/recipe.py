"""What the trainer asks of a family, beside scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.ledger_pb2 import ReadySegment

DeletedUntil = Callable[[list[str]], Mapping[str, float]]  # from digests to when each was deleted, if it was
LoggedEpisodes = Callable[[str], Iterator[ReadySegment]]  # from another policy's name to its whole episodes


class Recipe(ABC):
    """A family needs only `make_batch`. No method runs the model, so under several ranks one calls them."""

    @abstractmethod
    def make_batch(self, samples: Sequence[Sample], config: UpdateConfig, version: int) -> TrainBatch:
        """For an update that starts from this version. There are no samples in an offline update."""

    # For the off-policy gate, which needs the probability of a whole answer.

    def action_dimensions(self, answer: Answer) -> list[int] | None:
        """If each action's log-probability is a mean over its dimensions: how many those are."""
        return None

    def untruncated(self, answer: Answer) -> Answer | None:
        """The same answer, as if its sampling had ruled no action out. None where it ruled none out."""
        return None

    # For a recipe that keeps data from one update to the next.

    def conclude(self, batch: TrainBatch, is_published: bool) -> dict[str, Any]:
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
