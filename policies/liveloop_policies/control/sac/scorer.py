"""The trainer's side of a control policy that learns by SAC."""

import torch

from liveloop_core.config import ControlConfig
from liveloop_core.config.sac import SacConfig
from liveloop_policies.control.blueprint import seeded
from liveloop_policies.control.devices import place
from liveloop_policies.control.sac.networks import QNetworks
from liveloop_policies.control.sac.update import SacRecipe
from liveloop_policies.control.scorer import ControlScorer, replay
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.probes import scored_probes
from liveloop_proto.v1.record_pb2 import Record


class SacScorer(ControlScorer):
    def __init__(self, config: ControlConfig) -> None:
        super().__init__(config)
        assert isinstance(config.train, SacConfig)
        with seeded(config.train.seed + 1):
            critics = QNetworks(self.spaces, config)
        place(critics.intake, self.device)
        self.recipe = SacRecipe(config.train, self, self.actor, critics, has_weights=self.is_pretrained)

    @torch.no_grad()
    def probes(self) -> list[Record]:
        """With sampled actions: next to a bound, a fixed distance from the median is wildly unlikely."""
        records = []
        for answer in map(Answer, super().probes()):
            rows = self.rows_of(answer).copy()
            parameters = replay(self.actor, *self.pad([answer])).parameters
            rows["action"][:-1] = self.actor.actions.draw(
                parameters, torch.Generator().manual_seed(0)
            ).numpy()
            records.append(self.segment_record(rows))
        return scored_probes(self, records)
