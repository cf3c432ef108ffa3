"""Feedback that is not counted against any user's say."""

from collections.abc import Sequence

from liveloop_core.config import UpdateConfig
from liveloop_policies.training.samples import Sample
from liveloop_trainer.feedback.influence import Influence


class Unlimited(Influence):
    """A row of the archive has its user's limit in its weights already, and an operator has none."""

    def limit(self, samples: Sequence[Sample], config: UpdateConfig) -> tuple[list[Sample | None], Influence]:
        return list(samples), self
